"""What the plain and the tuned kernel make of the arguments that they share.

`first` and `second` are K and V, or for MLA the latent and the RoPE columns; only MLA has `q_rope`.
Each, like `q` and `out`, is a pointer followed by the strides of its first two axes.
"""

import triton
import triton.language as tl

from ..primitives import LOG2E

# Triton would otherwise compile anew for another alignment, or a count that is a multiple of 16.
UNSPECIALISED = ["slots", "indptr", "indices", "sinks"]


@triton.jit
def head_tile(tile: tl.tensor, GROUP: tl.constexpr, BLOCK_H: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's KV head, its first query head, and how many of its query heads exist."""
    TILES: tl.constexpr = (GROUP + BLOCK_H - 1) // BLOCK_H
    kv_head, within = tile // TILES, tile % TILES * BLOCK_H
    return kv_head, kv_head * GROUP + within, GROUP - within


@triton.jit
def current_scales(
    scale: tl.tensor, v_scale: tl.tensor, live_scales: tl.tuple
) -> tuple[tl.tensor, ...]:
    if live_scales is not None:
        scale, v_scale = scale * tl.load(live_scales[0]), v_scale * tl.load(live_scales[1])
    return scale, v_scale


@triton.jit
def base2_logits(dots: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    if cap is None:
        return dots * (scale * LOG2E)
    else:
        tanh = 1 - 2 / (tl.exp2(dots * (2 * LOG2E * scale / cap)) + 1)
        return tanh * (cap * LOG2E)
