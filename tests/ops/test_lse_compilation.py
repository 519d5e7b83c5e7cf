"""Each kernel that stores a log-sum-exp compiles and fits, for sm90 and sm120."""

import json

import pytest

from tests.helpers import overlay, run_python
from tests.ops.sparse.test_compilation import MAX_SHARED_BYTES, TRITONS

pytestmark = [pytest.mark.host_only, pytest.mark.full]

# A few registers more than without the log-sum-exp. An operand in local memory would be hundreds.
MAX_SPILLED_BYTES = 192


@pytest.mark.parametrize("capability", [90, 120])
@pytest.mark.parametrize("triton", TRITONS)
def test_the_lse_form_of_every_kernel_compiles_and_fits(triton, capability):
    script = ("-m", "tests.ops.compile_lse", capability)
    done = run_python(*script, path=[overlay(triton)], TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    names = {kernel["name"] for kernel in kernels}
    assert len(names) == 8 and "dense_tall" in names
    for kernel in kernels:
        assert kernel["shared_bytes"] <= MAX_SHARED_BYTES[capability], kernel
        # These two may read early: they start only after the attention kernel's wait.
        early = kernel["name"] in ("merge_balanced", "merge_sparse")
        assert early or not kernel["reads_before_wait"], kernel
        if "planned_bytes" in kernel:
            assert kernel["copies_16_bytes"], kernel
            assert kernel["shared_bytes"] <= kernel["planned_bytes"], kernel
            assert kernel["spilled_bytes"] <= MAX_SPILLED_BYTES, kernel
