from functools import cache
from importlib.util import find_spec

import pytest

from sglang_wavefill.engines.common.status import StatusPublisher, publisher
from sglang_wavefill.ops.dense import decoder, selftest
from tests.deploy.asking import ask_in_this_process

from . import engine
from .sparse_engine import check_each_kernel_once, stand_in_for_scoring_kernels

collect_ignore = [] if find_spec("sglang.srt.configs.deepseek_v41") else ["test_v41.py"]


@pytest.fixture(scope="session")
def flagged(tmp_path_factory):
    return engine.server_args(tmp_path_factory.mktemp("v4"), "--attention-backend", "wavefill")


@pytest.fixture(autouse=True)
def fresh_status(monkeypatch, dense_routes_of_an_h100):
    monkeypatch.setattr(publisher, "status", StatusPublisher().status)


@pytest.fixture(autouse=True)
def check_starts_no_subprocess(monkeypatch):
    ask_in_this_process(monkeypatch)


@pytest.fixture(autouse=True)
def each_dense_kernel_checked_once(monkeypatch):
    """The interpreter takes seconds over each start-up check."""
    monkeypatch.setattr(decoder, "check_key", _check_key)


_check_key = cache(selftest.check_key)


@pytest.fixture
def no_dense_check(monkeypatch):
    """Skips the start-up check, which takes the interpreter half a minute at a model's shapes."""
    monkeypatch.setattr(decoder, "check_key", lambda *_, **__: 0.0)


@pytest.fixture
def wavefill_log(caplog):
    """A function that gives our lines so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "sglang_wavefill"]


@pytest.fixture
def stock_scores(monkeypatch):
    """The stock scoring kernels that have been called, by their modules' names."""
    check_each_kernel_once(monkeypatch)
    return stand_in_for_scoring_kernels(monkeypatch)
