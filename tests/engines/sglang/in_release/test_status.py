"""What the engine's own scheduler answers, once our backend has been built."""

import inspect
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
from prometheus_client import REGISTRY
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.managers import io_struct, scheduler
from sglang.srt.managers.io_struct import GetInternalStateReq, GetInternalStateReqOutput

from sglang_wavefill.ab.arms import parse_arm
from sglang_wavefill.cli.main import main
from sglang_wavefill.engines.common.counter import StepCounter, step_counter
from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.sglang.backends.v4 import HOOK_METHOD
from sglang_wavefill.engines.sglang.http import SglangInfo
from sglang_wavefill.ops.sparse import decoder
from sglang_wavefill.settings import Settings
from tests.ab.servers import free_port

from . import engine
from .rust_server import rust_server
from .sparse_engine import spy
from .test_decode import Step

pytestmark = pytest.mark.usefixtures("stock_scores")


def internal_state(request):
    stub = mock.MagicMock()
    state = {"memory_usage": {"graph": {"decode": 0.5}}}
    stub.internal_state.get_internal_state.return_value = GetInternalStateReqOutput(
        internal_state=state
    )
    # 0.5.17 builds the reply itself, partly from the scheduler's memory and timings.
    with mock.patch.object(scheduler, "msgspec_to_builtins", lambda _: state, create=True):
        return scheduler.Scheduler.get_internal_state(stub, request)


def server_info():
    return SglangInfo(internal_states=[internal_state(GetInternalStateReq()).internal_state])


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


def switch_role(old, new, idle=True):
    """By SGLang's own handler, on a scheduler with no queues to tear down."""
    stub = mock.MagicMock(
        disaggregation_mode=DisaggregationMode(old), _pd_role_switch_unhealthy=False,
        _pd_role_switch_in_progress=False, disagg_prefill_bootstrap_queue=None,
        disagg_decode_prealloc_queue=None, is_fully_idle=lambda: idle, request_lists=dict,
    )  # fmt: skip
    request = io_struct.PdRoleSwitchReqInput(new_role=new)
    assert scheduler.Scheduler.handle_pd_role_switch(stub, request).success == idle


if hasattr(scheduler.Scheduler, "handle_pd_role_switch"):  # From 0.5.21.

    @pytest.mark.parametrize("first", ["prefill", "decode"])
    def test_a_server_that_switches_roles_decodes_with_ours(first, flagged, monkeypatch):
        runner = engine.make_runner(flagged)
        runner.server_args = engine.overriding(
            flagged, disaggregation_mode=first, enable_pd_role_switch=True
        )
        step, launches = Step(engine.build(runner)), spy(monkeypatch, decoder, "launch_sparse")
        assert (server_info().problem is None) == (first == "decode")
        if first == "decode":
            switch_role("decode", "prefill")
        switch_role("prefill", "decode", idle=False)
        assert server_info().problem == "rank 0 is idle: a prefill server does not decode"
        switch_role("prefill", "decode")
        step.forward(0)
        (rank,) = server_info().ranks
        assert launches and rank.problem is None and "kernel for 4 heads" in rank.detail


def test_the_status_gets_through_the_rust_server(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SGLANG_RUST_SERVER", "1")
    port = free_port()
    flags = "--attention-backend", "wavefill", "--port", str(port), "--skip-server-warmup"
    args = engine.server_args(tmp_path, *flags)
    step = Step(engine.build(engine.make_runner(args)))
    check = ["check", "--allow-idle", "--url", f"127.0.0.1:{port}"]

    with rust_server(args) as server:

        def run_check(answer):
            with ThreadPoolExecutor(1) as pool:
                checking = pool.submit(main, check)
                while wait([checking], timeout=0.01).not_done:
                    for request in server.drain(0):
                        server.push_control_output(request, answer(request))
            return checking.result(), "".join(capsys.readouterr())

        for ratio in engine.RATIOS:
            step.forward(ratio)
        publisher.set_fused_block(3, ["wo_a", "wo_b"])
        status, said = run_check(internal_state)
        assert status == 0 and "batch 3: swa NSPLIT=" in said
        assert "fused block, 3 rows: wo_a, wo_b" in said
        fall_back("a later reason", Settings())
        status, said = run_check(internal_state)
        assert status == 1 and "rank 0 is stock: a later reason" in said
        status, said = run_check(lambda _: GetInternalStateReqOutput(internal_state={}))
        assert status == 1 and "no wavefill status" in said


def test_plans_reach_server_info_and_metrics_and_later_steps_publish_nothing(flagged, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_TARGET_CTAS", "6")
    runner = engine.make_runner(flagged)
    runner.server_args = engine.overriding(flagged, enable_metrics=True)
    step = Step(engine.build(runner))
    vars(step_counter).update(vars(StepCounter()))
    for ratio in engine.RATIOS:
        step.forward(ratio)
    step_counter.end_step(2, "other")

    info = server_info()
    parse_arm("TARGET_CTAS=6").check_server(info, decoded=True)
    (rank,) = info.ranks
    assert [(each.layer, each.nsplit) for each in rank.plans[3]] == [
        ("swa", 2),
        ("c4", 2),
        ("c128", 2),
    ]
    assert REGISTRY.get_sample_value("sglang:wavefill_active", {"rank": "0"}) == 1
    labels = {"rank": "0", "batch": "3", "layer": "c4"}
    assert REGISTRY.get_sample_value("sglang:wavefill_plan_target_ctas", labels) == 6
    labels = {"rank": "0", "route": "ours", "reason": ""}
    assert REGISTRY.get_sample_value("sglang:wavefill_decode_tokens", labels) == 2

    told = []
    monkeypatch.setattr(publisher, "subscribers", [*publisher.subscribers, told.append])
    step.forward(0)
    assert not told
    monkeypatch.setattr(DeepseekV4AttnBackend, HOOK_METHOD, lambda *_, **__: None)
    for _ in range(2):
        step.forward(0, attn_sink=None)
    assert len(told) == 1 and "it has no sinks" in server_info().problem
    assert REGISTRY.get_sample_value("sglang:wavefill_active", {"rank": "0"}) == 0
