"""The online softmax between a tile's two products, in base 2. Each warp owns whole heads."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_wavefill.ops.common.triton_utils import EMPTY_ROW_MAX


class Softmax(NamedTuple):
    """The running state of each head's softmax."""

    row_max: gl.tensor
    """`[head]`."""
    partial_sum: gl.tensor
    """`[thread, head]`. It is summed over a head's threads only once, at a segment's end."""


@gluon.constexpr_function
def softmax_layout(tile: int, block_h: int, warps: int) -> gl.BlockedLayout:
    """Return the layout of `[share of the dimensions, token, head]`.

    A thread has several tokens of one head.
    """
    warp_h = block_h // warps
    tokens = min(tile * warp_h // 32, max(warp_h, 4))
    return gl.BlockedLayout([1, tokens, 1], [1, 32 // warp_h, warp_h], [1, 1, warps], [1, 2, 0])


@gluon.constexpr_function
def per_head(layout: gl.constexpr) -> gl.SliceLayout:
    return gl.SliceLayout(0, gl.SliceLayout(1, layout))


@gluon.constexpr_function
def per_token(layout: gl.constexpr) -> gl.SliceLayout:
    return gl.SliceLayout(0, gl.SliceLayout(2, layout))


@gluon.jit
def empty_softmax(TILE: gl.constexpr, BLOCK_H: gl.constexpr) -> Softmax:
    LAYOUT: gl.constexpr = softmax_layout(TILE, BLOCK_H, gl.num_warps())
    row_max = gl.full([BLOCK_H], EMPTY_ROW_MAX, gl.float32, per_head(LAYOUT))
    return Softmax(row_max, _sum_own(gl.zeros([1, TILE, BLOCK_H], gl.float32, LAYOUT)))


@gluon.jit
def sum_scores(scores: gl.tensor, has_key: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """Return base-2 logits `[1, token, head]`, by summing each share's dot products."""
    logits = gl.sum(scores, 0, keep_dims=True) * scale
    return gl.where(has_key[None, :][:, :, None] != 0, logits, -float("inf"))


@gluon.jit
def update_softmax(softmax: Softmax, logits: gl.tensor) -> tuple[Softmax, gl.tensor, gl.tensor]:
    """Add a tile's logits. Returns the new state, the tile's weights, and each head's `alpha`.

    `alpha` is the factor on all that was accumulated before.
    """
    row_max = gl.maximum(softmax.row_max, gl.max(gl.max(logits, 1), 0))
    alpha, p = gl.exp2(softmax.row_max - row_max), gl.exp2(logits - row_max[None, :][:, None, :])
    kept = gl.convert_layout(
        alpha, gl.SliceLayout(0, softmax.partial_sum.type.layout), assert_trivial=True
    )
    return Softmax(row_max, softmax.partial_sum * kept[None, :] + _sum_own(p)), p, alpha


@gluon.jit
def reduce_row_sum(softmax: Softmax) -> gl.tensor:
    """Return each head's row sum, over all of its threads."""
    return gl.convert_layout(
        gl.sum(softmax.partial_sum, 0), softmax.row_max.type.layout, assert_trivial=True
    )


@gluon.jit
def _sum_own(p: gl.tensor) -> gl.tensor:
    TOKENS: gl.constexpr = p.type.layout.size_per_thread[1]
    THREADS: gl.constexpr = p.type.layout.threads_per_warp[1]
    by_thread = p.reshape([p.shape[1] // (THREADS * TOKENS), THREADS, TOKENS, p.shape[2]])
    return gl.sum(gl.sum(by_thread, 2), 0)
