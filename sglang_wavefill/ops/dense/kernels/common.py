"""Functions that all the dense kernels apply to the arguments that they share.

`k` and `v_or_rope` are K and V, or for MLA the latent and the RoPE columns; only MLA has `q_rope`.
Each, like `q` and `out`, is a pointer followed by the strides of its first two axes.
`SCRATCH_ROWS` is None, for two to each partition, unless the launch's steps may share prefixes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sglang_wavefill.ops.common.partials import pack_statistics
from sglang_wavefill.ops.common.scheduler import statistics_index
from sglang_wavefill.ops.common.triton_utils import LOG2E

# Triton would otherwise compile anew for another alignment, or a count that is a multiple of 16.
UNSPECIALISED = ["slots", "indptr", "indices", "sinks", "lse", "window"]
FP16_BOOST_BITS = tl.constexpr(15)


class Queries(NamedTuple):
    """A head tile's queries, which share a KV head: its group's heads, for each draft token."""

    token: tl.tensor
    head: tl.tensor
    live: tl.tensor


@triton.jit
def head_tile(
    tile: tl.tensor, GROUP: tl.constexpr, TOKENS: tl.constexpr, BLOCK_H: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return a head tile's KV head, and the index of its first query among that head's."""
    TILES: tl.constexpr = (GROUP * TOKENS + BLOCK_H - 1) // BLOCK_H
    return tile // TILES, tile % TILES * BLOCK_H


@triton.jit
def queries_of(
    tile: tl.tuple, lanes: tl.tensor, GROUP: tl.constexpr, TOKENS: tl.constexpr
) -> Queries:
    """Return the draft token and the head of each lane of a head tile, and whether it has any."""
    kv_head, first = tile
    query = first + lanes
    token = query // GROUP if TOKENS > 1 else 0
    return Queries(token, kv_head * GROUP + query - token * GROUP, query < GROUP * TOKENS)


@triton.jit
def can_see(
    token: tl.tensor, entry: tl.tensor, list_end: tl.tensor, window: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """Return whether a draft token attends to a list's entry, under the causal mask and window."""
    age = list_end - TOKENS + token - entry
    return age >= 0 if window is None else (age >= 0) & (age < window)


@triton.jit
def in_output(out: tl.tuple) -> tl.tuple:
    """Return `out` as 16-bit words, in the types of `in_scratch`, so that one store serves both."""
    words = out[0].to(tl.pointer_type(tl.int16))
    return words, tl.cast(out[1], tl.int64), tl.cast(out[2], tl.int64)


@triton.jit
def in_scratch(scratch: tl.tuple, HEADS: tl.constexpr, V_DIM: tl.constexpr) -> tl.tuple:
    """Return the partial results as 16-bit words, `[scratch row * token, HEADS, V_DIM]`."""
    words = scratch[0].to(tl.pointer_type(tl.int16))
    return words, tl.cast(HEADS * V_DIM, tl.int64), tl.cast(V_DIM, tl.int64)


@triton.jit
def store_statistics(
    scratch: tl.tuple, row: tl.tensor, queries: Queries, lse: tl.tensor, factor: tl.tensor,
    HEADS: tl.constexpr, SCRATCH_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Store each query's base-2 log-sum-exp and factor, for one row of scratch."""
    index = statistics_index(row, queries.token * HEADS + queries.head, SCRATCH_ROWS)
    tl.store(scratch[1] + index, pack_statistics(lse, factor), queries.live)


@triton.jit
def store_lse(
    lse: tl.tensor, request: tl.tensor, queries: Queries, values: tl.tensor,
    HEADS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Store one value for each query into the contiguous `[rows, heads]` tensor `lse`."""
    first_row = lse + tl.cast(request, tl.int64) * (TOKENS * HEADS)
    tl.store(first_row + (queries.token * HEADS + queries.head), values, queries.live)


@triton.jit
def current_scales(
    scale: tl.tensor, v_scale: tl.tensor, live_scales: tl.tuple
) -> tuple[tl.tensor, ...]:
    """Return the scales of the logits and of the values, times any that are held on the device."""
    if live_scales is not None:
        scale, v_scale = scale * tl.load(live_scales[0]), v_scale * tl.load(live_scales[1])
    return scale, v_scale


@triton.jit
def base2_logits(dots: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Return scaled dot products as base-2 logits, soft-capped by tanh unless `cap` is None."""
    if cap is None:
        return dots * (scale * LOG2E)
    else:
        tanh = 1 - 2 / (tl.exp2(dots * (2 * LOG2E * scale / cap)) + 1)
        return tanh * (cap * LOG2E)


@triton.constexpr_function
def weight_boost(dtype: tl.dtype) -> float:
    """Return the factor on softmax weights: 2¹⁵ for float16, and otherwise 1.

    float16 has too little range below 1 for many faint keys, so its weights start at its top.
    """
    return 2.0**FP16_BOOST_BITS.value if dtype.is_fp16() else 1.0
