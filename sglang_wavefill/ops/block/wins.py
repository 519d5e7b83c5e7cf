"""The row counts at which each part of the block was measured to speed up a server's step.

Only these run by default. They come from `scripts/server_bench/block_pieces.py`, on an H200.
"""

from collections.abc import Mapping, Sequence

from .spec import PieceSpec, as_in_vllm, v4_pieces

HEADS = (8, 16, 32, 64)
# For a V4-Flash rank of each of `HEADS`, a part wins in SGLang up to this many rows.
MOST_ROWS = {
    "hyper_connection": (256, 256, 256, 256),
    "wqkv_a":           ( 16,  32,  32,  32),
    "c4_wqkv_a":        ( 16,  32,  32,  32),
    "c128_wqkv_a":      (  8,  16,  16,   8),
    "wq_b":             ( 32,  16,  16,   8),
    "c4_wq_b":          ( 16,  16,   8,   8),
    "wo_a":             ( 16,  16,   1,   0),
    "wo_b":             ( 32,  16,  16,   4),
    "side_streams":     (256, 256, 256, 256),
    "uncopied_wo_a":    (  0, 256, 256, 256),
}  # fmt: skip
# Only 16 heads were timed in vLLM. The hyper-connection is alike at all, and overlaps with nothing.
MOST_ROWS_IN_VLLM = {
    "hyper_connection": (128, 128, 128, 128),
    "wqkv_a":           (  0,  16,   0,   0),
    "c4_wqkv_a":        (  0,  16,   0,   0),
    "c128_wqkv_a":      (  0,  16,   0,   0),
    "wq_b":             (  0,   8,   0,   0),
    "indexer_wq_b":     (  0,   4,   0,   0),
    "wo_a":             (  0,  16,   0,   0),
    "wo_b":             (  0,  16,   0,   0),
}  # fmt: skip


def flash_pieces(heads: int) -> list[PieceSpec]:
    sizes = {"hidden": 4_096, "q_rank": 1_024, "o_rank": 1_024, "index_heads": 64}
    return v4_pieces(heads=heads, groups=heads // 8, ratios=(0, 4, 128), **sizes)


def measured_wins(specs: Sequence[PieceSpec]) -> Mapping[str, range] | None:
    """Return the wins of the rank that has these pieces, or `None` if no such rank is listed."""
    for column, heads in enumerate(HEADS):
        pieces = flash_pieces(heads)
        for known, table in ((pieces, MOST_ROWS), (as_in_vllm(pieces), MOST_ROWS_IN_VLLM)):
            if set(specs) <= set(known):
                return {part: range(1, most[column] + 1) for part, most in table.items()}
    return None
