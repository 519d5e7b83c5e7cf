"""Chooses between our backend and the stock one, and publishes the status of that choice."""

import time
from functools import cache
from typing import Any

import sglang
from sglang.srt.environ import envs

from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.common.hooks import missing_hook
from sglang_wavefill.engines.common.peers import replica_status, share_with_peers
from sglang_wavefill.engines.common.report import BackendInfo, report_start
from sglang_wavefill.engines.common.status import never_fatal, publisher
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import logger
from sglang_wavefill.settings import Settings, load_settings
from sglang_wavefill.status import KEY, RUST_PREFIX

from .compat import backend_names, hook_once
from .support import DSA_NAMES, IDLE, TESTED_RELEASES, never_decodes, require_served_mode

ANSWER = "sglang.srt.managers.scheduler.Scheduler.get_internal_state"


@cache
def publish_status(with_metrics: bool) -> None:
    """Called as a flagged backend is built, which is before the scheduler binds its handlers."""
    hook_once(ANSWER, _add_status, "AFTER")
    share_with_peers()
    if with_metrics:
        from sglang_wavefill.engines.common.metrics import (
            Metrics,  # prometheus_client picks its mode as it is imported.
        )

        publisher.subscribers.append(Metrics("sglang:wavefill_").show)


@never_fatal()
def _add_status(reply: Any, *_: object) -> None:
    state, status = reply.internal_state, replica_status()
    state[KEY] = status.model_dump(mode="json")
    if envs.SGLANG_RUST_SERVER.get():
        # That server passes on only the fields that it knows. The names in this map of gigabytes
        # are the one free text that every release lets through.
        usage = state.get("memory_usage") or {}
        graphs = usage.get("graph", {}) | {RUST_PREFIX + status.model_dump_json(): 0.0}
        state["memory_usage"] = usage | {"graph": graphs}


# Keeps the status true to a disaggregated server's role, which may change while it runs. A server
# that may switch gets our backend in either role, since SGLang does not build it again.

SWITCH = "sglang.srt.managers.scheduler.Scheduler.handle_pd_role_switch"


def follow_role(args: Any) -> None:
    if getattr(args, "enable_pd_role_switch", False):
        hook_once(SWITCH, _after_switch, "AFTER")
        take_role(args.disaggregation_mode)


def take_role(role: str) -> None:
    status = publisher.status
    if role == "prefill" and status.state in ("silent", "active"):
        publisher.set_idle(IDLE)
    elif role == "decode" and status.state == "idle":
        publisher.set_resumed()
    else:
        return
    logger.info(f"wavefill {status.state}: {status.detail}")


def _after_switch(reply: Any, *_: object) -> None:
    if reply.success:
        take_role(reply.new_role)


def choose_backend(name: str, stock: Any, runner: Any, started: float) -> Any:
    """`stock` is what SGLang's factory `name` has built for this runner, just before `started`."""
    if runner.is_draft_worker:
        return stock  # Only the target's steps are ours.
    publish_status(runner.server_args.enable_metrics)
    if never_decodes(runner.server_args):
        take_role("prefill")
        return stock
    settings = load_settings()
    try:
        if name != "dsv4" and _only_prefills(name, runner):
            return stock
        require_served_mode(runner.server_args)
        backend, backend_info = _build(name, stock, runner, settings)
    except Unsupported as error:
        fall_back(str(error), settings)
    except (ImportError, AttributeError) as error:
        fall_back(missing_hook("SGLang", error), settings)
    else:
        release, seconds = sglang.__version__, time.monotonic() - started
        tested = release in TESTED_RELEASES
        report_start(
            f"SGLang {release}", backend.decoder, backend_info, settings, seconds, tested=tested
        )
        follow_role(runner.server_args)
        return backend
    return stock


def require_a_choice(runner: Any) -> None:
    """Called once the runner has its backend, which for a pure Mamba model no factory builds."""
    if not runner.is_draft_worker and publisher.status.state == "silent":
        publish_status(runner.server_args.enable_metrics)
        reason = f"SGLang chose {type(runner.attn_backend).__name__}, which we do not extend"
        fall_back(reason, load_settings())


def _only_prefills(name: str, runner: Any) -> bool:
    """With different prefill and decode backends, SGLang calls a factory for each."""
    prefill, decode = backend_names(runner)
    return name == prefill != decode


def _build(name: str, stock: Any, runner: Any, settings: Settings) -> tuple[Any, BackendInfo]:
    """Each adapter imports parts of SGLang that the other's models need not have."""
    if name == "dsv4":
        from sglang_wavefill.engines.sglang.backends.v4 import build_v4

        return build_v4(stock, runner, settings)
    if name in DSA_NAMES:
        from sglang_wavefill.engines.sglang.backends.dsa import build_dsa

        return build_dsa(stock, runner, settings)
    from sglang_wavefill.engines.sglang.backends.dense_build import build_dense

    return build_dense(stock, runner, settings)
