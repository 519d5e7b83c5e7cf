"""Where a piece's result goes: to the output if it is a whole request, or else to scratch.

In one launch, the last CTA to finish a request also joins its pieces. It takes them in their own
order, and its own from scratch like the rest, so the bits do not depend on which CTA that was.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..primitives import (
    LOG2E,
    NO_PEAK,
    log_sum_exp,
    reciprocal_or_zero,
    round_to,
    sink_mass,
)
from .cursor import Cursor, count_tiles
from .schedule import Part, partial_row
from .v4_layout import DIM


class Results(NamedTuple):
    sinks: tl.tensor
    out: tl.tensor
    stride_request: tl.tensor
    stride_head: tl.tensor
    heads: tl.tensor
    partial_out: tl.tensor
    """`[rows, heads, DIM]`, normalised, in the output's dtype."""
    partial_lse: tl.tensor
    """`[heads, rows]`."""
    rows: tl.tensor


@triton.jit
def is_whole(piece: Cursor, TILE: tl.constexpr) -> tl.tensor:
    return (piece.tile == 0) & (piece.left >= count_tiles(piece.keys, TILE))


@triton.jit
def load_sinks(results: Results, head: tl.tensor) -> tl.tensor:
    """Natural-log logits. A model without sinks has them at minus infinity."""
    if results.sinks is None:
        return head.to(tl.float32) - float("inf")
    else:
        return tl.load(results.sinks + head, head < results.heads, 0.0).to(tl.float32)


@triton.jit
def close_piece(
    results: Results, part: Part, piece: Cursor, head: tl.tensor,
    sink: tl.tensor, peak: tl.tensor, total: tl.tensor, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Stores what a merge needs. Returns head 0's row, the stride of heads, and their factors."""
    whole, row = is_whole(piece, TILE), partial_row(part.balanced, part.index, piece.tile == 0)
    lse = results.partial_lse + (head * results.rows + row)
    tl.store(lse, log_sum_exp(peak, total), head < tl.where(whole, 0, results.heads))
    in_out = results.out + piece.request.to(tl.int64) * results.stride_request
    in_scratch = results.partial_out + row * results.heads * DIM
    factor = reciprocal_or_zero(total + tl.where(whole, sink_mass(sink, peak), 0.0))
    return tl.where(whole, in_out, in_scratch), tl.where(whole, results.stride_head, DIM), factor


@triton.jit
def is_last_to_finish(counter: tl.tensor, pieces: tl.tensor) -> tl.tensor:
    """Call it once all of the CTA's stores are behind a barrier. The last resets the counter."""
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == pieces - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def join_pieces(
    results: Results, request: tl.tensor, balanced: tl.tensor,
    first_part: tl.tensor, pieces: tl.tensor,
    head: tl.tensor, dims: tl.tensor, sink: tl.tensor, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """`head` and `dims` broadcast together. Each thread reads all pieces of its own outputs."""
    sink = tl.minimum(sink * LOG2E, -NO_PEAK)
    peak = tl.maximum(sink, NO_PEAK)
    each_head = head + 0 * dims  # The interpreter cannot broadcast a scalar mask.
    total, acc = tl.exp2(sink - peak), (0 * each_head).to(tl.float32)
    for first in range(0, pieces, CHUNK):
        # A merge is pure latency, so all of a chunk's loads must be in flight together. Volatile
        # keeps them in this order, and out of L1: ptxas would move each value's down to its use.
        rows, heads, values, lses = (), (), (), ()
        for i in tl.static_range(CHUNK):
            rows += (partial_row(balanced, first_part + first + i, first + i == 0),)
            heads += (tl.where(first + i < pieces, results.heads, 0),)
            row = results.partial_out + (rows[i] * results.heads + head) * DIM
            values += (tl.load(row + dims, each_head < heads[i], 0.0, volatile=True),)
        for i in tl.static_range(CHUNK):
            lse = results.partial_lse + (head * results.rows + rows[i])
            lses += (tl.load(lse, head < heads[i], -float("inf"), volatile=True),)
        old_peak = peak
        for i in tl.static_range(CHUNK):
            peak = tl.maximum(peak, lses[i])
        decay = tl.exp2(old_peak - peak)
        total, acc = total * decay, acc * decay
        for i in tl.static_range(CHUNK):
            weight = tl.exp2(lses[i] - peak)
            total, acc = total + weight, acc + weight * values[i].to(tl.float32)

    out = results.out + (request.to(tl.int64) * results.stride_request + head * results.stride_head)
    result = round_to(acc * reciprocal_or_zero(total), out.dtype.element_ty)
    tl.store(out + dims, result, each_head < results.heads)
