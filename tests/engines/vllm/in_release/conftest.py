from functools import cache

import pytest

from sglang_wavefill.engines.common import report
from sglang_wavefill.engines.common.status import StatusPublisher, publisher
from sglang_wavefill.engines.common.tables import open_tables
from sglang_wavefill.engines.vllm.support import LAUNCHER_STATUS
from sglang_wavefill.ops.common import device
from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.ops.dense import decoder as dense
from sglang_wavefill.ops.sparse import decoder as sparse
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.plan import decide_route

NAME = report.logger.name
if INTERPRETED:
    from . import cpu_platform

    cpu_platform.install()
else:
    collect_ignore = ["test_sparse_baselines.py"]  # Only a CPU can stand for both cards.


@pytest.fixture(scope="session", autouse=True)
def check_each_kernel_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense, "check_key", cache(dense.check_key))
        checked = cache(sparse.check_configs)
        patch.setattr(sparse, "check_configs", checked)
        yield


@pytest.fixture(autouse=True)
def fresh_status(monkeypatch, dense_routes_of_an_h100):
    monkeypatch.setattr(publisher, "status", StatusPublisher().status)
    monkeypatch.delenv(LAUNCHER_STATUS, raising=False)
    # vLLM sets this for some models, and it would turn off compilation in later tests.
    monkeypatch.delenv("VLLM_USE_BREAKABLE_CUDAGRAPH", raising=False)
    if INTERPRETED:  # It runs CTAs one by one, and they fill the card.
        monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "2")


@pytest.fixture(autouse=True)
def sparse_routes_of_an_h100(monkeypatch):
    """Route as on an H100 with no race, though a test's card has only a few SMs."""

    def open_unraced(races, gpu, device, settings):
        return open_tables(races, gpu, device, settings.model_copy(update={"race": False}))

    monkeypatch.setattr("sglang_wavefill.engines.common.sparse.open_tables", open_unraced)
    for operation in ("sparse", "indexer"):
        monkeypatch.setattr(
            f"sglang_wavefill.ops.{operation}.plan.decide_route",
            lambda _, *rest: decide_route(GPUS["h100"], *rest),
        )


@pytest.fixture
def planned_for_sm120(monkeypatch):
    """The interpreter stands for an RTX PRO 6000. A real card stays itself."""
    monkeypatch.setattr(device, "GPUS", device.GPUS | {"h100": device.GPUS["rtx-pro-6000"]})


@pytest.fixture
def wavefill_log(caplog):
    """A function that gives our lines so far."""
    report.logger.addHandler(caplog.handler)
    # vLLM's logger may pass a record on to the same handler.
    yield lambda: [r.getMessage() for r in dict.fromkeys(caplog.records) if r.name == NAME]
    report.logger.removeHandler(caplog.handler)
