"""Sparse decode in portable Triton, with the Gluon kernel's arguments and schedules.

It runs in the interpreter, takes any float `q` and any alignment, and stands in wherever Gluon does
not compile.
"""

import triton
import triton.language as tl

from sglang_wavefill.ops.common.partials import bound_of, scale_for
from sglang_wavefill.ops.common.triton_utils import (
    EMPTY_ROW_MAX,
    INTERPRETED,
    round_to,
    row_starts,
    wait_for_previous_kernel,
    widen_e4m3,
)
from sglang_wavefill.ops.sparse.cache import locate
from sglang_wavefill.ops.sparse.dsa_layout import SCALED_DIM, SCALES
from sglang_wavefill.ops.sparse.v4_layout import DIM, FP8_DIM, FP8_GROUPS, GROUP_DIM, ROPE_DIM

from .epilogue import (
    Results,
    finish_request,
    finish_segment,
    is_last_to_finish,
    is_whole,
    load_sinks,
    merge_segments,
)
from .scheduler import (
    UNSPECIALISED,
    Cursor,
    IndexList,
    find_partition,
    next_segment,
    partitions_of_request,
    quotient,
    row_pools,
    segment_tiles,
    tile_entries,
    window_rows,
)


@triton.jit
def load_keys(slots: tl.tensor, pool: tl.tuple, LAYOUT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return float32 values `[token, 512]`, RoPE columns `[token, 64]`, and which rows are keys."""
    rows, scales, live = locate(slots, pool, LAYOUT)
    rows, scales, mask = rows[:, None, None], scales[:, None, None], live[:, None, None]
    if LAYOUT == "v4":
        group = tl.arange(0, DIM // GROUP_DIM)[None, :, None]
        in_fp8 = mask & (group < FP8_GROUPS)
        exponents = tl.load(scales + group, in_fp8, 0).to(tl.uint32)
        fp8 = _load_e4m3(rows + group * GROUP_DIM, in_fp8, GROUP_DIM)
        fp8 *= (exponents << 23).to(tl.float32, bitcast=True)
        rope = _load_bf16(rows + FP8_DIM, mask, ROPE_DIM)
        values = tl.where(group < FP8_GROUPS, fp8, rope)
    elif LAYOUT == "dsa":
        group = tl.arange(0, SCALES)[None, :, None]
        values = _load_e4m3(rows + group * SCALED_DIM, mask, SCALED_DIM)
        values *= tl.load(scales.to(tl.pointer_type(tl.float32)) + group, mask, 0.0)
        rope = _load_bf16(scales + 4 * SCALES, mask, ROPE_DIM)
    else:
        values, rope = _load_bf16(rows, mask, DIM), _load_bf16(rows + 2 * DIM, mask, ROPE_DIM)
    return values.reshape([slots.shape[0], DIM]), rope.reshape([slots.shape[0], ROPE_DIM]), live


@triton.jit
def _load_e4m3(starts: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return widen_e4m3(tl.load(starts + tl.arange(0, COUNT)[None, None, :], mask, 0))


@triton.jit
def _load_bf16(starts: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    words = starts.to(tl.pointer_type(tl.uint16)) + tl.arange(0, COUNT)[None, None, :]
    return (tl.load(words, mask, 0).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=UNSPECIALISED)
def attend_portable(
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
    lse: tl.tensor, heads: tl.tensor, partial_out: tl.tensor, statistics: tl.tensor,
    rows: tl.tensor, schedule: tl.tensor, balanced: tl.tensor,
    whole: tl.tensor, nsplit: tl.tensor, tiles_per_split: tl.tensor,
    counters: tl.tensor, fused_merge: tl.tensor, log2_scale: tl.tensor,
    LAYOUT: tl.constexpr, BLOCK_H: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Attend to one partition with one head tile. The flat grid is partitions x head tiles."""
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
        sinks, out, stride_out_request, stride_out_head, lse, heads, partial_out, statistics, rows
    )
    head_tiles = tl.cdiv(heads, BLOCK_H)
    unit = quotient(tl.program_id(0), head_tiles)
    head_tile = tl.program_id(0) - unit * head_tiles
    head, dims = head_tile * BLOCK_H + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, DIM)[None, :]
    wait_for_previous_kernel()

    place = (unit, schedule, balanced, whole, nsplit, tiles_per_split)
    partition, segment = find_partition(place, lists, TILE)
    sink = load_sinks(results, head)
    while segment.left > 0:
        starts = q + segment.request.to(tl.int64) * stride_q_request + head * stride_q_head
        queries = (tl.load(starts + dims, head < heads, 0.0),)
        if q_rope is not None:
            rope = row_starts(q_rope, segment.request, head) + tl.arange(0, ROPE_DIM)[None, :]
            queries += (tl.load(rope, head < heads, 0.0),)
        pools = (window, extra)
        acc, row_max, row_sum = _attend_segment(
            queries, segment, lists, pools, log2_scale, LAYOUT, TILE
        )
        if is_whole(segment, TILE):
            to, factor = finish_request(results, segment, head, sink, row_max, row_sum)
            result = round_to(acc * factor, out.dtype.element_ty)
            tl.store(to + head * stride_out_head + dims, result, head < heads)
        else:
            row_scale = scale_for(bound_of(acc, 1, PARTIAL))
            row = finish_segment(results, partition, segment, head, row_max, row_sum, row_scale)
            partial = round_to(acc * (1 / row_scale), PARTIAL)
            tl.store(row + head * DIM + dims, partial, head < heads)
            if fused_merge != 0:
                first, count = partitions_of_request(partition, segment, TILE)
                tl.debug_barrier()
                if is_last_to_finish(counters + first * head_tiles + head_tile, count):
                    merge_segments(
                        results, segment.request, balanced, first, count, head, dims, sink, 1
                    )
        segment = next_segment(segment, lists, TILE)


@triton.jit
def _attend_segment(
    q: tl.tuple, segment: Cursor, lists: tl.tuple, pools: tl.tuple, log2_scale: tl.tensor,
    LAYOUT: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the weighted sum of values, `[head, dim]`, and each head's row max and row sum."""
    # The interpreter's bf16 dot is wrong.
    DOT: tl.constexpr = tl.float32 if INTERPRETED else tl.bfloat16
    row_max = tl.full([q[0].shape[0], 1], EMPTY_ROW_MAX, tl.float32)
    row_sum, acc = tl.zeros_like(row_max), tl.zeros(q[0].shape, tl.float32)
    rows = tl.arange(0, TILE)
    for tile in range(segment.tile, segment.tile + segment_tiles(segment, TILE)):
        at = Cursor(segment.request, tile, segment.window_keys, segment.keys, segment.left)
        entries, listed = tile_entries(at, lists, rows, TILE)
        pool = row_pools(rows < window_rows(at, TILE), pools)
        keys, rope, live = load_keys(tl.load(entries, listed, -1), pool, LAYOUT)
        keys = keys.to(DOT)
        logits = _dots(q[0], keys)
        if len(q) == 2:
            logits += _dots(q[1], rope.to(DOT))
        logits = tl.where(live[None, :], logits * log2_scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1, keep_dims=True))
        alpha, p = tl.exp2(row_max - new_max), tl.exp2(logits - new_max)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, 1, keep_dims=True)
        acc = tl.dot(p.to(DOT), keys, acc * alpha)
    return acc, row_max, row_sum


@triton.jit
def _dots(q: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Return `q · keys` as `[head, token]`. A q that is finer than bf16 is a sum of two terms."""
    rounded = q.to(tl.float32).to(keys.dtype)
    dots = tl.dot(rounded, tl.trans(keys))
    if q.dtype != tl.bfloat16:
        remainders = (q.to(tl.float32) - rounded.to(tl.float32)).to(keys.dtype)
        dots = tl.dot(remainders, tl.trans(keys), dots)
    return dots
