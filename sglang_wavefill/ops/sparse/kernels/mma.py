"""Attends to V4's tiles with `mma.sync`, which sm90 and sm120 both have.

A row's groups are the batch axis of every MMA, four at a time, so a warp owns whole groups. It
unpacks them in registers, once for both products. Heads lie on the MMA's short axis, so 8 need no
padding to 16.

    unpack; K · q, over the warp's groups  |  softmax, heads divided among warps  |  V · p
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from sglang_wavefill.ops.common.barriers import PipelineState, consumer_release, consumer_wait
from sglang_wavefill.ops.common.gluon_utils import axis, transpose_blocks
from sglang_wavefill.ops.sparse.v4_layout import GROUP_DIM

from .dequant import (
    BOOST,
    PAIRS,
    load_by_group,
    load_groups,
    pack,
    unpack_groups,
    unpack_last_groups,
)
from .pipeline import Pipeline, QueryBuffer
from .softmax import (
    Softmax,
    empty_softmax,
    per_head,
    per_token,
    softmax_layout,
    sum_scores,
    update_softmax,
)

GROUPS = gl.constexpr(4)
EXCHANGE = gl.constexpr(gl.SwizzledSharedLayout(8, 2, 4, [1, 2, 0]))


@gluon.constexpr_function
def mma_layout(warps: int) -> gl.NVMMADistributedLayout:
    """Return the layout of `[group, token or dim, head]`.

    Four warps divide the groups, and any more divide the heads.
    """
    return gl.NVMMADistributedLayout([2, 0], [4, 1, warps // 4], [1, 16, 8])


@gluon.jit
def attend_segment(
    q_buffer: QueryBuffer, q_state: PipelineState, tiles: gl.tensor, pipeline: Pipeline,
    pipeline_state: PipelineState, factors: gl.shared_memory_descriptor, log2_scale: gl.tensor,
) -> tuple[gl.tuple, Softmax, PipelineState, PipelineState]:  # fmt: skip
    """Attend to `tiles` tiles. Returns accumulators / BOOST, the softmax, and both new states."""
    TILE: gl.constexpr = pipeline.has_key.shape[1]
    BLOCK_H: gl.constexpr = factors.shape[0]
    WARPS: gl.constexpr = gl.num_warps()
    MMA: gl.constexpr = mma_layout(WARPS)
    B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    SOFTMAX: gl.constexpr = softmax_layout(TILE, BLOCK_H, WARPS)
    scores = gl.allocate_shared_memory(gl.float32, [GROUPS, TILE, BLOCK_H], EXCHANGE)
    probs = gl.allocate_shared_memory(gl.bfloat16, [1, TILE, BLOCK_H], EXCHANGE)

    # Queries, keys and results are each four tensors: even and odd, of a row's two halves.
    HALF: gl.constexpr = GROUPS * GROUP_DIM
    q = load_queries(q_buffer.queries.slice(0, HALF, dim=1), MMA)
    q += load_queries(q_buffer.queries.slice(HALF, HALF, dim=1), MMA)
    q_state = consumer_release(q_buffer.barriers, q_state)
    zeros = gl.zeros([GROUPS, PAIRS, BLOCK_H], gl.float32, MMA)
    acc, softmax = (zeros, zeros, zeros, zeros), empty_softmax(TILE, BLOCK_H)
    for _ in range(tiles):
        consumer_wait(pipeline.barriers, pipeline_state)
        last = load_groups(pipeline, pipeline_state.stage, GROUPS, MMA)
        first = load_groups(pipeline, pipeline_state.stage, 0, MMA)
        has_key = pipeline.has_key.index(pipeline_state.stage).load(per_token(SOFTMAX))
        last_keys = unpack_last_groups(last, pipeline, pipeline_state.stage)
        keys = unpack_groups(first) + last_keys
        dots = gl.zeros([GROUPS, TILE, BLOCK_H], gl.float32, MMA)
        for i in gl.static_range(3, -1, -1):
            dots = mma_v2(keys[i], q[i], dots)
        scores.store(dots)

        logits = sum_scores(scores.load(SOFTMAX), has_key, log2_scale * BOOST)
        softmax, p, alpha = update_softmax(softmax, logits)
        probs.store(p.to(gl.bfloat16))
        factors.store(alpha)
        pipeline_state = consumer_release(pipeline.barriers, pipeline_state)

        weights = probs.load(B).broadcast_to([GROUPS, TILE, BLOCK_H])
        alpha, sums = head_factors(factors, acc), ()
        for i in gl.static_range(4):
            sums += (mma_v2(as_values(keys[i]), weights, acc[i] * alpha),)
        acc = sums
    return acc, softmax, q_state, pipeline_state


@gluon.jit
def round_heads(acc: gl.tuple, factor: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    """Return the accumulators times `factor`, with each even and odd dimension in one int32."""
    pairs = ()
    for i in gl.static_range(0, len(acc), 2):
        pairs += (pack(acc[i] * factor, acc[i + 1] * factor, HALF),)
    return pairs


@gluon.jit
def store_heads(
    first_head: gl.tensor, stride_head: gl.tensor, live_heads: gl.tensor, pairs: gl.tuple
) -> None:
    """Store the pairs from `round_heads` into the rows of the first `live_heads` heads."""
    MMA: gl.constexpr = pairs[0].type.layout
    WIDTH: gl.constexpr = pairs[0].shape[1]
    head = axis(pairs[0].shape[2], 2, MMA)
    rows = (first_head + head * stride_head).to(gl.pointer_type(gl.int32))
    rows += axis(GROUPS, 0, MMA) * WIDTH + axis(WIDTH, 1, MMA)
    for half in gl.static_range(len(pairs)):
        gl.store(rows + half * GROUPS * WIDTH, pairs[half], head < live_heads)


@gluon.jit
def load_queries(queries: gl.shared_memory_descriptor, MMA: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Load the even and the odd dimensions of the queries, each as `[group, dim, head]`."""
    BLOCK_H: gl.constexpr = queries.shape[0]
    B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    WIDTH: gl.constexpr = queries.shape[1] // GROUPS
    wanted = gl.zeros([GROUPS, WIDTH, BLOCK_H], gl.bfloat16, gl.DotOperandLayout(1, MMA, 4))
    BY_HEAD: gl.constexpr = wanted.permute([0, 2, 1]).type.layout
    q = load_by_group(queries, GROUPS, BY_HEAD)
    even, odd = gl.split(q.reshape([GROUPS, BLOCK_H, WIDTH // 2, 2]).permute([0, 2, 1, 3]))
    even = gl.convert_layout(even, B, assert_trivial=True)
    return even, gl.convert_layout(odd, B, assert_trivial=True)


@gluon.jit
def as_values(keys: gl.tensor) -> gl.tensor:
    """Turn unpacked keys `[group, token, dim]` into values `[group, dim, token]`.

    `movmatrix` transposes each 8 x 8 block across the warp; swapping the blocks only renames
    registers. That is cheaper than reading and unpacking the tile a second time.
    """
    T: gl.constexpr = keys.shape[1]
    D: gl.constexpr = keys.shape[2]
    blocks = transpose_blocks(keys).reshape([GROUPS, T // 8, 8, D // 8, 8])
    values = blocks.permute([0, 3, 2, 1, 4]).reshape([GROUPS, D, T])
    return gl.convert_layout(values, keys.type.layout, assert_trivial=True)


@gluon.jit
def head_factors(factors: gl.shared_memory_descriptor, acc: gl.tuple) -> gl.tensor:
    """Load each head's factor, shaped to broadcast over a `[group, dim, head]` fragment."""
    return factors.load(per_head(acc[0].type.layout))[None, :][:, None, :]
