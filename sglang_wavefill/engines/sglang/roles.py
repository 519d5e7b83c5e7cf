"""Keeps the status true to a disaggregated server's role, which may change while it runs.

A server that may switch gets our backend in either role, since SGLang does not build it again.
"""

from functools import cache
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ...log import logger
from ..board import board
from .modes import IDLE

SWITCH = "sglang.srt.managers.scheduler.Scheduler.handle_pd_role_switch"


def follow_role(args: Any) -> None:
    if getattr(args, "enable_pd_role_switch", False):
        _hook_switch()
        take_role(args.disaggregation_mode)


def take_role(role: str) -> None:
    status = board.status
    if role == "prefill" and status.state in ("silent", "active"):
        board.post_idle(IDLE)
    elif role == "decode" and status.state == "idle":
        board.post_resumed()
    else:
        return
    logger.info(f"wavefill {status.state}: {status.detail}")


@cache
def _hook_switch() -> None:
    HookRegistry.register(SWITCH, _after_switch, HookType.AFTER)
    HookRegistry.apply_hooks()


def _after_switch(reply: Any, *_: object) -> None:
    if reply.success:
        take_role(reply.new_role)
