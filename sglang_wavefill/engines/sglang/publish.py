"""Publishes the ranks' statuses in SGLang's `/server_info` and `/metrics`."""

from functools import cache
from typing import Any

from sglang.srt.environ import envs

from sglang_wavefill.engines.common.counter import step_counter
from sglang_wavefill.engines.common.peers import replica_status, share_with_peers
from sglang_wavefill.engines.common.status import never_fatal, publisher
from sglang_wavefill.log import logger
from sglang_wavefill.status import KEY, RUST_PREFIX

from .compat import may_switch_role
from .counting import count_steps
from .hooks import GET_STATE, SWITCH_ROLE, hook_once
from .support import IDLE


@cache
def publish_status(with_metrics: bool) -> None:
    """Start publishing this rank's status.

    Call it as the backend is built, which is before the scheduler binds its handlers.
    """
    hook_once(GET_STATE, _add_status, "AFTER")
    share_with_peers()
    count_steps()
    if with_metrics:
        # This import is late because prometheus_client picks its mode as it is imported.
        from sglang_wavefill.engines.common.metrics import Metrics

        publisher.subscribers.append(Metrics("sglang:wavefill_").update)


@never_fatal()
def _add_status(reply: Any, *_: object) -> None:
    """Add the replica's status to the scheduler's reply to `get_internal_state`."""
    step_counter.publish()
    state, status = reply.internal_state, replica_status()
    state[KEY] = status.model_dump(mode="json")
    if envs.SGLANG_RUST_SERVER.get():
        # That server passes on only the fields that it knows. The names in this map of gigabytes
        # are the one free text that every release lets through.
        usage = state.get("memory_usage") or {}
        graphs = usage.get("graph", {}) | {RUST_PREFIX + status.model_dump_json(): 0.0}
        state["memory_usage"] = usage | {"graph": graphs}


def follow_role(args: Any) -> None:
    """Keep the status true to a disaggregated server's role, if that may change as it runs.

    Such a server gets our backend in either role, since SGLang does not build it again.
    """
    if may_switch_role(args):
        hook_once(SWITCH_ROLE, _after_switch, "AFTER")
        set_role(args.disaggregation_mode)


def set_role(role: str) -> None:
    """Mark this rank idle for the role `prefill`, or active again for `decode`."""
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
        set_role(reply.new_role)
