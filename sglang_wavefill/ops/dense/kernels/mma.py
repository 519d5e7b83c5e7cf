"""Dense decode in Gluon with `mma.sync`, for up to 16 queries to a head tile.

A CTA streams its partition's keys through a pipeline in shared memory, in tiles that ignore where
requests end, so its copies never pause. A tile that spans requests is used once for each of them.

Tensors are `[slice, token or word, head]`. A warp owns a slice of the dimensions, in `K · q` and in
`V · p` alike, and repeats the softmax for itself. Heads lie on the MMA's short axis, so a group of
8 needs no padding, and draft tokens are more heads. A tile passes two barriers, which the compiler
places:

    |  K · q over the warp's slice  |  sum the slices, softmax, V · p, refill the stage
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from sglang_wavefill.ops.common.gluon_utils import axis
from sglang_wavefill.ops.common.scheduler import read_partition, scratch_row, segment_of
from sglang_wavefill.ops.common.triton_utils import (
    EMPTY_ROW_MAX,
    log_sum_exp,
    reciprocal_or_zero,
    row_starts,
    sink_weight,
    unsplit_lse,
    wait_for_previous_kernel,
)

from .common import (
    UNSPECIALISED,
    base2_logits,
    can_see,
    current_scales,
    head_tile,
    in_output,
    in_scratch,
    queries_of,
    store_lse,
    store_statistics,
)
from .operands import (
    as_operand,
    as_rows,
    as_words,
    by_slice,
    keep,
    load_queries,
    reference_logit,
    row_scales,
    store_rows,
    unpack,
)
from .pipeline import (
    allocate,
    allocate_lists,
    allocate_request,
    read_bounds,
    start_request,
    start_tile,
)


@gluon.jit(do_not_specialize=UNSPECIALISED)
def dense_mma(
    q: gl.tuple, q_rope: gl.tuple, k: gl.tuple, v_or_rope: gl.tuple, slots: gl.tensor,
    indptr: gl.tensor, indices: gl.tensor, schedule: gl.tensor,
    sinks: gl.tensor, out: gl.tuple, lse: gl.tensor, scratch: gl.tuple,
    scale: gl.tensor, cap: gl.tensor, v_scale: gl.tensor, live_scales: gl.tuple, window: gl.tensor,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr,
    DIM: gl.constexpr, V_OR_ROPE_DIM: gl.constexpr, SCRATCH_ROWS: gl.constexpr,
    BLOCK_H: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """Attend to one partition with one head tile. The grid is (head tiles, partitions).

    A whole request goes to `out`, and to `lse` unless that is None. Other segments go to `scratch`.
    """
    SLICES: gl.constexpr = gl.num_warps()
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [SLICES, 1, 1], [1, 16, 8])
    A: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    PER_TOKEN: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, MMA))
    PER_ROW: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 8], [4, 8], [SLICES, 1], [1, 0]))
    EXCHANGE: gl.constexpr = gl.SwizzledSharedLayout(8, 32 // BLOCK_H, BLOCK_H // 8, [2, 1, 0])
    CACHE: gl.constexpr = k[0].dtype.element_ty
    DTYPE: gl.constexpr = q[0].dtype.element_ty
    OPERAND: gl.constexpr = gl.float16 if CACHE.is_fp8() else DTYPE
    PARTIAL: gl.constexpr = scratch[0].dtype.element_ty
    MLA: gl.constexpr = q_rope is not None
    V_DIM: gl.constexpr = DIM if MLA else V_OR_ROPE_DIM

    k_stages = allocate(CACHE, DIM, SLICES, STAGES, TILE)
    v_or_rope_stages = allocate(CACHE, V_OR_ROPE_DIM, SLICES, STAGES, TILE)
    value_stages = k_stages if MLA else v_or_rope_stages
    has_key, prefetched = allocate_lists(indices.dtype.element_ty, STAGES, TILE)
    pipeline = (k_stages, v_or_rope_stages, has_key, prefetched)
    scores = gl.allocate_shared_memory(gl.float32, [SLICES, TILE, BLOCK_H], EXCHANGE)
    upcoming = allocate_request(CACHE, indptr.dtype.element_ty, pipeline, BLOCK_H, MLA)

    tile = head_tile(gl.program_id(0), GROUP, TOKENS, BLOCK_H)
    kv_head, own = tile[0], queries_of(tile, axis(BLOCK_H, 2, MMA), GROUP, TOKENS)
    caches = (row_starts(k, 0, kv_head), k[1]), (row_starts(v_or_rope, 0, kv_head), v_or_rope[1])
    caches += (slots,)
    partition, rows = gl.program_id(1), gl.arange(0, TILE, PER_ROW)
    wait_for_previous_kernel()

    scale, v_scale = current_scales(scale, v_scale, live_scales)
    span, first_request, end_request = read_partition(schedule, partition)
    begin, end = span[0], span[1]
    if begin >= end:
        return
    # Ordinary loads queue behind copies, so they all go first.
    first_slots = ()
    for i in gl.static_range(STAGES):
        entries = begin + i * TILE + rows
        first_slots += (gl.load(indices + entries, entries < end, -1),)
    if sinks is not None:
        sink = gl.load(sinks + own.head, own.live, 0.0)
    sources = (indptr, q, q_rope if MLA else q, tile)
    start_request(upcoming, sources, first_request, GROUP, TOKENS, DIM, V_OR_ROPE_DIM)
    for i in gl.static_range(STAGES):
        ahead = begin + (i + STAGES) * TILE
        start_tile(pipeline, i, first_slots[i], caches, indices, ahead, end, DIM, V_OR_ROPE_DIM)

    tile_start, stage, upcoming_lands_at = begin, 0, begin
    for request in range(first_request, end_request):
        if tile_start < upcoming_lands_at:  # The last segment was shorter than the pipeline.
            async_copy.commit_group()
            async_copy.wait_group(0)
        async_copy.wait_group(STAGES - 1)
        bounds = read_bounds(upcoming)
        start, stop, opens, whole = segment_of(*bounds, span)
        list_end = gl.minimum(bounds[1], span[2]).to(gl.int32)
        queries, q_scale = load_queries(upcoming[1:], DTYPE, MMA)
        if request + 1 < end_request:
            start_request(upcoming, sources, request + 1, GROUP, TOKENS, DIM, V_OR_ROPE_DIM)
        upcoming_lands_at = tile_start + STAGES * TILE

        row_max = gl.full([1, 1, BLOCK_H], EMPTY_ROW_MAX, gl.float32, MMA)
        partial_sum = gl.zeros([1, TILE, BLOCK_H], gl.float32, MMA)
        accs = ()
        for _ in gl.static_range(len(queries[0])):
            accs += (gl.zeros([SLICES, value_stages.shape[2] // SLICES, BLOCK_H], gl.float32, MMA),)
        position = start
        while position < stop:
            async_copy.wait_group(STAGES - 1)
            dots = gl.zeros([SLICES, TILE, BLOCK_H], gl.float32, MMA)
            dots = _add_dots(dots, k_stages.index(stage), queries[0], CACHE)
            if MLA:
                dots = _add_dots(dots, v_or_rope_stages.index(stage), queries[1], CACHE)
            # Take the rest from the stage before the barrier, so that refilling needs no other.
            words = by_slice(value_stages.index(stage), SLICES).permute([0, 2, 1]).load(A)
            live = has_key.index(stage).load(PER_TOKEN)[None, :][:, :, None] != 0
            ahead = tile_start + STAGES * TILE
            next_slots = gl.where(ahead + rows < end, prefetched.index(stage).load(PER_ROW), -1)
            scores.store(dots * q_scale)

            dots = scores.slice(0, 1).load(MMA)
            for i in gl.static_range(1, SLICES):
                dots += scores.slice(i, 1).load(MMA)
            low, high, token = start - tile_start, stop - tile_start, axis(TILE, 1, MMA)
            live &= (token >= low) & (token < high)
            if TOKENS > 1 or window is not None:
                live &= can_see(own.token, token, list_end - tile_start, window, TOKENS)
            logits = gl.where(live, base2_logits(dots, scale, cap), -float("inf"))
            new_max = gl.maximum(row_max, reference_logit(logits, 1, OPERAND))
            alpha, p = gl.exp2(row_max - new_max), gl.exp2(logits - new_max)
            row_max, partial_sum = new_max, partial_sum * alpha + p
            weights = as_operand(p.to(OPERAND), B).broadcast_to(scores.shape)
            # A weight of zero would not keep out another request's NaN.
            key = axis(TILE, 2, A)
            values = unpack(keep(words, (key >= low) & (key < high)), CACHE)
            accs = _add_values(accs, alpha, values, weights)

            position = gl.minimum(tile_start + TILE, stop)
            if high >= TILE:
                ahead += STAGES * TILE
                start_tile(
                    pipeline, stage, next_slots, caches, indices, ahead, end, DIM, V_OR_ROPE_DIM
                )
                tile_start, stage = tile_start + TILE, gl.where(stage == STAGES - 1, 0, stage + 1)

        if start < stop:
            row_sum = gl.sum(partial_sum, 1, keep_dims=True)
            if whole:
                if lse is not None:
                    own_lse = unsplit_lse(row_max, row_sum, None if sinks is None else sink)
                    store_lse(lse, request, own, own_lse, HEADS, TOKENS)
                if sinks is not None:
                    row_sum += sink_weight(sink, row_max)
                target, row = in_output(out), request
                words = as_words(accs, reciprocal_or_zero(row_sum) * v_scale, DTYPE)
            else:
                target, row = in_scratch(scratch, HEADS, V_DIM), scratch_row(partition, opens)
                row_scale = row_scales(accs, scores, PARTIAL)
                factor = row_scale * reciprocal_or_zero(row_sum) * v_scale
                segment_lse = log_sum_exp(row_max, row_sum)
                store_statistics(scratch, row, own, segment_lse, factor, HEADS, SCRATCH_ROWS)
                words = as_words(accs, 1 / row_scale, PARTIAL)
            store_rows(target, row, tile, as_rows(words), GROUP, TOKENS, V_DIM)
    async_copy.wait_group(0)


@gluon.jit
def _add_dots(
    dots: gl.tensor, tile: gl.shared_memory_descriptor, queries: gl.tuple, CACHE: gl.constexpr
) -> gl.tensor:
    A: gl.constexpr = gl.DotOperandLayout(0, dots.type.layout, 2)
    keys = unpack(by_slice(tile, dots.shape[0]).load(A), CACHE)
    for i in gl.static_range(len(keys)):
        dots = mma_v2(keys[i], queries[i], dots)
    return dots


@gluon.jit
def _add_values(accs: gl.tuple, alpha: gl.tensor, values: gl.tuple, weights: gl.tensor) -> gl.tuple:
    sums = ()
    for i in gl.static_range(len(values)):
        sums += (mma_v2(values[i], weights, accs[i] * alpha),)
    return sums
