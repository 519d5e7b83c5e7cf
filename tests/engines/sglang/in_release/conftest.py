import pytest

from sglang_wavefill.engines.common.status import StatusPublisher, publisher

from . import engine
from .sparse_engine import check_each_kernel_once, stand_in_for_scoring_kernels


@pytest.fixture(scope="session")
def flagged(tmp_path_factory):
    return engine.server_args(tmp_path_factory.mktemp("v4"), "--attention-backend", "wavefill")


@pytest.fixture(autouse=True)
def fresh_status(monkeypatch):
    monkeypatch.setattr(publisher, "status", StatusPublisher().status)


@pytest.fixture
def wavefill_log(caplog):
    """A function that gives our lines so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "sglang_wavefill"]


@pytest.fixture
def stock_scores(monkeypatch):
    """The stock scoring kernels that have been called, by their modules' names."""
    check_each_kernel_once(monkeypatch)
    return stand_in_for_scoring_kernels(monkeypatch)
