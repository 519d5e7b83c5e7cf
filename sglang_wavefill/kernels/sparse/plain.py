"""Sparse decode in plain Triton: the tuned kernel's twin, with the same arguments and schedules.

It runs in the interpreter, takes any float `q` and any alignment, and stands in wherever the
tuned kernel does not compile.
"""

import triton
import triton.language as tl

from ..partials import bound_of, scale_for
from ..primitives import INTERPRETED, NO_PEAK, round_to, row_starts, wait_for_previous_kernel
from .cursor import Cursor, IndexList, next_piece, piece_tiles, row_pools, tile_entries, window_rows
from .plain_rows import load_keys
from .results import (
    Results,
    close_piece,
    close_request,
    is_last_to_finish,
    is_whole,
    join_pieces,
    load_sinks,
)
from .schedule import find_part, parts_of_request, quotient
from .signature import UNSPECIALISED
from .v4_layout import DIM, ROPE_DIM


@triton.jit(do_not_specialize=UNSPECIALISED)
def attend_plain(
    q: tl.tensor, stride_q_request: tl.tensor, stride_q_head: tl.tensor, q_rope: tl.tuple,
    window_pages: tl.tensor, stride_window_page: tl.tensor, window_slots: tl.tensor,
    window_page_size: tl.tensor, window_multiplier: tl.uint32, window_shift: tl.uint32,
    window_indices: tl.tensor, stride_window_indices: tl.tensor,
    window_width: tl.tensor, window_lengths: tl.tensor,
    extra_pages: tl.tensor, stride_extra_page: tl.tensor, extra_slots: tl.tensor,
    extra_page_size: tl.tensor, extra_multiplier: tl.uint32, extra_shift: tl.uint32,
    extra_indices: tl.tensor, stride_extra_indices: tl.tensor,
    extra_width: tl.tensor, extra_lengths: tl.tensor,
    sinks: tl.tensor, out: tl.tensor, stride_out_request: tl.tensor, stride_out_head: tl.tensor,
    heads: tl.tensor, partial_out: tl.tensor, statistics: tl.tensor, rows: tl.tensor,
    table: tl.tensor, balanced: tl.tensor,
    whole: tl.tensor, nsplit: tl.tensor, tiles_per_split: tl.tensor,
    counters: tl.tensor, one_launch: tl.tensor, log2_scale: tl.tensor,
    LAYOUT: tl.constexpr, BLOCK_H: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    PARTIAL: tl.constexpr = partial_out.dtype.element_ty
    window = (window_pages, stride_window_page, window_slots)
    window += (window_page_size, window_multiplier, window_shift)
    extra = (extra_pages, stride_extra_page, extra_slots)
    extra += (extra_page_size, extra_multiplier, extra_shift)
    lists = (
        IndexList(window_indices, stride_window_indices, window_width, window_lengths),
        IndexList(extra_indices, stride_extra_indices, extra_width, extra_lengths),
    )
    results = Results(
        sinks, out, stride_out_request, stride_out_head, heads, partial_out, statistics, rows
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
        queries = (tl.load(starts + dims, head < heads, 0.0),)
        if q_rope is not None:
            rope = row_starts(q_rope, piece.request, head) + tl.arange(0, ROPE_DIM)[None, :]
            queries += (tl.load(rope, head < heads, 0.0),)
        pools = (window, extra)
        acc, peak, total = _attend_piece(queries, piece, lists, pools, log2_scale, LAYOUT, TILE)
        if is_whole(piece, TILE):
            to, factor = close_request(results, piece, sink, peak, total)
            result = round_to(acc * factor, out.dtype.element_ty)
            tl.store(to + head * stride_out_head + dims, result, head < heads)
        else:
            row_scale = scale_for(bound_of(acc, 1, PARTIAL))
            row = close_piece(results, part, piece, head, peak, total, row_scale)
            partial = round_to(acc * (1 / row_scale), PARTIAL)
            tl.store(row + head * DIM + dims, partial, head < heads)
            if one_launch != 0:
                first, count = parts_of_request(part, piece, TILE)
                tl.debug_barrier()
                if is_last_to_finish(counters + first * head_tiles + head_tile, count):
                    join_pieces(results, piece.request, balanced, first, count, head, dims, sink, 1)
        piece = next_piece(piece, lists, TILE)


@triton.jit
def _attend_piece(
    q: tl.tuple, piece: Cursor, lists: tl.tuple, pools: tl.tuple, log2_scale: tl.tensor,
    LAYOUT: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The weighted sum of its keys, and each head's peak and total."""
    DOT: tl.constexpr = tl.float32 if INTERPRETED else tl.bfloat16  # Its bf16 dot is wrong.
    peak = tl.full([q[0].shape[0], 1], NO_PEAK, tl.float32)
    total, acc = tl.zeros_like(peak), tl.zeros(q[0].shape, tl.float32)
    rows = tl.arange(0, TILE)
    for tile in range(piece.tile, piece.tile + piece_tiles(piece, TILE)):
        at = Cursor(piece.request, tile, piece.window_keys, piece.keys, piece.left)
        entries, listed = tile_entries(at, lists, rows, TILE)
        pool = row_pools(rows < window_rows(at, TILE), pools)
        keys, rope, live = load_keys(tl.load(entries, listed, -1), pool, LAYOUT)
        keys = keys.to(DOT)
        logits = _dots(q[0], keys)
        if len(q) == 2:
            logits += _dots(q[1], rope.to(DOT))
        logits = tl.where(live[None, :], logits * log2_scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        decay, p = tl.exp2(peak - new_peak), tl.exp2(logits - new_peak)
        peak, total = new_peak, total * decay + tl.sum(p, 1, keep_dims=True)
        acc = tl.dot(p.to(DOT), keys, acc * decay)
    return acc, peak, total


@triton.jit
def _dots(q: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """A q that is finer than bf16 is the sum of two parts."""
    rounded = q.to(tl.float32).to(keys.dtype)
    dots = tl.dot(rounded, tl.trans(keys))
    if q.dtype != tl.bfloat16:
        remainders = (q.to(tl.float32) - rounded.to(tl.float32)).to(keys.dtype)
        dots = tl.dot(remainders, tl.trans(keys), dots)
    return dots
