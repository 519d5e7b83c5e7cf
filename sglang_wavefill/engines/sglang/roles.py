"""Keeps the status true to a disaggregated server's role, which may change while it runs.

A server that may switch gets our backend in either role, since SGLang does not build it again.
"""

from typing import Any

from ...log import logger
from ..board import board
from .hooks import hook_once
from .modes import IDLE

SWITCH = "sglang.srt.managers.scheduler.Scheduler.handle_pd_role_switch"


def follow_role(args: Any) -> None:
    if getattr(args, "enable_pd_role_switch", False):
        hook_once(SWITCH, _after_switch, "AFTER")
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


def _after_switch(reply: Any, *_: object) -> None:
    if reply.success:
        take_role(reply.new_role)
