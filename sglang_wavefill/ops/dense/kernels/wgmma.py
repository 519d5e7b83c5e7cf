"""Dense decode in Gluon with sm90's `wgmma`, for the up to 64 queries that draft tokens make.

Queries lie on the MMA's long axis, and both products read the keys where the copies left them.
MLA's 64 results fill two warpgroups' registers, so each takes half of a tile's keys in `q · K`, and
half of the dimensions in `p · V`. The pipeline drains at each change of request.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from sglang_wavefill.ops.common.gluon_utils import barrier
from sglang_wavefill.ops.common.partials import bound_of, scale_for
from sglang_wavefill.ops.common.scheduler import (
    list_bounds,
    read_partition,
    scratch_row,
    segment_of,
)
from sglang_wavefill.ops.common.triton_utils import (
    EMPTY_ROW_MAX,
    log_sum_exp,
    reciprocal_or_zero,
    round_to,
    row_starts,
    sink_weight,
    unsplit_lse,
    wait_for_previous_kernel,
)
from sglang_wavefill.ops.dense.config import wgmma_width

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
    weight_boost,
)
from .operands import store_rows
from .pipeline import allocate_lists, copy_queries, start_tile

SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_padded = gluon.constexpr_function(wgmma_width)


@gluon.constexpr_function
def _mma_layout(columns: int, warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, columns * 4 // warps, 16])


@gluon.jit(do_not_specialize=UNSPECIALISED)
def dense_wgmma(
    q: gl.tuple, q_rope: gl.tuple, k: gl.tuple, v_or_rope: gl.tuple, slots: gl.tensor,
    indptr: gl.tensor, indices: gl.tensor, schedule: gl.tensor,
    sinks: gl.tensor, out: gl.tuple, lse: gl.tensor, scratch: gl.tuple,
    scale: gl.tensor, cap: gl.tensor, v_scale: gl.tensor, live_scales: gl.tuple, window: gl.tensor,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr,
    DIM: gl.constexpr, V_OR_ROPE_DIM: gl.constexpr,
    BLOCK_H: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """Attend to one partition with one head tile. The grid is (head tiles, partitions).

    A whole request goes to `out`, and to `lse` unless that is None. Other segments go to `scratch`.
    """
    DTYPE: gl.constexpr = q[0].dtype.element_ty
    BOOST: gl.constexpr = weight_boost(DTYPE)
    PARTIAL: gl.constexpr = scratch[0].dtype.element_ty
    MLA: gl.constexpr = q_rope is not None
    V_DIM: gl.constexpr = DIM if MLA else V_OR_ROPE_DIM
    WARPS: gl.constexpr = gl.num_warps()
    SCORES: gl.constexpr = _mma_layout(TILE, WARPS)
    RESULTS: gl.constexpr = _mma_layout(_padded(V_DIM), WARPS)
    PER_KEY: gl.constexpr = gl.SliceLayout(0, SCORES)
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0])
    PER_ROW: gl.constexpr = gl.SliceLayout(1, ROWS)

    k_stages = gl.allocate_shared_memory(DTYPE, [STAGES, TILE, _padded(DIM)], SWIZZLED)
    v_or_rope_stages = gl.allocate_shared_memory(
        DTYPE, [STAGES, TILE, _padded(V_OR_ROPE_DIM)], SWIZZLED
    )
    value_stages = k_stages if MLA else v_or_rope_stages
    queries = gl.allocate_shared_memory(DTYPE, [BLOCK_H, _padded(DIM)], SWIZZLED)
    if MLA:
        rope_queries = gl.allocate_shared_memory(DTYPE, [BLOCK_H, _padded(V_OR_ROPE_DIM)], SWIZZLED)
    has_key, prefetched = allocate_lists(indices.dtype.element_ty, STAGES, TILE)
    pipeline = (k_stages, v_or_rope_stages, has_key, prefetched)

    tile = head_tile(gl.program_id(0), GROUP, TOKENS, BLOCK_H)
    lanes = gl.arange(0, BLOCK_H, gl.SliceLayout(1, SCORES))
    own = queries_of(tile, lanes[:, None], GROUP, TOKENS)
    caches = (row_starts(k, 0, tile[0]), k[1]), (row_starts(v_or_rope, 0, tile[0]), v_or_rope[1])
    caches += (slots,)
    partition, rows = gl.program_id(1), gl.arange(0, TILE, PER_ROW)
    wait_for_previous_kernel()

    scale, v_scale = current_scales(scale, v_scale / BOOST, live_scales)
    span, first_request, end_request = read_partition(schedule, partition)
    for request in range(first_request, end_request):
        bounds = list_bounds(indptr, request, span[2])
        start, stop, opens, whole = segment_of(*bounds, span)
        if start < stop:
            first_slots = ()
            for i in gl.static_range(STAGES):
                entries = start + i * TILE + rows
                first_slots += (gl.load(indices + entries, entries < stop, -1),)
            copy_queries(queries, q, request, tile, GROUP, TOKENS, DIM)
            if MLA:
                copy_queries(rope_queries, q_rope, request, tile, GROUP, TOKENS, V_OR_ROPE_DIM)
            for i in gl.static_range(STAGES):
                ahead = start + (i + STAGES) * TILE
                start_tile(
                    pipeline, i, first_slots[i], caches, indices, ahead, stop, DIM, V_OR_ROPE_DIM
                )

            row_max = gl.full([BLOCK_H, 1], EMPTY_ROW_MAX, gl.float32, SCORES)
            partial_sum, stage = gl.zeros([BLOCK_H, TILE], gl.float32, SCORES), 0
            acc = gl.zeros([BLOCK_H, _padded(V_DIM)], gl.float32, RESULTS)
            for tile_start in range(start, stop, TILE):
                async_copy.wait_group(STAGES - 1)
                fence_async_shared()
                barrier()
                dots = gl.zeros([BLOCK_H, TILE], gl.float32, SCORES)
                dots = warpgroup_mma(queries, k_stages.index(stage).permute([1, 0]), dots)
                if MLA:
                    rope = v_or_rope_stages.index(stage).permute([1, 0])
                    dots = warpgroup_mma(rope_queries, rope, dots)
                key = gl.arange(0, TILE, PER_KEY)[None, :]
                live = has_key.index(stage).load(PER_KEY)[None, :] != 0
                live &= can_see(own.token, key, bounds[1] - tile_start, window, TOKENS)
                logits = gl.where(live, base2_logits(dots, scale, cap), -float("inf"))
                new_max = gl.maximum(row_max, gl.max(logits, 1, keep_dims=True))
                alpha, p = gl.exp2(row_max - new_max), gl.exp2(logits - new_max)
                row_max, partial_sum = new_max, partial_sum * alpha + p
                acc *= gl.convert_layout(alpha, RESULTS)
                acc = _add_values(acc, (p * BOOST).to(DTYPE), value_stages.index(stage))

                ahead = tile_start + STAGES * TILE
                later = gl.where(ahead + rows < stop, prefetched.index(stage).load(PER_ROW), -1)
                if ahead < stop:
                    barrier()
                    ahead += STAGES * TILE
                    start_tile(
                        pipeline, stage, later, caches, indices, ahead, stop, DIM, V_OR_ROPE_DIM
                    )
                else:
                    async_copy.commit_group()
                stage = gl.where(stage == STAGES - 1, 0, stage + 1)

            row_sum = gl.sum(partial_sum, 1, keep_dims=True)
            if whole:
                if sinks is not None:
                    sink = gl.load(sinks + own.head, own.live, 0.0)
                if lse is not None:
                    own_lse = unsplit_lse(row_max, row_sum, None if sinks is None else sink)
                    flat = queries_of(tile, lanes, GROUP, TOKENS)
                    # The sum only drops an axis, as for the statistics below.
                    store_lse(lse, request, flat, gl.sum(own_lse, 1), HEADS, TOKENS)
                if sinks is not None:
                    row_sum += sink_weight(sink, row_max)
                target, row = in_output(out), request
                acc *= gl.convert_layout(reciprocal_or_zero(row_sum) * v_scale, RESULTS)
                words = acc.to(DTYPE)
            else:
                target, row = in_scratch(scratch, HEADS, V_DIM), scratch_row(partition, opens)
                row_scale = scale_for(bound_of(acc, 1, PARTIAL))
                factor = (
                    gl.convert_layout(row_scale, SCORES) * reciprocal_or_zero(row_sum) * v_scale
                )
                # These sums only drop an axis. With it, Triton would store each word 32 times.
                segment_lse, factor = gl.sum(log_sum_exp(row_max, row_sum), 1), gl.sum(factor, 1)
                flat = queries_of(tile, lanes, GROUP, TOKENS)
                store_statistics(scratch, row, flat, segment_lse, factor, HEADS)
                words = round_to(acc * (1 / row_scale), PARTIAL).to(DTYPE, bitcast=True)
            async_copy.wait_group(0)
            result = _via_shared_memory(value_stages.index(0), words, ROWS)
            result = result.to(gl.int16, bitcast=True)
            store_rows(target, row, tile, result, GROUP, TOKENS, V_DIM)
            barrier()


@gluon.jit
def _via_shared_memory(
    idle_stage: gl.shared_memory_descriptor, result: gl.tensor, ROWS: gl.constexpr
) -> gl.tensor:
    """Change a result's layout through an idle stage, so that a thread has 16 bytes, and not 4.

    MLA leaves no shared memory for `convert_layout`.
    """
    barrier()
    idle_stage.store(result)
    barrier()
    return idle_stage.load(ROWS)


@gluon.jit
def _add_values(acc: gl.tensor, p: gl.tensor, values: gl.shared_memory_descriptor) -> gl.tensor:
    """Return `acc + p · V`. Two warpgroups exchange their weights through shared memory."""
    if gl.num_warps() == 4:
        weights = gl.convert_layout(p, gl.DotOperandLayout(0, acc.type.layout, 2))
    else:
        weights = gl.allocate_shared_memory(p.dtype, p.shape, SWIZZLED, p)
        fence_async_shared()
        barrier()
    return warpgroup_mma(weights, values, acc)
