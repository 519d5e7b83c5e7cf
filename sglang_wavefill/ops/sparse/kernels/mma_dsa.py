"""Attends to DSA's tiles with `mma.sync`. Unlike V4's, their scales are not powers of two.

A warp owns the 128 dimensions of one scale, and 16 of the RoPE ones. It multiplies the FP8 values
as they are, and scales its scores and its weights instead, in float32. So no key is rounded.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from sglang_wavefill.ops.common.barriers import PipelineState, consumer_release, consumer_wait
from sglang_wavefill.ops.sparse.dsa_layout import SCALED_DIM
from sglang_wavefill.ops.sparse.v4_layout import DIM, ROPE_DIM

from .dequant import BOOST, load_by_group, over_boost, unpack_unscaled
from .mma import EXCHANGE, GROUPS, as_values, head_factors, load_queries, mma_layout
from .pipeline import Pipeline, QueryBuffer
from .softmax import Softmax, empty_softmax, per_token, softmax_layout, sum_scores, update_softmax


@gluon.jit
def attend_segment(
    q_buffer: QueryBuffer, q_state: PipelineState, tiles: gl.tensor, pipeline: Pipeline,
    pipeline_state: PipelineState, factors: gl.shared_memory_descriptor, log2_scale: gl.tensor,
) -> tuple[gl.tuple, Softmax, PipelineState, PipelineState]:  # fmt: skip
    """Attend to `tiles` tiles. Returns accumulators / BOOST, the softmax, and both new states."""
    TILE: gl.constexpr = pipeline.has_key.shape[1]
    BLOCK_H: gl.constexpr = factors.shape[0]
    FP8: gl.constexpr = pipeline.words.shape[2] < DIM
    MMA: gl.constexpr = mma_layout(gl.num_warps())
    A: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    SOFTMAX: gl.constexpr = softmax_layout(TILE, BLOCK_H, gl.num_warps())
    scores = gl.allocate_shared_memory(gl.float32, [GROUPS, TILE, BLOCK_H], EXCHANGE)
    probs = gl.allocate_shared_memory(gl.bfloat16, [GROUPS if FP8 else 1, TILE, BLOCK_H], EXCHANGE)

    # As for V4, scores and results are kept at 1 / BOOST.
    q = load_queries(q_buffer.queries, MMA)
    q = (_boosted(q[0]), _boosted(q[1])) if FP8 else (over_boost(q[0]), over_boost(q[1]))
    q_rope = over_boost(_load_rope_queries(q_buffer.rope_queries, B))
    q_state = consumer_release(q_buffer.barriers, q_state)
    zeros = gl.zeros([GROUPS, SCALED_DIM // 2, BLOCK_H], gl.float32, MMA)
    acc, softmax = (zeros, zeros), empty_softmax(TILE, BLOCK_H)
    for _ in range(tiles):
        consumer_wait(pipeline.barriers, pipeline_state)
        keys = _load_keys(pipeline.words.index(pipeline_state.stage), A, FP8)
        rope = load_by_group(pipeline.rope.index(pipeline_state.stage), GROUPS, A)
        has_key = pipeline.has_key.index(pipeline_state.stage).load(per_token(SOFTMAX))
        dots = gl.zeros([GROUPS, TILE, BLOCK_H], gl.float32, MMA)
        dots = mma_v2(keys[1], q[1], mma_v2(keys[0], q[0], dots))
        if FP8:
            dots *= _scales(pipeline, pipeline_state.stage, MMA)
            on_weights = _scales(pipeline, pipeline_state.stage, SOFTMAX) * BOOST
        else:
            on_weights = 1 / BOOST
        scores.store(mma_v2(rope, q_rope, dots))

        logits = sum_scores(scores.load(SOFTMAX), has_key, log2_scale * BOOST)
        softmax, p, alpha = update_softmax(softmax, logits)
        probs.store((p * on_weights).to(gl.bfloat16))
        factors.store(alpha)
        pipeline_state = consumer_release(pipeline.barriers, pipeline_state)

        weights = probs.load(B).broadcast_to([GROUPS, TILE, BLOCK_H])
        alpha = head_factors(factors, acc)
        even = mma_v2(as_values(keys[0]), weights, acc[0] * alpha)
        acc = even, mma_v2(as_values(keys[1]), weights, acc[1] * alpha)
    return acc, softmax, q_state, pipeline_state


@gluon.jit
def _load_keys(
    words: gl.shared_memory_descriptor, A: gl.constexpr, FP8: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """Load the even and the odd dimensions of the keys, each as `[group, token, dim]`."""
    if FP8:
        even, odd = unpack_unscaled(load_by_group(words, GROUPS, A))
    else:
        rows = load_by_group(words, GROUPS, gl.DotOperandLayout(0, A.parent, 4))
        rows = rows.to(gl.bfloat16, bitcast=True)
        even, odd = gl.split(rows.reshape([GROUPS, rows.shape[1], SCALED_DIM // 2, 2]))
        even = gl.convert_layout(even, A, assert_trivial=True)
        odd = gl.convert_layout(odd, A, assert_trivial=True)
    return even, odd


@gluon.jit
def _load_rope_queries(queries: gl.shared_memory_descriptor, B: gl.constexpr) -> gl.tensor:
    BLOCK_H: gl.constexpr = queries.shape[0]
    wanted = gl.zeros([GROUPS, ROPE_DIM // GROUPS, BLOCK_H], gl.bfloat16, B)
    BY_HEAD: gl.constexpr = wanted.permute([0, 2, 1]).type.layout
    q = load_by_group(queries, GROUPS, BY_HEAD)
    return gl.convert_layout(q.permute([0, 2, 1]), B, assert_trivial=True)


@gluon.jit
def _scales(pipeline: Pipeline, stage: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Load a stage's scales, shaped to broadcast over `[group, token, head]`."""
    return pipeline.scales.index(stage).permute([1, 0]).load(gl.SliceLayout(2, LAYOUT))[:, :, None]


@gluon.jit
def _boosted(q: gl.tensor) -> gl.tensor:
    return (q.to(gl.float32) * BOOST).to(gl.bfloat16)
