"""What the engine's own scheduler answers, once our backend has been built."""

import inspect
from unittest import mock

import pytest
from prometheus_client import REGISTRY
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import GetInternalStateReq, GetInternalStateReqOutput

from sglang_wavefill.bench.ab.arms import parse_arm
from sglang_wavefill.engines.board import Board, board
from sglang_wavefill.engines.sglang.v4.releases import SEAM
from sglang_wavefill.serving.sglang.protocol import SglangInfo

from . import engine
from .test_decode import Step

pytestmark = pytest.mark.usefixtures("stock_scores")


@pytest.fixture(autouse=True)
def a_new_process(monkeypatch):
    monkeypatch.setattr(board, "status", Board().status)


def server_info():
    stub = mock.MagicMock()
    stub.internal_state.get_internal_state.return_value = GetInternalStateReqOutput(
        internal_state={}
    )
    # 0.5.17 builds the reply itself, partly from the scheduler's memory and timings.
    with mock.patch.object(scheduler, "msgspec_to_builtins", lambda _: {}, create=True):
        reply = scheduler.Scheduler.get_internal_state(stub, GetInternalStateReq())
    return SglangInfo(internal_states=[reply.internal_state])


def test_the_handlers_are_bound_after_the_backend_is_built():
    source = inspect.getsource(scheduler.Scheduler)
    assert source.index("self.init_model_worker()") < source.index("self.init_request_dispatcher()")


def test_a_fallback_and_a_prefill_server_say_so(flagged):
    runner = engine.make_runner(flagged)
    runner.server_args = engine.overriding(flagged, disaggregation_mode="prefill")
    engine.build(runner)
    assert server_info().problem == "rank 0 is idle: a prefill server does not decode"
    runner.server_args = engine.overriding(flagged, enable_deterministic_inference=True)
    engine.build(runner)
    assert server_info().problem.startswith("rank 0 is stock: deterministic inference")


def test_plans_reach_server_info_and_metrics_and_later_steps_publish_nothing(flagged, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_TARGET_CTAS", "6")
    runner = engine.make_runner(flagged)
    runner.server_args = engine.overriding(flagged, enable_metrics=True)
    step = Step(engine.build(runner))
    for ratio in engine.RATIOS:
        step.forward(ratio)

    info = server_info()
    parse_arm("TARGET_CTAS=6").prove(info, decoded=True)
    (rank,) = info.ranks
    assert [(each.layer, each.nsplit) for each in rank.plans[3]] == [
        ("swa", 2),
        ("c4", 2),
        ("c128", 2),
    ]
    assert REGISTRY.get_sample_value("sglang:wavefill_active", {"rank": "0"}) == 1
    labels = {"rank": "0", "batch": "3", "layer": "c4"}
    assert REGISTRY.get_sample_value("sglang:wavefill_plan_target_ctas", labels) == 6

    told = []
    monkeypatch.setattr(board, "readers", [*board.readers, told.append])
    step.forward(0)
    assert not told
    monkeypatch.setattr(DeepseekV4AttnBackend, SEAM, lambda *_, **__: None)
    for _ in range(2):
        step.forward(0, attn_sink=None)
    assert len(told) == 1 and "it has no sinks" in server_info().problem
    assert REGISTRY.get_sample_value("sglang:wavefill_active", {"rank": "0"}) == 0
