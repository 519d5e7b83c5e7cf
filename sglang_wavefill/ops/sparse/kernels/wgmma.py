"""Attends to tiles of 64 keys with sm90's `wgmma`, unpacking each once for up to 64 heads.

A row goes by in four chunks of two groups, one for each warpgroup, so that each is unpacked while
the last is multiplied. The unpacked registers are at once the left operand of K · q, and are stored
to shared memory, from where V · p reads them transposed. Heads lie on the short axis, so the tensor
cores compute no padding.

    unpack; K · q, over the warpgroup's groups  |  softmax, heads divided among warps  |  V · p  |

Unpacking separates the even dimensions from the odd within every 16. The queries are put in that
order too, and the results put back.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from sglang_wavefill.ops.common.barriers import PipelineState, consumer_release, consumer_wait
from sglang_wavefill.ops.common.gluon_utils import barrier, own_warp, reinterpret
from sglang_wavefill.ops.sparse.v4_layout import GROUP_DIM, ROPE_DIM

from .dequant import (
    BOOST,
    load_by_group,
    load_groups,
    over_boost,
    pack,
    unpack_groups,
    unpack_last_groups,
)
from .pipeline import HALF_SWIZZLED, SWIZZLED, Pipeline, QueryBuffer
from .softmax import Softmax, empty_softmax, per_token, softmax_layout, sum_scores, update_softmax

TILE = gl.constexpr(64)
CHUNKS = gl.constexpr(4)
CHUNK_DIM = gl.constexpr(128)
# A warpgroup holds a chunk's `[group, token, dim]` just as `mma.sync` would.
CHUNK = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [2, 4, 1], [1, 16, 8]))


@gluon.constexpr_function
def _mma_layout(block_h: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [8, 1], [16, block_h, 16])


@gluon.jit
def attend_segment(
    q_buffer: QueryBuffer, q_state: PipelineState, tiles: gl.tensor, pipeline: Pipeline,
    pipeline_state: PipelineState, factors: gl.shared_memory_descriptor, log2_scale: gl.tensor,
) -> tuple[gl.tuple, Softmax, PipelineState, PipelineState]:  # fmt: skip
    """Attend to `tiles` tiles. Returns accumulators / BOOST, the softmax, and both new states."""
    STAGES: gl.constexpr = pipeline.has_key.shape[0]
    BLOCK_H: gl.constexpr = factors.shape[0]
    MMA: gl.constexpr = _mma_layout(BLOCK_H)
    SOFTMAX: gl.constexpr = softmax_layout(TILE, BLOCK_H, gl.num_warps())
    EXCHANGE: gl.constexpr = gl.SwizzledSharedLayout(4, 1, 8, [1, 2, 0])
    scores = gl.allocate_shared_memory(gl.float32, [2, TILE, BLOCK_H], EXCHANGE)
    probs = gl.allocate_shared_memory(gl.bfloat16, [BLOCK_H, TILE], SWIZZLED)
    values, acc = (), ()
    # Each chunk has its own buffer, or the compiler would put barriers between their stores.
    for _ in gl.static_range(CHUNKS):
        values += (gl.allocate_shared_memory(gl.bfloat16, [TILE, CHUNK_DIM], SWIZZLED),)
        acc += (gl.zeros([CHUNK_DIM, BLOCK_H], gl.float32, MMA),)

    IN_PLACE: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [1, 8], [1, 0])
    q_buffer.queries.store(_evens_first(q_buffer.queries.load(IN_PLACE)))
    fence_async_shared()
    q = reinterpret(q_buffer.queries, gl.bfloat16, [2 * CHUNKS, BLOCK_H, GROUP_DIM], SWIZZLED)
    softmax = empty_softmax(TILE, BLOCK_H)
    for _ in range(tiles):
        barrier()
        consumer_wait(pipeline.barriers, pipeline_state)
        has_key = pipeline.has_key.index(pipeline_state.stage).load(per_token(SOFTMAX))
        dots = _unpack_and_score(pipeline, pipeline_state.stage, q, q_buffer.rope_queries, values)
        scores.store(dots.reshape([2, TILE, BLOCK_H]))

        # With more stages the release comes later, so that the copies do not hold up the softmax.
        if STAGES == 1:
            pipeline_state = consumer_release(pipeline.barriers, pipeline_state)
        logits = sum_scores(scores.load(SOFTMAX), has_key, log2_scale * BOOST)
        softmax, p, alpha = update_softmax(softmax, logits)
        probs.store(p.to(gl.bfloat16).reshape([TILE, BLOCK_H]).permute([1, 0]))
        factors.store(alpha)
        fence_async_shared()
        if STAGES > 1:
            pipeline_state = consumer_release(pipeline.barriers, pipeline_state)

        alpha, sums = head_factors(factors, acc), ()
        for chunk in gl.static_range(CHUNKS):
            v = values[chunk].permute([1, 0])  # type: ignore[var-annotated]
            weights = probs.permute([1, 0])
            sums += (warpgroup_mma(v, weights, acc[chunk] * alpha, is_async=True),)
        acc = warpgroup_mma_wait(0, sums)
    return acc, softmax, consumer_release(q_buffer.barriers, q_state), pipeline_state


@gluon.jit
def _unpack_and_score(
    pipeline: Pipeline, stage: gl.tensor, q: gl.shared_memory_descriptor,
    q_rope: gl.shared_memory_descriptor, values: gl.tuple,
) -> gl.tensor:  # fmt: skip
    """Return K · q / BOOST as `[warpgroup and token, head]`, and leave V / BOOST in `values`."""
    BLOCK_H: gl.constexpr = q.shape[1]
    MMA: gl.constexpr = _mma_layout(BLOCK_H)
    dots, warpgroup = gl.zeros([2 * TILE, BLOCK_H], gl.float32, MMA), own_warp() // 4
    packed = load_groups(pipeline, stage, 2 * (CHUNKS - 1), CHUNK)
    DSA: gl.constexpr = pipeline.scales.dtype == gl.float32
    if DSA:
        rope = load_by_group(pipeline.rope.index(stage), 2, gl.DotOperandLayout(0, CHUNK, 2))
        rope = over_boost(rope).reshape([2 * TILE, ROPE_DIM // 2])
        rope = gl.convert_layout(rope, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
        halves = reinterpret(q_rope, gl.bfloat16, [2, BLOCK_H, ROPE_DIM // 2], HALF_SWIZZLED)
        own_half = halves.index(warpgroup).permute([1, 0])
        dots = warpgroup_mma(rope, own_half, dots, use_acc=False, is_async=True)
    # The last chunk goes first: with its branch among the products, ptxas would serialise them.
    for chunk in gl.static_range(CHUNKS - 1, -1, -1):
        if BLOCK_H == 64 and chunk < CHUNKS - 1:
            packed = load_groups(pipeline, stage, 2 * chunk, CHUNK)
        if chunk == CHUNKS - 1 and not DSA:
            even, odd = unpack_last_groups(packed, pipeline, stage)
        else:
            even, odd = unpack_groups(packed)
        # The next load goes before this chunk's stores, behind which it would queue.
        if chunk > 0 and BLOCK_H < 64:
            packed = load_groups(pipeline, stage, 2 * (chunk - 1), CHUNK)
        keys = _evens_first(gl.join(even, odd).reshape([2 * TILE, GROUP_DIM]))
        keys = gl.convert_layout(keys, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
        own_q = q.index(2 * chunk + warpgroup).permute([1, 0])
        dots = warpgroup_mma(keys, own_q, dots, use_acc=DSA or chunk < CHUNKS - 1, is_async=True)
        by_token = keys.reshape([2, TILE, GROUP_DIM]).permute([1, 0, 2])
        values[chunk].store(by_token.reshape([TILE, CHUNK_DIM]))
        # Waiting frees the previous chunk's registers, which 64 heads' results cannot spare.
        if BLOCK_H == 64:
            dots = warpgroup_mma_wait(1, [dots])
    return warpgroup_mma_wait(0, [dots])


@gluon.jit
def round_heads(acc: gl.tuple, factor: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    """Return the accumulators times `factor`, with each even and odd dimension in one int32."""
    BLOCK_H: gl.constexpr = acc[0].shape[1]
    pairs = ()
    for chunk in gl.static_range(CHUNKS):
        result = (acc[chunk] * factor).reshape([8, 2, 8, BLOCK_H]).permute([3, 0, 2, 1])
        even, odd = gl.split(result.reshape([BLOCK_H, CHUNK_DIM // 2, 2]))
        pairs += (pack(even, odd, HALF),)
    return pairs


@gluon.jit
def store_heads(
    first_head: gl.tensor, stride_head: gl.tensor, live_heads: gl.tensor, pairs: gl.tuple
) -> None:
    """Store the pairs from `round_heads` into the rows of the first `live_heads` heads."""
    LAYOUT: gl.constexpr = pairs[0].type.layout
    head = gl.arange(0, pairs[0].shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    pair = gl.arange(0, CHUNK_DIM // 2, gl.SliceLayout(0, LAYOUT))[None, :]
    for chunk in gl.static_range(CHUNKS):
        rows = (first_head + head * stride_head + chunk * CHUNK_DIM).to(gl.pointer_type(gl.int32))
        gl.store(rows + pair, pairs[chunk], head < live_heads)


@gluon.jit
def head_factors(factors: gl.shared_memory_descriptor, acc: gl.tuple) -> gl.tensor:
    """Load each head's factor, shaped to broadcast over a `[dim, head]` fragment."""
    return factors.load(gl.SliceLayout(0, acc[0].type.layout))[None, :]


@gluon.jit
def _evens_first(rows: gl.tensor) -> gl.tensor:
    """Reorder `[row, dim]` so that, within every 16 dimensions, the even ones come first."""
    blocks = rows.reshape([rows.shape[0], rows.shape[1] // 16, 8, 2])
    return blocks.permute([0, 1, 3, 2]).reshape(rows.shape)
