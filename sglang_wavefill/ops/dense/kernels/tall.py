"""Dense decode in Gluon for head tiles of 32 to 128 queries: many heads, drafts or requests.

Queries lie on the MMA's long axis, 16 to a warp. The products are `wgmma` on sm90, which reads the
keys where the copies left them, and `mma.sync` elsewhere. MLA's results would not fit one warp's
registers, so two warps share its 16 queries. Each takes half of a tile's keys in `q · K`, and half
of the dimensions in `p · V`. An FP8 tile is first widened into a buffer of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from sglang_wavefill.ops.common.barriers import (
    allocate_barriers,
    consumer_release,
    consumer_wait,
    initial_state,
)
from sglang_wavefill.ops.common.gluon_utils import FLAT, barrier, prevent_hoisting, reinterpret
from sglang_wavefill.ops.common.partials import bound_of, pack_statistics, scale_for
from sglang_wavefill.ops.common.scheduler import statistics_index
from sglang_wavefill.ops.common.triton_utils import (
    EMPTY_ROW_MAX,
    log_sum_exp,
    reciprocal_or_zero,
    round_to,
    row_starts,
    sink_weight,
    unsplit_lse,
)
from sglang_wavefill.ops.dense import config

from .common import (
    UNSPECIALISED,
    base2_logits,
    can_see,
    current_scales,
    head_tile,
    in_output,
    in_scratch,
    weight_boost,
)
from .items import lanes_of, start_work
from .tall_producer import COPY_WARPS, QueryBuffer, Tiles, produce

COPY_REGISTERS = gl.constexpr(config.COPY_REGISTERS)
_padded = gluon.constexpr_function(config.tall_width)


@gluon.constexpr_function
def _swizzled(dtype: gl.dtype, width: int) -> gl.NVMMASharedLayout:
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(width * bits // 8, 128), bits)


@gluon.constexpr_function
def _mma_layout(rows: int, columns: int, warps: int, wgmma: bool) -> gl.NVMMADistributedLayout:
    across = warps * 16 // rows
    if wgmma:
        return gl.NVMMADistributedLayout([3, 0], [rows // 16, across], [16, columns // across, 16])
    return gl.NVMMADistributedLayout([2, 0], [rows // 16, across], [16, 8])


@gluon.jit
def _allocate(
    DTYPE: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr, STAGES: gl.constexpr = None
) -> gl.shared_memory_descriptor:
    """Allocate `[row, dim]`, or stages of that, with the dimensions padded."""
    LAYOUT: gl.constexpr = _swizzled(DTYPE, _padded(DIM))
    if STAGES is None:
        return gl.allocate_shared_memory(DTYPE, [ROWS, _padded(DIM)], LAYOUT)
    else:
        return gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, _padded(DIM)], LAYOUT)


@gluon.jit(do_not_specialize=UNSPECIALISED)
def dense_tall(
    q: gl.tuple, q_rope: gl.tuple, k: gl.tuple, v_or_rope: gl.tuple, slots: gl.tensor,
    indptr: gl.tensor, indices: gl.tensor, schedule: gl.tensor,
    sinks: gl.tensor, out: gl.tuple, lse: gl.tensor, scratch: gl.tuple,
    scale: gl.tensor, cap: gl.tensor, v_scale: gl.tensor, live_scales: gl.tuple, window: gl.tensor,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr,
    DIM: gl.constexpr, V_OR_ROPE_DIM: gl.constexpr, SCRATCH_ROWS: gl.constexpr,
    BLOCK_H: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
    WGMMA: gl.constexpr, ONLY_SHARED: gl.constexpr,
) -> None:  # fmt: skip
    """Attend to one partition with one head tile. The grid is (head tiles, partitions).

    A whole request goes to `out`, and to `lse` unless that is None. Other segments go to `scratch`.
    """
    CACHE: gl.constexpr = k[0].dtype.element_ty
    DTYPE: gl.constexpr = q[0].dtype.element_ty
    MLA: gl.constexpr = q_rope is not None
    tiles = Tiles(
        _allocate(CACHE, TILE, DIM, STAGES),
        _allocate(CACHE, TILE, V_OR_ROPE_DIM, STAGES),
        gl.allocate_shared_memory(gl.int32, [STAGES, TILE], FLAT),
        allocate_barriers(STAGES),
    )
    queries = _allocate(DTYPE, BLOCK_H, DIM)
    q_buffer = QueryBuffer(
        queries,
        _allocate(DTYPE, BLOCK_H, V_OR_ROPE_DIM) if MLA else queries,
        gl.allocate_shared_memory(gl.int32, [BLOCK_H], FLAT),
        gl.allocate_shared_memory(gl.int32, [4], FLAT),
        allocate_barriers(1),
    )
    tile = head_tile(gl.program_id(0), GROUP, TOKENS, BLOCK_H)
    work = start_work(schedule, SCRATCH_ROWS is not None, ONLY_SHARED)
    if work.first >= work.end:
        return

    scale, v_scale = current_scales(scale, v_scale / weight_boost(DTYPE), live_scales)
    results, softmax = (sinks, out, lse, scratch, v_scale), (scale, cap, window)
    lists, sources = (schedule, indptr, indices, slots), (q, q_rope if MLA else q)
    caches = (row_starts(k, 0, tile[0]), k[1]), (row_starts(v_or_rope, 0, tile[0]), v_or_rope[1])
    V_DIM: gl.constexpr = DIM if MLA else V_OR_ROPE_DIM
    shared = tiles, q_buffer, work, tile
    gl.warp_specialize(
        [
            (
                _consume,
                (shared, softmax, results, HEADS, GROUP, TOKENS, V_DIM, SCRATCH_ROWS, MLA, WGMMA),
            ),
            (produce, (shared, lists, caches, sources, GROUP, TOKENS, DIM, V_OR_ROPE_DIM, MLA)),
        ],
        [COPY_WARPS], [COPY_REGISTERS],
    )  # fmt: skip


@gluon.jit
def _consume(
    shared: gl.tuple, softmax: gl.tuple, results: gl.tuple,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr, V_DIM: gl.constexpr,
    SCRATCH_ROWS: gl.constexpr, MLA: gl.constexpr, WGMMA: gl.constexpr,
) -> None:  # fmt: skip
    tiles, q_buffer, work, tile = shared
    DTYPE: gl.constexpr = q_buffer.q.dtype
    BLOCK_H: gl.constexpr = q_buffer.q.shape[0]
    TILE: gl.constexpr = tiles.slots.shape[1]
    SCORES: gl.constexpr = _mma_layout(BLOCK_H, TILE, gl.num_warps(), WGMMA)
    RESULTS: gl.constexpr = _mma_layout(BLOCK_H, _padded(V_DIM), gl.num_warps(), WGMMA)
    PER_KEY: gl.constexpr = gl.SliceLayout(0, SCORES)
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    # Where two warps share their queries, a sum over keys takes a barrier. It is left to the end.
    SUMS: gl.constexpr = TILE if SCORES.warps_per_cta[1] > 1 else 1
    # Narrow queries move to registers, so that the next segment's can be copied meanwhile.
    IN_REGISTERS: gl.constexpr = q_buffer.q.shape[1] <= 128 and not MLA
    FP8: gl.constexpr = tiles.k.dtype.is_fp8()
    if FP8:
        wide_k = _allocate(DTYPE, TILE, tiles.k.shape[2])
        wide_v_or_rope = _allocate(DTYPE, TILE, tiles.v_or_rope.shape[2])
    lanes = gl.arange(0, BLOCK_H, gl.SliceLayout(1, SCORES))
    token = lanes_of(tile, lanes, GROUP, TOKENS)[1][:, None]
    tile_state, q_state = initial_state(), initial_state()
    for _ in range(work.first, work.end):
        consumer_wait(q_buffer.barriers, q_state)
        keys, list_end, whole = _read_scalars(q_buffer.scalars)
        rows = q_buffer.rows.load(gl.SliceLayout(1, RESULTS))
        if IN_REGISTERS:
            stored_rows = q_buffer.rows.load(gl.SliceLayout(1, ROWS))
            queries = q_buffer.q.load(gl.DotOperandLayout(0, SCORES, 2))
            q_state = consumer_release(q_buffer.barriers, q_state)

        row_max = gl.full([BLOCK_H, 1], EMPTY_ROW_MAX, gl.float32, SCORES)
        partial_sum = gl.zeros([BLOCK_H, SUMS], gl.float32, SCORES)
        acc = gl.zeros([BLOCK_H, _padded(V_DIM)], gl.float32, RESULTS)
        for first_key in range(0, gl.maximum(keys, 1), TILE):
            consumer_wait(tiles.barriers, tile_state)
            live = tiles.slots.index(tile_state.stage).load(PER_KEY)[None, :] >= 0
            k, v_or_rope = tiles.k.index(tile_state.stage), tiles.v_or_rope.index(tile_state.stage)
            if FP8:
                barrier()
                k, v_or_rope = _widen(k, wide_k), _widen(v_or_rope, wide_v_or_rope)
                _fence(WGMMA)
                tile_state = consumer_release(tiles.barriers, tile_state)
            else:
                _fence(WGMMA)
            if not IN_REGISTERS:
                queries = _unhoisted(q_buffer.q)
            dots = gl.zeros([BLOCK_H, TILE], gl.float32, SCORES)
            dots = _product(queries, k.permute([1, 0]), dots, WGMMA)
            if MLA:
                dots = _product(_unhoisted(q_buffer.q_rope), v_or_rope.permute([1, 0]), dots, WGMMA)
            if TOKENS > 1 or softmax[2] is not None:
                key = gl.arange(0, TILE, PER_KEY)[None, :]
                live &= can_see(token, key, list_end - first_key, softmax[2], TOKENS)
            logits = gl.where(live, base2_logits(dots, softmax[0], softmax[1]), -float("inf"))
            new_max = gl.maximum(row_max, gl.max(logits, 1, keep_dims=True))
            alpha, p = gl.exp2(row_max - new_max), gl.exp2(logits - new_max)
            row_max, added = new_max, p if SUMS > 1 else gl.sum(p, 1, keep_dims=True)
            partial_sum = partial_sum * alpha + added
            acc *= gl.convert_layout(alpha, RESULTS)
            weights = _as_left_operand((p * weight_boost(DTYPE)).to(DTYPE), RESULTS, WGMMA)
            acc = _product(weights, k if MLA else v_or_rope, acc, WGMMA)
            if not FP8:
                tile_state = consumer_release(tiles.barriers, tile_state)

        row_sum = gl.sum(partial_sum, 1, keep_dims=True)
        state = acc, gl.convert_layout(row_max, RESULTS), gl.convert_layout(row_sum, RESULTS)
        words, target = _finish(
            *results, state, rows, whole, tile, HEADS, GROUP, TOKENS, V_DIM, SCRATCH_ROWS
        )
        # A thread should store 16 bytes, and not 4. MLA has no room to convert but its queries'.
        if IN_REGISTERS or q_buffer.q.shape[1] != acc.shape[1]:
            words = gl.convert_layout(words, ROWS)
        else:
            q_buffer.q.store(words)
            words = q_buffer.q.load(ROWS)
        if not IN_REGISTERS:
            stored_rows = q_buffer.rows.load(gl.SliceLayout(1, ROWS))
            q_state = consumer_release(q_buffer.barriers, q_state)
        _store_rows(target, stored_rows, words, tile, GROUP, TOKENS, V_DIM)


@gluon.jit
def _read_scalars(scalars: gl.shared_memory_descriptor) -> gl.tuple:
    IN_EVERY_THREAD: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    values, which = scalars.load(IN_EVERY_THREAD), gl.arange(0, 4, IN_EVERY_THREAD)
    keys, list_end = gl.sum(values * (which == 0), 0), gl.sum(values * (which == 1), 0)
    return keys, list_end, gl.sum(values * (which == 2), 0) != 0


@gluon.jit
def _unhoisted(rows: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Return the same buffer. Its many addresses would otherwise be kept in registers."""
    SHAPE: gl.constexpr = [1, rows.shape[0], rows.shape[1]]
    return reinterpret(rows, rows.dtype, SHAPE, rows.layout).index(prevent_hoisting(0))


@gluon.jit
def _fence(WGMMA: gl.constexpr) -> None:
    """Let `wgmma` see what ordinary stores and copies have written to shared memory."""
    if WGMMA:
        fence_async_shared()


@gluon.jit
def _widen(
    rows: gl.shared_memory_descriptor, into: gl.shared_memory_descriptor
) -> gl.shared_memory_descriptor:
    """Convert an FP8 tile, a few columns at a time so that the results keep their registers."""
    WIDTH: gl.constexpr = rows.shape[1]
    STEP: gl.constexpr = WIDTH if WIDTH < 128 else 128
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    for first in gl.static_range(0, WIDTH, STEP):
        halves = rows.slice(first, STEP, dim=1).load(ROWS).to(gl.float16)
        if into.dtype.is_bf16():
            # An FP8 value fits the top half of its float32. Triton's own conversion is slow.
            halves = gl.inline_asm_elementwise(
                "{ .reg .b16 a, b; .reg .b32 x, y; mov.b32 {a, b}, $1;"
                " cvt.f32.f16 x, a; cvt.f32.f16 y, b; prmt.b32 $0, x, y, 0x7632; }",
                "=r,r", [halves], gl.bfloat16, is_pure=True, pack=2,
            )  # fmt: skip
        into.slice(first, STEP, dim=1).store(halves)
    return into


@gluon.jit
def _product(
    left: gl.tensor, right: gl.shared_memory_descriptor, acc: gl.tensor, WGMMA: gl.constexpr
) -> gl.tensor:
    """Return `acc + left · right`. `left` is in registers or in shared memory."""
    MMA: gl.constexpr = acc.type.layout
    if WGMMA:
        return warpgroup_mma(left, right, acc)
    else:
        if isinstance(left, gl.shared_memory_descriptor):
            operand = left.load(gl.DotOperandLayout(0, MMA, 2))
        else:
            operand = left
        return mma_v2(operand, right.load(gl.DotOperandLayout(1, MMA, 2)), acc)


@gluon.jit
def _as_left_operand(p: gl.tensor, RESULTS: gl.constexpr, WGMMA: gl.constexpr) -> gl.tensor:
    """Return the weights for `p · V`. Warps that share queries swap theirs in shared memory."""
    if WGMMA and RESULTS.warps_per_cta[1] > 1:
        weights = gl.allocate_shared_memory(p.dtype, p.shape, _swizzled(p.dtype, p.shape[1]), p)
        fence_async_shared()
        barrier()
        return weights
    else:
        return gl.convert_layout(p, gl.DotOperandLayout(0, RESULTS, 2))


@gluon.jit
def _finish(
    sinks: gl.tensor, out: gl.tuple, lse: gl.tensor, scratch: gl.tuple, v_scale: gl.tensor,
    state: gl.tuple, rows: gl.tensor, whole: gl.tensor, tile: gl.tuple,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr, V_DIM: gl.constexpr,
    SCRATCH_ROWS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Store a segment's statistics, and return its 16-bit results with their destination."""
    acc, row_max, row_sum = state
    DTYPE: gl.constexpr = out[0].dtype.element_ty
    PARTIAL: gl.constexpr = scratch[0].dtype.element_ty
    lanes = prevent_hoisting(0) + gl.arange(0, acc.shape[0], rows.type.layout)
    _, token, head = lanes_of(tile, lanes, GROUP, TOKENS)
    live, row = rows >= 0, rows * TOKENS + token
    # The sums below only drop an axis. With it, Triton would store each word 32 times.
    if whole:
        if sinks is not None:
            sink = gl.load(sinks + head, live, 0.0)[:, None]
        if lse is not None:
            own_lse = unsplit_lse(row_max, row_sum, None if sinks is None else sink)
            gl.store(lse + row.to(gl.int64) * HEADS + head, gl.sum(own_lse, 1), live)
        if sinks is not None:
            row_sum += sink_weight(sink, row_max)
        target, acc = in_output(out), acc * (reciprocal_or_zero(row_sum) * v_scale)
        words = acc.to(DTYPE)
    else:
        row_scale = scale_for(bound_of(acc, 1, PARTIAL))
        factor = gl.sum(row_scale * reciprocal_or_zero(row_sum) * v_scale, 1)
        packed = pack_statistics(gl.sum(log_sum_exp(row_max, row_sum), 1), factor)
        index = statistics_index(rows, token * HEADS + head, SCRATCH_ROWS)
        gl.store(scratch[1] + index, packed, live)
        target = in_scratch(scratch, HEADS, V_DIM)
        words = round_to(acc * (1 / row_scale), PARTIAL).to(DTYPE, bitcast=True)
    return words, target


@gluon.jit
def _store_rows(
    target: gl.tuple, rows: gl.tensor, words: gl.tensor, tile: gl.tuple,
    GROUP: gl.constexpr, TOKENS: gl.constexpr, V_DIM: gl.constexpr,
) -> None:  # fmt: skip
    lanes = prevent_hoisting(0) + gl.arange(0, words.shape[0], rows.type.layout)
    _, token, head = lanes_of(tile, lanes, GROUP, TOKENS)
    dims = gl.arange(0, words.shape[1], gl.SliceLayout(0, words.type.layout))[None, :]
    starts = gl.multiple_of(row_starts(target, rows * TOKENS + token, head)[:, None], [16, 16])
    gl.store(starts + dims, words.to(gl.int16, bitcast=True), (rows >= 0)[:, None] & (dims < V_DIM))
