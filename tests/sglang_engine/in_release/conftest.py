import pytest

from . import engine


@pytest.fixture(scope="session")
def flagged(tmp_path_factory):
    return engine.server_args(tmp_path_factory.mktemp("v4"), "--attention-backend", "wavefill")


@pytest.fixture
def wavefill_log(caplog):
    """A function that gives our lines so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "sglang_wavefill"]
