"""The dense variants compile and fit, on the Tritons that engines pin and the newest."""

import json

import pytest

from tests.helpers import overlay, run_python
from tests.ops.sparse.test_compilation import MAX_SHARED_BYTES

pytestmark = [pytest.mark.host_only, pytest.mark.full]

# A few registers outside the loop over tiles. An operand in local memory would be hundreds.
MAX_SPILLED_BYTES = 64
TUNED = ("dense_mma", "dense_tall")
MERGES = ("merge_balanced", "merge_shared")


@pytest.mark.parametrize(
    ("triton", "capability", "extent"),
    [
        ("triton-3.6", 120, "all"),
        ("triton-3.8", 120, "sample"),
        ("triton-newest", 120, "all"),
        ("triton-3.6", 90, "sample"),
        ("triton-3.8", 90, "sample"),
        ("triton-newest", 90, "sample"),
    ],
)
def test_every_config_compiles_and_fits(triton, capability, extent):
    script = ("-m", "tests.ops.dense.compile_variants", capability, extent)
    done = run_python(*script, path=[overlay(triton)], TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["one_binary"], "a batch caused a compile that the start-up check would not see"
    names = {kernel["name"] for kernel in report["kernels"]}
    assert len(names) == 12 and names >= set(TUNED)
    for kernel in report["kernels"]:
        assert kernel["shared_bytes"] <= MAX_SHARED_BYTES[capability], kernel
        # A merge may read early: it starts only after the first attention kernel's wait.
        assert kernel["name"] in MERGES or not kernel["reads_before_wait"], kernel
        if kernel["name"] in TUNED:
            assert kernel["copies_16_bytes"], kernel
            assert kernel["shared_bytes"] <= kernel["planned_bytes"], kernel
            assert kernel["spilled_bytes"] <= MAX_SPILLED_BYTES, kernel
