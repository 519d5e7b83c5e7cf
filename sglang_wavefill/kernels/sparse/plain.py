"""Sparse decode in plain Triton: the tuned kernel's twin, with the same arguments and schedules.

It runs in the interpreter, takes any float `q` and any alignment, and stands in wherever the
tuned kernel does not compile.
"""

import triton
import triton.language as tl

from ..primitives import INTERPRETED, NO_PEAK, round_to, wait_for_previous_kernel
from .cursor import Cursor, IndexList, next_piece, piece_tiles, row_pools, tile_entries, window_rows
from .results import Results, close_piece, is_last_to_finish, is_whole, join_pieces, load_sinks
from .schedule import find_part, parts_of_request, quotient
from .signature import UNSPECIALISED
from .v4_layout import DIM, FP8_DIM, FP8_GROUPS, GROUP_DIM, locate


@triton.jit
def load_keys(slots: tl.tensor, pool: tl.tuple, dtype: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's keys, zero where there is none, and which rows have one."""
    rows, footers, live = locate(slots, pool)
    rows, footers = rows[:, None, None], footers[:, None, None]
    group = tl.arange(0, DIM // GROUP_DIM)[None, :, None]
    dims = tl.arange(0, GROUP_DIM)[None, None, :]
    in_fp8 = live[:, None, None] & (group < FP8_GROUPS)
    # An e4m3 byte, moved into the same fields of a float16, is its value / 256.
    byte = tl.load(rows + group * GROUP_DIM + dims, in_fp8, 0).to(tl.uint16)
    bits = (((byte & 0x80) << 8) | ((byte & 0x7F) << 7)).to(tl.uint16)
    fp8 = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    fp8 *= (tl.load(footers + group, in_fp8, 0).to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    rope = tl.load((rows + FP8_DIM).to(tl.pointer_type(tl.uint16)) + dims, live[:, None, None], 0)
    rope = (rope.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return tl.where(group < FP8_GROUPS, fp8, rope).to(dtype).reshape([slots.shape[0], DIM]), live


@triton.jit(do_not_specialize=UNSPECIALISED)
def attend_plain(
    q: tl.tensor, stride_q_request: tl.tensor, stride_q_head: tl.tensor,
    window_pages: tl.tensor, stride_window_page: tl.tensor, window_slots: tl.tensor,
    window_page_size: tl.tensor, window_multiplier: tl.uint32, window_shift: tl.uint32,
    window_indices: tl.tensor, stride_window_indices: tl.tensor,
    window_width: tl.tensor, window_lengths: tl.tensor,
    extra_pages: tl.tensor, stride_extra_page: tl.tensor, extra_slots: tl.tensor,
    extra_page_size: tl.tensor, extra_multiplier: tl.uint32, extra_shift: tl.uint32,
    extra_indices: tl.tensor, stride_extra_indices: tl.tensor,
    extra_width: tl.tensor, extra_lengths: tl.tensor,
    sinks: tl.tensor, out: tl.tensor, stride_out_request: tl.tensor, stride_out_head: tl.tensor,
    heads: tl.tensor, partial_out: tl.tensor, partial_lse: tl.tensor, rows: tl.tensor,
    table: tl.tensor, balanced: tl.tensor,
    whole: tl.tensor, nsplit: tl.tensor, tiles_per_split: tl.tensor,
    counters: tl.tensor, one_launch: tl.tensor, log2_scale: tl.tensor,
    BLOCK_H: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    window = (window_pages, stride_window_page, window_slots)
    window += (window_page_size, window_multiplier, window_shift)
    extra = (extra_pages, stride_extra_page, extra_slots)
    extra += (extra_page_size, extra_multiplier, extra_shift)
    lists = (
        IndexList(window_indices, stride_window_indices, window_width, window_lengths),
        IndexList(extra_indices, stride_extra_indices, extra_width, extra_lengths),
    )
    results = Results(
        sinks, out, stride_out_request, stride_out_head, heads, partial_out, partial_lse, rows
    )
    head_tiles = tl.cdiv(heads, BLOCK_H)
    unit = quotient(tl.program_id(0), head_tiles)
    head_tile = tl.program_id(0) - unit * head_tiles
    head, dims = head_tile * BLOCK_H + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, DIM)[None, :]
    wait_for_previous_kernel()

    place = (unit, table, balanced, whole, nsplit, tiles_per_split)
    part, piece = find_part(place, lists, TILE)
    sink = load_sinks(results, head)
    while piece.left > 0:
        starts = q + piece.request.to(tl.int64) * stride_q_request + head * stride_q_head
        queries = tl.load(starts + dims, head < heads, 0.0)
        acc, peak, total = _attend_piece(queries, piece, lists, (window, extra), log2_scale, TILE)
        to, stride, factor = close_piece(results, part, piece, head, sink, peak, total, TILE)
        result = round_to(acc * factor, out.dtype.element_ty)
        tl.store(to + head * stride + dims, result, head < heads)
        if one_launch != 0 and not is_whole(piece, TILE):
            first, pieces = parts_of_request(part, piece, TILE)
            tl.debug_barrier()
            if is_last_to_finish(counters + first * head_tiles + head_tile, pieces):
                join_pieces(results, piece.request, balanced, first, pieces, head, dims, sink, 1)
        piece = next_piece(piece, lists, TILE)


@triton.jit
def _attend_piece(
    q: tl.tensor, piece: Cursor, lists: tl.tuple, pools: tl.tuple, log2_scale: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The weighted sum of its keys, and each head's peak and total."""
    DOT: tl.constexpr = tl.float32 if INTERPRETED else tl.bfloat16  # Its bf16 dot is wrong.
    # Keys are exact in bf16. A finer q is the sum of two bf16 parts.
    queries = q.to(tl.float32).to(DOT)
    remainders = (q.to(tl.float32) - queries.to(tl.float32)).to(DOT)

    peak = tl.full([q.shape[0], 1], NO_PEAK, tl.float32)
    total, acc = tl.zeros_like(peak), tl.zeros(q.shape, tl.float32)
    rows = tl.arange(0, TILE)
    for tile in range(piece.tile, piece.tile + piece_tiles(piece, TILE)):
        at = Cursor(piece.request, tile, piece.window_keys, piece.keys, piece.left)
        entries, listed = tile_entries(at, lists, rows, TILE)
        pool = row_pools(rows < window_rows(at, TILE), pools)
        keys, live = load_keys(tl.load(entries, listed, -1), pool, DOT)
        logits = tl.dot(queries, tl.trans(keys))
        if q.dtype != tl.bfloat16:
            logits = tl.dot(remainders, tl.trans(keys), logits)
        logits = tl.where(live[None, :], logits * log2_scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        decay, p = tl.exp2(peak - new_peak), tl.exp2(logits - new_peak)
        peak, total = new_peak, total * decay + tl.sum(p, 1, keep_dims=True)
        acc = tl.dot(p.to(DOT), keys, acc * decay)
    return acc, peak, total
