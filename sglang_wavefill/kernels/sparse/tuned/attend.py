"""The tuned kernel's main loop.

Rows stay packed in shared memory and are unpacked in registers. A row's eight 64-wide scale
groups are the batch axis of every MMA, so a warp owns whole groups and a group's scale is one
factor per token. Group 7 is the bf16 RoPE part: it is zero in that batch and has a small MMA of
its own, 16 dimensions to a warp. Heads lie on the MMA's short axis, so 8 need no padding to 16.

A tile passes two barriers, which the compiler places:

    K · q, summed over the warp's groups  |  softmax, heads divided among warps  |  V · p
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ...fragments import FLAT, axis
from ...primitives import (
    NO_PEAK,
    log_sum_exp,
    reciprocal_or_zero,
    sink_mass,
    wait_for_previous_kernel,
)
from ..schedule import TILE, count_tiles, list_length, split_range, splits_in_use, tile_entries
from ..signature import UNSPECIALISED
from ..v4_layout import DIM, FP8_DIM, FP8_GROUPS
from .fragments import BOOST, load_per_head, store_heads, transpose, unpack_fp8
from .gather import STAGES, allocate_stages, start_copy


@gluon.jit(do_not_specialize=UNSPECIALISED)
def attend_tuned(
    q: gl.tensor, stride_q_request: gl.tensor, stride_q_head: gl.tensor,
    window_pages: gl.tensor, stride_window_page: gl.tensor, window_slots: gl.tensor,
    window_page_size: gl.tensor, window_multiplier: gl.uint32, window_shift: gl.uint32,
    window_indices: gl.tensor, stride_window_indices: gl.tensor,
    window_width: gl.tensor, window_lengths: gl.tensor,
    extra_pages: gl.tensor, stride_extra_page: gl.tensor, extra_slots: gl.tensor,
    extra_page_size: gl.tensor, extra_multiplier: gl.uint32, extra_shift: gl.uint32,
    extra_indices: gl.tensor, stride_extra_indices: gl.tensor,
    extra_width: gl.tensor, extra_lengths: gl.tensor,
    sinks: gl.tensor, out: gl.tensor, stride_out_request: gl.tensor, stride_out_head: gl.tensor,
    partial_out: gl.tensor, partial_lse: gl.tensor,
    heads: gl.tensor, nsplit: gl.tensor, tiles_per_split: gl.tensor, log2_scale: gl.tensor,
    BLOCK_H: gl.constexpr,
) -> None:  # fmt: skip
    # MMA tensors are [group, token or dim, head]: four warps divide the groups, and any more the
    # heads. In the softmax a warp owns whole heads. In a copy, eight threads share a row.
    WARPS: gl.constexpr = gl.num_warps()
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1, WARPS // 4], [1, 16, 8])
    A: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    WARP_H: gl.constexpr = BLOCK_H // WARPS
    SOFTMAX: gl.constexpr = gl.BlockedLayout(
        [1, WARP_H, 1], [1, TILE // WARP_H, WARP_H], [1, 1, WARPS], [1, 2, 0]
    )
    PER_HEAD: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(1, SOFTMAX))
    PER_TOKEN: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, SOFTMAX))
    PER_ROW: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0]))
    EXCHANGE: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [1, 2, 0])

    stages = allocate_stages()
    fp8_pairs, rope, exponents, has_key, successors = stages
    scores = gl.allocate_shared_memory(gl.float32, [4, TILE, BLOCK_H], EXCHANGE)
    probs = gl.allocate_shared_memory(gl.bfloat16, [1, TILE, BLOCK_H], EXCHANGE)
    factors = gl.allocate_shared_memory(gl.float32, [BLOCK_H], FLAT)
    window = (window_pages, stride_window_page, window_slots)
    window += (window_page_size, window_multiplier, window_shift)
    extra = (extra_pages, stride_extra_page, extra_slots)
    extra += (extra_page_size, extra_multiplier, extra_shift)

    head_tiles = gl.cdiv(heads, BLOCK_H)
    request, split = (gl.program_id(0) // head_tiles).to(gl.int64), gl.program_id(1)
    first_head = gl.program_id(0) % head_tiles * BLOCK_H
    live_heads = heads - first_head
    wait_for_previous_kernel()

    # Issue every early load before the first use, so that their latencies overlap.
    window_length = list_length(window_lengths, request, window_width)
    extra_length = list_length(extra_lengths, request, extra_width)
    group, head = axis(8, 0, B), axis(BLOCK_H, 2, B)
    q += request * stride_q_request + (first_head + head) * stride_q_head
    pairs = q.to(gl.pointer_type(gl.int32)) + (group * 32 + axis(32, 1, B))
    q_pairs = gl.load(pairs, (head < live_heads) & (group < FP8_GROUPS), 0)
    q_rope = gl.load(q + (FP8_DIM + axis(4, 0, B) * 16 + axis(16, 1, B)), head < live_heads, 0.0)

    tiles = count_tiles(window_length) + count_tiles(extra_length)
    splits = splits_in_use(tiles, nsplit, tiles_per_split)
    if split >= splits:
        return
    begin, end = split_range(tiles, split, splits)
    lists = (window_indices + request * stride_window_indices, window_length)
    lists += (extra_indices + request * stride_extra_indices, extra_length)
    rows, own_heads = gl.arange(0, TILE, PER_ROW), gl.arange(0, BLOCK_H, PER_HEAD)
    first_slots = ()
    # The first tile's slots are asked for last, so that no load is left to queue behind its copy.
    for i in gl.static_range(STAGES - 1, -1, -1):
        entries, listed = tile_entries(lists, begin + i, end, rows)
        first_slots = (gl.load(entries, listed, -1),) + first_slots
    if sinks is not None:
        sink = gl.load(sinks + first_head + own_heads, own_heads < live_heads, 0.0)
    for i in gl.static_range(STAGES):
        start_copy(stages, i, first_slots[i], begin + i, end, lists, window, extra)
    q_even = ((q_pairs << 16).to(gl.float32, bitcast=True) * BOOST).to(gl.bfloat16)
    q_odd = ((q_pairs & -65536).to(gl.float32, bitcast=True) * BOOST).to(gl.bfloat16)
    q_rope = (q_rope.to(gl.float32) * (1 / BOOST)).to(gl.bfloat16)

    peak = gl.full([BLOCK_H], NO_PEAK, gl.float32, PER_HEAD)
    mass = gl.zeros([1, TILE, BLOCK_H], gl.float32, SOFTMAX)
    acc_even = gl.zeros([8, 32, BLOCK_H], gl.float32, MMA)
    acc_odd = gl.zeros([8, 32, BLOCK_H], gl.float32, MMA)
    acc_rope = gl.zeros([4, 16, BLOCK_H], gl.float32, MMA)
    stage = 0
    async_copy.wait_group(STAGES - 1)
    for tile in range(begin, end):
        # Take all that is needed from the stage now: it is refilled after the first barrier.
        packed = fp8_pairs.index(stage).reshape([TILE, 8, 32])
        k_even, k_odd = unpack_fp8(packed.permute([1, 0, 2]).load(A))
        rope_rows = rope.index(stage).reshape([TILE, 4, 16])
        k_rope, v_rope = rope_rows.permute([1, 0, 2]).load(A), rope_rows.permute([1, 2, 0]).load(A)
        by_group = exponents.index(stage).permute([1, 0])
        k_scale = by_group.load(gl.SliceLayout(2, MMA)).to(gl.int32) << 23
        v_scale = by_group.load(gl.SliceLayout(2, B)).to(gl.int16) << 7
        _, listed = tile_entries(lists, tile + STAGES, end, rows)
        next_slots = gl.where(listed, successors.index(stage).load(PER_ROW), -1)
        live = has_key.index(stage).load(PER_TOKEN)[None, :][:, :, None] != 0

        dots = mma_v2(k_even, q_even, gl.zeros([8, TILE, BLOCK_H], gl.float32, MMA))
        dots = mma_v2(k_odd, q_odd, dots)
        k_scale = k_scale.to(gl.float32, bitcast=True)[:, :, None]
        dots *= gl.where(axis(8, 0, MMA) < FP8_GROUPS, k_scale, 0.0)
        dots = gl.sum(dots.reshape([2, 4, TILE, BLOCK_H]), 0)
        scores.store(mma_v2(k_rope, q_rope, gl.convert_layout(dots, MMA, assert_trivial=True)))

        logits = gl.sum(scores.load(SOFTMAX), 0, keep_dims=True) * (log2_scale * BOOST)
        logits = gl.where(live, logits, -float("inf"))
        start_copy(stages, stage, next_slots, tile + STAGES, end, lists, window, extra)
        new_peak = gl.maximum(peak, gl.max(gl.max(logits, 1), 0))
        decay, p = gl.exp2(peak - new_peak), gl.exp2(logits - new_peak[None, :][:, None, :])
        peak, mass = new_peak, mass * decay[None, :][:, None, :] + p
        probs.store((p * BOOST).to(gl.bfloat16))
        factors.store(decay)
        async_copy.wait_group(STAGES - 1)

        weights, decay = probs.load(B), load_per_head(factors, MMA)
        scaled = weights * v_scale.to(gl.bfloat16, bitcast=True)[:, :, None]
        acc_even = mma_v2(transpose(k_even), scaled, acc_even * decay)
        acc_odd = mma_v2(transpose(k_odd), scaled, acc_odd * decay)
        acc_rope = mma_v2(v_rope, weights.broadcast_to([4, TILE, BLOCK_H]), acc_rope * decay)
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)
    async_copy.wait_group(0)

    accumulators, total = (acc_even, acc_odd, acc_rope), gl.sum(gl.sum(mass, 1), 0)
    if splits == 1:
        if sinks is not None:
            total += sink_mass(sink, peak)
        factors.store(reciprocal_or_zero(total))
        out += request * stride_out_request + first_head * stride_out_head
        store_heads(out, stride_out_head, live_heads, accumulators, factors)
    else:
        row = (request * heads + first_head) * nsplit + split
        factors.store(reciprocal_or_zero(total))
        store_heads(partial_out + row * DIM, nsplit * DIM, live_heads, accumulators, factors)
        lse = log_sum_exp(peak, total)
        gl.store(partial_lse + row + own_heads * nsplit, lse, own_heads < live_heads)
