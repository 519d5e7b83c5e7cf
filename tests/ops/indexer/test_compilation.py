"""The indexer compiles and fits for sm90 and sm120, on each Triton that we test."""

import json

import pytest

from sglang_wavefill.planner.devices import ARCHITECTURES
from sglang_wavefill.planner.waves import ResourceUsage
from tests.helpers import overlay, run_python
from tests.ops.sparse.test_compilation import MAX_SHARED_BYTES, TRITONS

pytestmark = [pytest.mark.host_only, pytest.mark.full]

# With 64 keys to a warp, or several tokens on sm120. An operand in local memory would be hundreds.
MAX_SPILLED_BYTES = 128


@pytest.mark.parametrize("capability", [90, 120])
@pytest.mark.parametrize("triton", TRITONS)
def test_every_tiling_compiles_for_fp8_tensor_cores_and_fits(triton, capability):
    script = ("-m", "tests.ops.indexer.compile_variants", capability)
    done = run_python(*script, path=[overlay(triton)], TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["binaries"] == 2, "a batch caused a compile that the start-up check would not see"
    assert len(report["kernels"]) == 6 + 3
    for kernel in report["kernels"]:
        assert kernel["fp8"] and kernel["copies_16_bytes"], kernel
        assert not kernel["reads_before_wait"], kernel
        assert kernel["shared_bytes"] <= kernel["planned_bytes"] <= MAX_SHARED_BYTES[capability]
        compiled = ResourceUsage(kernel["warps"], kernel["registers"], kernel["shared_bytes"])
        assert compiled.ctas_per_sm(ARCHITECTURES[f"sm{capability}"]) >= kernel["resident"], kernel
        assert kernel["spilled_bytes"] <= MAX_SPILLED_BYTES, kernel
