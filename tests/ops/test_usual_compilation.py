"""One kernel of each operation compiles. Each operation's test_compilation.py tries them all."""

import json

import pytest

from tests.helpers import overlay, run_python
from tests.ops.sparse.test_compilation import MAX_SHARED_BYTES

pytestmark = pytest.mark.host_only


@pytest.mark.parametrize("capability", [90, 120])
def test_each_operation_compiles_and_fits(capability):
    script = ("-m", "tests.ops.compile_usual", capability)
    done = run_python(*script, path=[overlay("triton-3.8")], TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert kernels.keys() == {"sparse", "dense", "indexer"}
    for kernel in kernels.values():
        assert kernel["shared_bytes"] <= MAX_SHARED_BYTES[capability], kernel
        assert kernel["copies_16_bytes"] and not kernel["reads_before_wait"], kernel
