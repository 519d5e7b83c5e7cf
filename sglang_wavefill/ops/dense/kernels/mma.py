"""The tuned kernel's main loop.

A CTA streams its part's keys through a ring in shared memory, in tiles that ignore where requests
end, so its copies never pause. A tile that spans requests is used once for each of them.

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
from sglang_wavefill.ops.common.scheduler import piece_of, read_part, scratch_row
from sglang_wavefill.ops.common.triton_utils import (
    NO_PEAK,
    log_sum_exp,
    reciprocal_or_zero,
    row_starts,
    sink_mass,
    unsplit_lse,
    wait_for_previous_kernel,
)

from .common import (
    FP16_BOOST_BITS,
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
def dense_tuned(
    q: gl.tuple, q_rope: gl.tuple, first: gl.tuple, second: gl.tuple, slots: gl.tensor,
    indptr: gl.tensor, indices: gl.tensor, table: gl.tensor,
    sinks: gl.tensor, out: gl.tuple, lse: gl.tensor, scratch: gl.tuple,
    scale: gl.tensor, cap: gl.tensor, v_scale: gl.tensor, live_scales: gl.tuple, window: gl.tensor,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr,
    DIM: gl.constexpr, SECOND_DIM: gl.constexpr,
    BLOCK_H: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    SLICES: gl.constexpr = gl.num_warps()
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [SLICES, 1, 1], [1, 16, 8])
    A: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    PER_TOKEN: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, MMA))
    PER_ROW: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 8], [4, 8], [SLICES, 1], [1, 0]))
    EXCHANGE: gl.constexpr = gl.SwizzledSharedLayout(8, 32 // BLOCK_H, BLOCK_H // 8, [2, 1, 0])
    CACHE: gl.constexpr = first[0].dtype.element_ty
    DTYPE: gl.constexpr = q[0].dtype.element_ty
    OPERAND: gl.constexpr = gl.float16 if CACHE.is_fp8() else DTYPE
    PARTIAL: gl.constexpr = scratch[0].dtype.element_ty
    MLA: gl.constexpr = q_rope is not None
    V_DIM: gl.constexpr = DIM if MLA else SECOND_DIM

    first_stages = allocate(CACHE, DIM, SLICES, STAGES, TILE)
    second_stages = allocate(CACHE, SECOND_DIM, SLICES, STAGES, TILE)
    value_stages = first_stages if MLA else second_stages
    has_key, successors = allocate_lists(indices.dtype.element_ty, STAGES, TILE)
    ring = (first_stages, second_stages, has_key, successors)
    scores = gl.allocate_shared_memory(gl.float32, [SLICES, TILE, BLOCK_H], EXCHANGE)
    upcoming = allocate_request(CACHE, indptr.dtype.element_ty, ring, BLOCK_H, MLA)

    tile = head_tile(gl.program_id(0), GROUP, TOKENS, BLOCK_H)
    kv_head, own = tile[0], queries_of(tile, axis(BLOCK_H, 2, MMA), GROUP, TOKENS)
    caches = (row_starts(first, 0, kv_head), first[1]), (row_starts(second, 0, kv_head), second[1])
    caches += (slots,)
    part, rows = gl.program_id(1), gl.arange(0, TILE, PER_ROW)
    wait_for_previous_kernel()

    scale, v_scale = current_scales(scale, v_scale, live_scales)
    span, first_request, end_request = read_part(table, part)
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
    start_request(upcoming, sources, first_request, GROUP, TOKENS, DIM, SECOND_DIM)
    for i in gl.static_range(STAGES):
        ahead = begin + (i + STAGES) * TILE
        start_tile(ring, i, first_slots[i], caches, indices, ahead, end, DIM, SECOND_DIM)

    tile_start, stage, upcoming_lands_at = begin, 0, begin
    for request in range(first_request, end_request):
        if tile_start < upcoming_lands_at:  # The last piece was shorter than the ring.
            async_copy.commit_group()
            async_copy.wait_group(0)
        async_copy.wait_group(STAGES - 1)
        bounds = read_bounds(upcoming)
        start, stop, opens, whole = piece_of(*bounds, span)
        list_end = gl.minimum(bounds[1], span[2]).to(gl.int32)
        queries, q_scale = load_queries(upcoming[1:], DTYPE, MMA)
        if request + 1 < end_request:
            start_request(upcoming, sources, request + 1, GROUP, TOKENS, DIM, SECOND_DIM)
        upcoming_lands_at = tile_start + STAGES * TILE

        peak = gl.full([1, 1, BLOCK_H], NO_PEAK, gl.float32, MMA)
        mass = gl.zeros([1, TILE, BLOCK_H], gl.float32, MMA)
        accs = ()
        for _ in gl.static_range(len(queries[0])):
            accs += (gl.zeros([SLICES, value_stages.shape[2] // SLICES, BLOCK_H], gl.float32, MMA),)
        position = start
        while position < stop:
            async_copy.wait_group(STAGES - 1)
            dots = gl.zeros([SLICES, TILE, BLOCK_H], gl.float32, MMA)
            dots = _add_dots(dots, first_stages.index(stage), queries[0], CACHE)
            if MLA:
                dots = _add_dots(dots, second_stages.index(stage), queries[1], CACHE)
            # Take the rest from the stage before the barrier, so that refilling needs no other.
            words = by_slice(value_stages.index(stage), SLICES).permute([0, 2, 1]).load(A)
            live = has_key.index(stage).load(PER_TOKEN)[None, :][:, :, None] != 0
            ahead = tile_start + STAGES * TILE
            next_slots = gl.where(ahead + rows < end, successors.index(stage).load(PER_ROW), -1)
            scores.store(dots * q_scale)

            dots = scores.slice(0, 1).load(MMA)
            for i in gl.static_range(1, SLICES):
                dots += scores.slice(i, 1).load(MMA)
            low, high, token = start - tile_start, stop - tile_start, axis(TILE, 1, MMA)
            live &= (token >= low) & (token < high)
            if TOKENS > 1 or window is not None:
                live &= can_see(own.token, token, list_end - tile_start, window, TOKENS)
            logits = gl.where(live, base2_logits(dots, scale, cap), -float("inf"))
            new_peak = gl.maximum(peak, _reference_logit(logits, OPERAND))
            decay, p = gl.exp2(peak - new_peak), gl.exp2(logits - new_peak)
            peak, mass = new_peak, mass * decay + p
            weights = as_operand(p.to(OPERAND), B).broadcast_to(scores.shape)
            # A weight of zero would not keep out another request's NaN.
            key = axis(TILE, 2, A)
            values = unpack(keep(words, (key >= low) & (key < high)), CACHE)
            accs = _add_values(accs, decay, values, weights)

            position = gl.minimum(tile_start + TILE, stop)
            if high >= TILE:
                ahead += STAGES * TILE
                start_tile(ring, stage, next_slots, caches, indices, ahead, end, DIM, SECOND_DIM)
                tile_start, stage = tile_start + TILE, gl.where(stage == STAGES - 1, 0, stage + 1)

        if start < stop:
            total = gl.sum(mass, 1, keep_dims=True)
            if whole:
                if lse is not None:
                    own_lse = unsplit_lse(peak, total, None if sinks is None else sink)
                    store_lse(lse, request, own, own_lse, HEADS, TOKENS)
                if sinks is not None:
                    total += sink_mass(sink, peak)
                target, row = in_output(out), request
                words = as_words(accs, reciprocal_or_zero(total) * v_scale, DTYPE)
            else:
                target, row = in_scratch(scratch, HEADS, V_DIM), scratch_row(part, opens)
                row_scale = row_scales(accs, scores, PARTIAL)
                factor = row_scale * reciprocal_or_zero(total) * v_scale
                store_statistics(scratch, row, own, log_sum_exp(peak, total), factor, HEADS)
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
def _reference_logit(logits: gl.tensor, OPERAND: gl.constexpr) -> gl.tensor:
    """Each head's largest logit, lowered so that in fp16 its weight is 2¹⁵ in place of 1.

    That saves multiplying every weight. Rounding up keeps a huge logit's weight from overflowing.
    """
    largest = gl.max(logits, 1, keep_dims=True)
    if OPERAND.is_fp16():
        bits = gl.full_like(largest, FP16_BOOST_BITS)
        largest = gl.inline_asm_elementwise(
            "sub.rp.f32 $0, $1, $2;", "=r,r,r", [largest, bits], gl.float32, is_pure=True, pack=1
        )
    return largest


@gluon.jit
def _add_values(accs: gl.tuple, decay: gl.tensor, values: gl.tuple, weights: gl.tensor) -> gl.tuple:
    sums = ()
    for i in gl.static_range(len(values)):
        sums += (mma_v2(values[i], weights, accs[i] * decay),)
    return sums
