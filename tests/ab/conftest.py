import psutil
import pytest

from .servers import Ab


@pytest.fixture
def ab(tmp_path):
    each = Ab(tmp_path)
    yield each
    for pid in each.survivors:
        psutil.Process(pid).kill()
