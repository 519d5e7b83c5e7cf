"""The row counts at which each part of the block was measured to speed up a server's step.

They come from `scripts/server_bench/block_pieces.py`, on an H200. On such a card they stand in
place of a race, which can time a piece only alone.
"""

from collections.abc import Mapping, Sequence

from .spec import PieceSpec, as_in_vllm, v4_pieces

Table = Mapping[str, Sequence[int | None]]
HEADS = (8, 16, 32, 64)
# For a V4-Flash rank of each of `HEADS`, a part wins in SGLang up to this many rows.
MOST_ROWS: Table = {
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
MOST_ROWS_IN_VLLM: Table = {
    "hyper_connection": ( 128, 128,  128,  128),
    "wqkv_a":           (None,  16, None, None),
    "c4_wqkv_a":        (None,  16, None, None),
    "c128_wqkv_a":      (None,  16, None, None),
    "wq_b":             (None,   8, None, None),
    "indexer_wq_b":     (None,   4, None, None),
    "wo_a":             (None,  16, None, None),
    "wo_b":             (None,  16, None, None),
}  # fmt: skip


def flash_pieces(heads: int) -> list[PieceSpec]:
    sizes = {"hidden": 4_096, "q_rank": 1_024, "o_rank": 1_024, "index_heads": 64}
    return v4_pieces(heads=heads, groups=heads // 8, ratios=(0, 4, 128), **sizes)


def measured_wins(specs: Sequence[PieceSpec]) -> Mapping[str, range]:
    """Return the wins of each part that was timed in the rank that has these pieces."""
    for column, heads in enumerate(HEADS):
        pieces = flash_pieces(heads)
        for known, table in ((pieces, MOST_ROWS), (as_in_vllm(pieces), MOST_ROWS_IN_VLLM)):
            if set(specs) <= set(known):
                limits = ((part, most[column]) for part, most in table.items())
                return {part: range(1, most + 1) for part, most in limits if most is not None}
    return {}
