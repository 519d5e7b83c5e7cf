"""Sparse decode in plain Triton: the tuned kernel's twin, with the same arguments and schedule.

It runs in the interpreter, takes any float `q` and any alignment, and stands in wherever the
tuned kernel does not compile.
"""

import triton
import triton.language as tl

from ..primitives import (
    INTERPRETED,
    NO_PEAK,
    log_sum_exp,
    reciprocal_or_zero,
    round_to,
    sink_mass,
    wait_for_previous_kernel,
)
from .schedule import (
    TILE,
    count_tiles,
    list_length,
    split_range,
    splits_in_use,
    tile_entries,
    tile_pool,
)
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
    return tl.where(group < FP8_GROUPS, fp8, rope).to(dtype).reshape([TILE, DIM]), live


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
    partial_out: tl.tensor, partial_lse: tl.tensor,
    heads: tl.tensor, nsplit: tl.tensor, tiles_per_split: tl.tensor, log2_scale: tl.tensor,
    BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    DOT: tl.constexpr = tl.float32 if INTERPRETED else tl.bfloat16  # Its bf16 dot is wrong.
    window = (window_pages, stride_window_page, window_slots)
    window += (window_page_size, window_multiplier, window_shift)
    extra = (extra_pages, stride_extra_page, extra_slots)
    extra += (extra_page_size, extra_multiplier, extra_shift)

    head_tiles = tl.cdiv(heads, BLOCK_H)
    request, split = (tl.program_id(0) // head_tiles).to(tl.int64), tl.program_id(1)
    head = (tl.program_id(0) % head_tiles * BLOCK_H + tl.arange(0, BLOCK_H)).to(tl.int64)
    dims, live_heads = tl.arange(0, DIM)[None, :], head < heads
    wait_for_previous_kernel()

    window_length = list_length(window_lengths, request, window_width)
    extra_length = list_length(extra_lengths, request, extra_width)
    window_tiles = count_tiles(window_length)
    tiles = window_tiles + count_tiles(extra_length)
    splits = splits_in_use(tiles, nsplit, tiles_per_split)
    if split >= splits:
        return
    begin, end = split_range(tiles, split, splits)
    lists = (window_indices + request * stride_window_indices, window_length)
    lists += (extra_indices + request * stride_extra_indices, extra_length)
    q += request * stride_q_request + head[:, None] * stride_q_head
    exact = tl.load(q + dims, live_heads[:, None], 0.0).to(tl.float32)
    # Keys are exact in bf16. A finer q is the sum of two bf16 parts.
    queries = exact.to(DOT)
    remainders = (exact - queries.to(tl.float32)).to(DOT)

    peak = tl.full([BLOCK_H], NO_PEAK, tl.float32)
    total = tl.zeros([BLOCK_H], tl.float32)
    acc = tl.zeros([BLOCK_H, DIM], tl.float32)
    for tile in range(begin, end):
        entries, listed = tile_entries(lists, tile, end, tl.arange(0, TILE))
        pool = tile_pool(tile < window_tiles, window, extra)
        keys, live = load_keys(tl.load(entries, listed, -1), pool, DOT)
        logits = tl.dot(queries, tl.trans(keys))
        if q.dtype.element_ty != tl.bfloat16:
            logits = tl.dot(remainders, tl.trans(keys), logits)
        logits = tl.where(live[None, :], logits * log2_scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        decay, p = tl.exp2(peak - new_peak), tl.exp2(logits - new_peak[:, None])
        peak, total = new_peak, total * decay + tl.sum(p, 1)
        acc = tl.dot(p.to(DOT), keys, acc * decay[:, None])

    if splits == 1:
        if sinks is not None:
            total += sink_mass(tl.load(sinks + head, live_heads, 0.0), peak)
        result = round_to(acc * reciprocal_or_zero(total)[:, None], out.dtype.element_ty)
        starts = out + request * stride_out_request + head[:, None] * stride_out_head
        tl.store(starts + dims, result, live_heads[:, None])
    else:
        row = (request * heads + head) * nsplit + split
        partial = acc * reciprocal_or_zero(total)[:, None]
        tl.store(partial_out + row[:, None] * DIM + dims, partial, live_heads[:, None])
        tl.store(partial_lse + row, log_sum_exp(peak, total), live_heads)
