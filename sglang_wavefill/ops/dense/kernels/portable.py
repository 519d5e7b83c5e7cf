"""Dense decode in portable Triton, with the Gluon kernels' arguments and schedule.

It runs in the interpreter, takes any alignment, and stands in wherever Gluon does not compile.
"""

import triton
import triton.language as tl

from sglang_wavefill.ops.common.partials import bound_of, pack_statistics, scale_for
from sglang_wavefill.ops.common.scheduler import statistics_index
from sglang_wavefill.ops.common.triton_utils import (
    EMPTY_ROW_MAX,
    INTERPRETED,
    log_sum_exp,
    reciprocal_or_zero,
    round_to,
    row_starts,
    sink_weight,
    unsplit_lse,
)

from .common import (
    UNSPECIALISED,
    base2_logits,
    can_see,
    current_scales,
    head_tile,
    in_scratch,
    weight_boost,
)
from .items import lanes_of, read_item, read_members, result_rows, segment_in, start_work


@triton.jit(do_not_specialize=UNSPECIALISED)
def dense_portable(
    q: tl.tuple, q_rope: tl.tuple, k: tl.tuple, v_or_rope: tl.tuple, slots: tl.tensor,
    indptr: tl.tensor, indices: tl.tensor, schedule: tl.tensor,
    sinks: tl.tensor, out: tl.tuple, lse: tl.tensor, scratch: tl.tuple,
    scale: tl.tensor, cap: tl.tensor, v_scale: tl.tensor, live_scales: tl.tuple, window: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, TOKENS: tl.constexpr,
    DIM: tl.constexpr, V_OR_ROPE_DIM: tl.constexpr, SCRATCH_ROWS: tl.constexpr,
    BLOCK_H: tl.constexpr, TILE: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """Attend to one partition with one head tile. The grid is (head tiles, partitions)."""
    DTYPE: tl.constexpr = q[0].dtype.element_ty
    PARTIAL: tl.constexpr = scratch[0].dtype.element_ty
    # The interpreter's bf16 dot is wrong.
    DOT: tl.constexpr = tl.float32 if INTERPRETED and DTYPE.is_bf16() else DTYPE
    BOOST: tl.constexpr = weight_boost(DOT)
    V_DIM: tl.constexpr = V_OR_ROPE_DIM if q_rope is None else DIM
    tile = head_tile(tl.program_id(0), GROUP, TOKENS, BLOCK_H)
    member, token, head = lanes_of(tile, tl.arange(0, BLOCK_H), GROUP, TOKENS)
    kv_head, dims = tile[0], tl.arange(0, _padded(V_DIM))[None, :]
    work = start_work(schedule, STEPS)

    scale, v_scale = current_scales(scale, v_scale / BOOST, live_scales)
    for index in range(work.first, work.end):
        item = read_item(schedule, indptr, work, index)
        segment, members = segment_in(item, work), read_members(schedule, work, item, member)
        start, stop, list_end = segment.start, segment.stop, segment.list_end
        rows = result_rows(work, segment, members)
        real, q_row = rows >= 0, members[0] * TOKENS + token
        queries = _load_rows(q, q_row, head, real, DIM, DOT)
        if q_rope is not None:
            rope_queries = _load_rows(q_rope, q_row, head, real, V_OR_ROPE_DIM, DOT)
        row_max = tl.full([BLOCK_H], EMPTY_ROW_MAX, tl.float32)
        row_sum = tl.zeros([BLOCK_H], tl.float32)
        acc = tl.zeros([BLOCK_H, _padded(V_DIM)], tl.float32)
        for tile_start in range(start, stop, TILE):
            entries = tile_start + tl.arange(0, TILE)
            slot = tl.load(indices + entries, entries < stop, -1)
            live = (slot >= 0) & (slot < slots)
            keys = _load_rows(k, slot, kv_head, live, DIM, DOT)
            values = _load_rows(v_or_rope, slot, kv_head, live, V_OR_ROPE_DIM, DOT)
            dots = tl.dot(queries, tl.trans(keys))
            if q_rope is not None:
                dots = tl.dot(rope_queries, tl.trans(values), dots)
                values = keys
            seen = can_see(token[:, None], entries[None, :], list_end, window, TOKENS)
            logits = tl.where(live[None, :] & seen, base2_logits(dots, scale, cap), -float("inf"))
            new_max = tl.maximum(row_max, tl.max(logits, 1))
            alpha, p = tl.exp2(row_max - new_max), tl.exp2(logits - new_max[:, None])
            row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, 1)
            acc = tl.dot((p * BOOST).to(DOT), values, acc * alpha[:, None])

        stored = real[:, None] & (dims < V_DIM)
        if segment.whole:
            if sinks is not None:
                sink = tl.load(sinks + head, real, 0.0)
            if lse is not None:
                own_lse = unsplit_lse(row_max, row_sum, None if sinks is None else sink)
                tl.store(lse + q_row.to(tl.int64) * HEADS + head, own_lse, real)
            if sinks is not None:
                row_sum += sink_weight(sink, row_max)
            result = round_to(acc * (reciprocal_or_zero(row_sum) * v_scale)[:, None], DTYPE)
            tl.store(row_starts(out, q_row, head)[:, None] + dims, result, stored)
        else:
            row_scale = scale_for(bound_of(acc, 1, PARTIAL))
            factor = row_scale.reshape(row_sum.shape) * reciprocal_or_zero(row_sum) * v_scale
            place = scratch[1] + statistics_index(rows, token * HEADS + head, SCRATCH_ROWS)
            tl.store(place, pack_statistics(log_sum_exp(row_max, row_sum), factor), real)
            words = round_to(acc * (1 / row_scale), PARTIAL).to(tl.int16, bitcast=True)
            starts = row_starts(in_scratch(scratch, HEADS, V_DIM), rows * TOKENS + token, head)
            tl.store(starts[:, None] + dims, words, stored)


@triton.constexpr_function
def _padded(dim: int) -> int:
    return max(1 << (dim - 1).bit_length(), 16)


@triton.jit
def _load_rows(
    tensor: tl.tuple, outer: tl.tensor, inner: tl.tensor, live: tl.tensor,
    DIM: tl.constexpr, DOT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load `tensor[outer, inner]` as `[row, dim]`, padded with zeros to a power of two.

    At least one of the two indices is a vector.
    """
    STORED: tl.constexpr = tensor[0].dtype.element_ty
    dims = tl.arange(0, _padded(DIM))[None, :]
    sources, exists = row_starts(tensor, outer, inner)[:, None] + dims, live[:, None] & (dims < DIM)
    if STORED.is_fp8():
        # Moved into the same fields of a float16, a byte is its value over a power of two.
        byte = tl.load(sources.to(tl.pointer_type(tl.uint8)), exists, 0).to(tl.uint16)
        bits = ((byte & 0x80) << 8) | ((byte & 0x7F) << (10 - STORED.fp_mantissa_width))
        if STORED.is_fp8e4nv():
            bits = tl.where(byte & 0x7F == 0x7F, 0x7E00, bits)  # This is e4m3's only NaN.
        halves = bits.to(tl.uint16).to(tl.float16, bitcast=True)
        return (halves.to(tl.float32) * 2.0 ** (15 - STORED.exponent_bias)).to(DOT)
    else:
        return tl.load(sources, exists, 0.0).to(DOT)
