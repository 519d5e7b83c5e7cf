"""Puts the ranks' statuses in SGLang's `/server_info` and `/metrics`."""

from functools import cache
from typing import Any

from sglang.srt.environ import envs

from ...status import KEY, RUST_PREFIX
from ..board import board, never_fatal
from ..peers import replica_status, share_with_peers
from .hooks import hook_once

ANSWER = "sglang.srt.managers.scheduler.Scheduler.get_internal_state"


@cache
def publish_status(with_metrics: bool) -> None:
    """Called as a flagged backend is built, which is before the scheduler binds its handlers."""
    hook_once(ANSWER, _add_status, "AFTER")
    share_with_peers()
    if with_metrics:
        from ..metrics import Metrics  # prometheus_client picks its mode as it is imported.

        board.readers.append(Metrics("sglang:wavefill_").show)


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
