"""The row counts at which each part of the block was measured to speed up a server's step.

Only these run by default. They come from `scripts/server_bench/block_pieces.py`, on an H200.
"""

from collections.abc import Mapping, Sequence

from .spec import PieceSpec, v4_pieces

MEASURED_WINS: dict[int, dict[str, range]] = {}
"""By a V4-Flash rank's heads, and then by piece or switch."""


def flash_pieces(heads: int) -> list[PieceSpec]:
    sizes = {"hidden": 4_096, "q_rank": 1_024, "o_rank": 1_024, "index_heads": 64}
    return v4_pieces(heads=heads, groups=heads // 8, ratios=(0, 4, 128), **sizes)


def measured_wins(specs: Sequence[PieceSpec]) -> Mapping[str, range] | None:
    """Return the wins of the rank that has these pieces, or `None` if no such rank was timed."""
    ranks = MEASURED_WINS.items()
    return next((wins for heads, wins in ranks if set(specs) <= set(flash_pieces(heads))), None)
