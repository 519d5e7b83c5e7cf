"""Decides at start-up, together with the other ranks, which pieces of the fused block run.

Every rank computes the hyper-connections and the input projections for itself. If their bits
differed, the ranks would pick different experts and then sum them. So a piece runs only at those
row counts where all ranks have passed its check and would launch it alike.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang_wavefill.engines.common.hooks import missing_hook
from sglang_wavefill.engines.common.peers import agree, announce
from sglang_wavefill.engines.common.status import never_fatal
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import warn_once
from sglang_wavefill.ops.block.plan import SETTING
from sglang_wavefill.race.base import Race
from sglang_wavefill.settings import Settings

if TYPE_CHECKING:  # A failure to import the kernels must cost only the block.
    from .fused import FusedBlock

Build = Callable[[], "FusedBlock[Any]"]
TOPIC = "fused_block"


def races_of_block(build: Build, settings: Settings) -> list[Race]:
    """Return the block's races, and ask the other ranks to wait while this one runs them."""
    announce_block()
    try:
        return [*build().races()] if settings.fused_block is None else []
    except Exception:  # `start_block` meets it again, and says what it means.
        return []


def start_block(engine: str, build: Build, settings: Settings) -> str:
    """Install what the ranks agree on, and describe it.

    STRICT is a promise about attention. It covers the block only if that was asked for by name,
    and then this raises `Unsupported` for any piece that stays stock.
    """
    if settings.fused_block is False:
        decline_block()
        return f"stock block ({SETTING}=off)"
    description, problems = _start(engine, build)
    if problems and settings.strict and settings.fused_block:
        raise Unsupported(f"{SETTING}=on, but {problems[0]}")
    return description


@never_fatal()
def announce_block() -> None:
    """Ask the other ranks to wait for this one, which may be slow to load its weights or race."""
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
        launches = block.launches().items()
        return {f"{kind} {rows}": tiles[rows] for kind, tiles in launches for rows in tiles}

    first_route = block.plan(1).pieces[0].route
    block.keep_only({(kind, int(rows)) for kind, rows in map(str.split, agree(TOPIC, propose))})
    problems = [f"{part} is stock: {reason}" for part, reason in block.problems.items()]
    if not (pieces := block.describe()):
        return f"stock block ({next(iter(block.problems.values()), first_route.reason)})", problems
    block.install()
    return f"fused block in CUDA graphs ({pieces}), checked to {block.checked_error:.1e}", problems
