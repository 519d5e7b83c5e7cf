"""Puts the ranks' statuses in SGLang's `/server_info` and `/metrics`."""

from functools import cache
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ...status import KEY
from ..board import board, never_fatal
from ..peers import replica_status, share_with_peers

ANSWER = "sglang.srt.managers.scheduler.Scheduler.get_internal_state"


@cache
def publish_status(with_metrics: bool) -> None:
    """Called as a flagged backend is built, which is before the scheduler binds its handlers."""
    HookRegistry.register(ANSWER, _add_status, HookType.AFTER)
    HookRegistry.apply_hooks()
    share_with_peers()
    if with_metrics:
        from ..metrics import Metrics  # prometheus_client picks its mode as it is imported.

        board.readers.append(Metrics("sglang:wavefill_").show)


@never_fatal()
def _add_status(reply: Any, *_: object) -> None:
    reply.internal_state[KEY] = replica_status().model_dump(mode="json")
