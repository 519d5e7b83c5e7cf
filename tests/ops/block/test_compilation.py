"""The block compiles and fits for sm90 and sm120, on each Triton that we test."""

import json

import pytest

from tests.helpers import overlay, run_python
from tests.ops.sparse.test_compilation import MAX_SHARED_BYTES, TRITONS

pytestmark = pytest.mark.host_only

KINDS = ("hyper_connection", "wqkv_a", "wq_b", "wo_a", "c4_compressor")
MAX_SPILLED_BYTES = 32  # The hyper-connection at 32 rows, on sm120.


def compiled(triton, capability, *kinds):
    script = ("-m", "tests.ops.block.compile_variants", capability, *kinds)
    done = run_python(*script, path=[overlay(triton)], TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert {kernel["kind"] for kernel in kernels} == {*kinds}
    for kernel in kernels:
        assert kernel["shared_bytes"] <= MAX_SHARED_BYTES[capability], kernel
        assert kernel["spilled_bytes"] <= MAX_SPILLED_BYTES, kernel
    return kernels


def test_one_piece_compiles():
    compiled("triton-3.8", 120, "wo_b")


@pytest.mark.full
@pytest.mark.parametrize("capability", [90, 120])
@pytest.mark.parametrize("triton", TRITONS)
def test_every_kind_fits_and_loads_its_weights_before_it_waits(triton, capability):
    kernels = compiled(triton, capability, *KINDS)
    assert {kernel["rows"] for kernel in kernels} == {1, 32}, "rows within a tile caused a compile"
    for kernel in (kernel for kernel in kernels if kernel["name"] != "mix_streams"):
        share = 0.5 if kernel["kind"] in ("wo_a", "c4_compressor") else 1
        assert kernel["prefetched"] >= share * kernel["weight_bytes"], kernel
