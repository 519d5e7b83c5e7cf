"""The block compiles and fits for sm90 and sm120, on each Triton that we test."""

import json

import pytest

from sglang_wavefill.ops.block.config import PREFETCH_BYTES
from tests.helpers import overlay, run_python
from tests.ops.block.helpers import TILES
from tests.ops.sparse.test_compilation import MAX_SHARED_BYTES, TRITONS

pytestmark = pytest.mark.host_only

MAX_SPILLED_BYTES = 32


def compiled(triton, capability, cases):
    script = ("-m", "tests.ops.block.compile_variants", capability, cases)
    done = run_python(*script, path=[overlay(triton)], TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert kernels and all(k["shared_bytes"] <= MAX_SHARED_BYTES[capability] for k in kernels)
    return kernels


def test_one_piece_compiles():
    assert [kernel["name"] for kernel in compiled("triton-3.8", 120, "one")] == ["project_rows"]


@pytest.mark.full
def test_every_tile_that_the_interpreter_checks_also_compiles():
    assert {k["kind"] for k in compiled("triton-3.6", 90, "small")} == {s.kind for s, *_ in TILES}


@pytest.mark.full
@pytest.mark.parametrize("capability", [90, 120])
@pytest.mark.parametrize("triton", TRITONS)
def test_v4_flashs_pieces_fit_and_load_weights_before_they_wait(triton, capability):
    kernels = compiled(triton, capability, "flash")
    assert {k["rows"] for k in kernels} == {1, 16, 32, 64}, "rows within a tile caused a compile"
    for kernel in kernels:
        assert kernel["spilled_bytes"] <= MAX_SPILLED_BYTES, kernel
        # SGLang's kernel after a compressor's projection does not always wait for it.
        compressors = 2 * (kernel["kind"] == "c4_wqkv_a")
        assert kernel["starts_next"] == kernel["waits"] - compressors, kernel
        if kernel["name"] != "mix_streams":
            assert kernel["prefetched"] >= min(kernel["weights_per_cta"], PREFETCH_BYTES), kernel
