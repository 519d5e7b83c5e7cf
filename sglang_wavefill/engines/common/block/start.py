"""Decides at start-up, together with the other ranks, which pieces of the fused block run.

Every rank computes the hyper-connections and the input projections for itself. If their bits
differed, the ranks would pick different experts and then sum them. So a piece runs only if all
ranks have passed its check and would launch it alike.
"""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang_wavefill.engines.common.hooks import missing_hook
from sglang_wavefill.engines.common.peers import agree, announce
from sglang_wavefill.engines.common.status import never_fatal
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import warn_once
from sglang_wavefill.ops.block.plan import SETTING, UNLISTED_RANK
from sglang_wavefill.settings import Settings

if TYPE_CHECKING:  # A failure to import the kernels must cost only the block.
    from .fused import FusedBlock

Build = Callable[[], "FusedBlock[Any]"]
TOPIC = "fused_block"
OUTVOTED = "another rank does not run it, or would launch it differently"


def start_block(engine: str, build: Build, obstacle: str | None, settings: Settings) -> str:
    """Install what the ranks agree on, and describe it. With an `obstacle`, nothing is built.

    STRICT is a promise about attention. It covers the block only if that was asked for by name,
    and then this raises `Unsupported` for any piece that stays stock.
    """
    if obstacle:
        decline_block()
        return f"stock block ({obstacle})"
    description, problems = _start(engine, build)
    if problems and settings.strict and settings.fused_block:
        raise Unsupported(f"{SETTING}=on, but {problems[0]}")
    return description


@never_fatal()
def announce_block() -> None:
    """Ask the other ranks to wait for this one, which may be slow to load its weights."""
    announce(TOPIC)


@never_fatal()  # The others would give up on this rank in any case.
def decline_block() -> None:
    """Tell the other ranks that this one runs no piece, so that they need not wait for it."""
    agree(TOPIC, dict)


def _start(engine: str, build: Build) -> tuple[str, list[str]]:
    """Return the block's description, and why any part of it that was planned stays stock."""
    try:
        block = build()
    except (Unsupported, ValueError, ImportError, AttributeError, OSError) as error:
        known = isinstance(error, Unsupported | ValueError)  # The specs refuse a shape so.
        reason = str(error) if known else missing_hook(engine, error)
        decline_block()
        warn_once(f"keeping the stock block: {reason}")
        return f"stock block ({reason})", [reason]

    def propose() -> dict[str, str]:
        block.check()
        return {kind: json.dumps(tiles) for kind, tiles in block.launches().items()}

    block.keep_only(set(agree(TOPIC, propose)), OUTVOTED)
    problems = [f"{kind} is stock: {reason}" for kind, reason in block.refused.items()]
    if not (launches := block.launches()):
        return f"stock block ({next(iter(block.refused.values()), UNLISTED_RANK)})", problems
    block.install()
    pieces = ", ".join(f"{kind} at {min(rows)}-{max(rows)} rows" for kind, rows in launches.items())
    return f"fused block in CUDA graphs ({pieces}), checked to {block.checked_error:.1e}", problems
