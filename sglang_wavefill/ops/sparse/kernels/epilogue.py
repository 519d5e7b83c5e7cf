"""Stores each segment's result, to the output or to scratch, and merges a request's segments.

In a fused merge, the last CTA to finish a request also merges its segments. It takes them in their
own order, and its own from scratch like the rest, so the bits do not depend on which CTA that was.
Otherwise `merge_sparse` follows a uniform schedule, and `merge_balanced` a balanced one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sglang_wavefill.ops.common.partials import (
    NO_SEGMENT,
    pack_statistics,
    saw_keys,
    unpack_statistics,
)
from sglang_wavefill.ops.common.triton_utils import (
    EMPTY_ROW_MAX,
    LOG2E,
    log_sum_exp,
    natural_lse,
    reciprocal_or_zero,
    round_to,
    sink_weight,
    unsplit_lse,
    wait_for_previous_kernel,
)
from sglang_wavefill.ops.sparse.v4_layout import DIM

from .scheduler import (
    UNSPECIALISED,
    Cursor,
    Partition,
    count_keys,
    count_tiles,
    lists_of_lengths,
    partial_row,
    tiles_in_split,
)


class Results(NamedTuple):
    """Where a kernel's results go, and the sinks that finishing a request needs."""

    sinks: tl.tensor
    out: tl.tensor
    stride_request: tl.tensor
    stride_head: tl.tensor
    lse: tl.tensor
    """Contiguous `[batch, heads]`, or None."""
    heads: tl.tensor
    partial_out: tl.tensor
    """`[rows, heads, DIM]`."""
    statistics: tl.tensor
    """`[heads, rows]`."""
    rows: tl.tensor


@triton.jit
def is_whole(segment: Cursor, TILE: tl.constexpr) -> tl.tensor:
    """Return whether a segment is all of its request."""
    return (segment.tile == 0) & (segment.left >= count_tiles(segment.keys, TILE))


@triton.jit
def load_sinks(results: Results, head: tl.tensor) -> tl.tensor:
    """Return each head's natural-log sink in float32, or minus infinity if there are none."""
    if results.sinks is None:
        return head.to(tl.float32) - float("inf")
    else:
        return tl.load(results.sinks + head, head < results.heads, 0.0).to(tl.float32)


@triton.jit
def finish_request(
    results: Results, segment: Cursor, head: tl.tensor,
    sink: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Store a whole request's log-sum-exp, if it is wanted, and prepare to store its output.

    Returns a pointer to head 0's row of the output, and the factor that normalises each head.
    """
    if results.lse is not None:
        _store_lse(results, segment.request, head, unsplit_lse(row_max, row_sum, sink))
    factor = reciprocal_or_zero(row_sum + sink_weight(sink, row_max))
    return results.out + segment.request.to(tl.int64) * results.stride_request, factor


@triton.jit
def _store_lse(results: Results, request: tl.tensor, head: tl.tensor, lse: tl.tensor) -> None:
    tl.store(results.lse + request.to(tl.int64) * results.heads + head, lse, head < results.heads)


@triton.jit
def finish_segment(
    results: Results, partition: Partition, segment: Cursor, head: tl.tensor,
    row_max: tl.tensor, row_sum: tl.tensor, row_scale: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Store a segment's statistics, and return a pointer to head 0's row of its scratch."""
    row = partial_row(partition.balanced, partition.index, segment.tile == 0)
    statistics = pack_statistics(
        log_sum_exp(row_max, row_sum), row_scale * reciprocal_or_zero(row_sum)
    )
    tl.store(results.statistics + (head * results.rows + row), statistics, head < results.heads)
    return results.partial_out + row * results.heads * DIM


@triton.jit
def is_last_to_finish(counter: tl.tensor, segments: tl.tensor) -> tl.tensor:
    """Count this CTA's segment as done, and return whether it was its request's last.

    Call it once all of the CTA's stores are behind a barrier. The last resets the counter.
    """
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == segments - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def merge_segments(
    results: Results, request: tl.tensor, balanced: tl.tensor,
    first_partition: tl.tensor, segments: tl.tensor,
    head: tl.tensor, dims: tl.tensor, sink: tl.tensor, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Merge a request's partial results, and store its output and any log-sum-exp.

    `head` and `dims` broadcast together. Each thread reads all segments of its own outputs.
    """
    log2_sink = tl.minimum(sink * LOG2E, -EMPTY_ROW_MAX)
    row_max = tl.maximum(log2_sink, EMPTY_ROW_MAX)
    each_head = head + 0 * dims  # The interpreter cannot broadcast a scalar mask.
    row_sum, acc = tl.exp2(log2_sink - row_max), (0 * each_head).to(tl.float32)
    if results.lse is not None:
        has_keys = head < 0  # False, in the layout of `head`.
    for first in range(0, segments, CHUNK):
        # A merge is pure latency, so all of a chunk's loads must be in flight together. Volatile
        # keeps them in this order, and out of L1: ptxas would move each value's down to its use.
        rows, heads, values, statistics = (), (), (), ()
        for i in tl.static_range(CHUNK):
            rows += (partial_row(balanced, first_partition + first + i, first + i == 0),)
            heads += (tl.where(first + i < segments, results.heads, 0),)
            row = results.partial_out + (rows[i] * results.heads + head) * DIM
            values += (tl.load(row + dims, each_head < heads[i], 0.0, volatile=True),)
        for i in tl.static_range(CHUNK):
            word = results.statistics + (head * results.rows + rows[i])
            word = tl.load(word, head < heads[i], NO_SEGMENT, volatile=True)
            statistics += (unpack_statistics(word),)
        old_max = row_max
        for i in tl.static_range(CHUNK):
            row_max = tl.maximum(row_max, statistics[i][0])
        alpha = tl.exp2(old_max - row_max)
        row_sum, acc = row_sum * alpha, acc * alpha
        for i in tl.static_range(CHUNK):
            lse, factor = statistics[i]  # type: ignore[var-annotated]
            weight = tl.exp2(lse - row_max)
            row_sum, acc = row_sum + weight, acc + weight * factor * values[i].to(tl.float32)
            if results.lse is not None:
                has_keys |= saw_keys(lse, factor)

    out = results.out + (request.to(tl.int64) * results.stride_request + head * results.stride_head)
    result = round_to(acc * reciprocal_or_zero(row_sum), out.dtype.element_ty)
    tl.store(out + dims, result, each_head < results.heads)
    if results.lse is not None:
        _store_lse(results, request, head, natural_lse(row_max, row_sum, has_keys, sink))


@triton.jit(do_not_specialize=UNSPECIALISED)
def merge_sparse(
    window_width: tl.tensor, window_lengths: tl.tensor,
    extra_width: tl.tensor, extra_lengths: tl.tensor,
    sinks: tl.tensor, out: tl.tensor, stride_out_request: tl.tensor, stride_out_head: tl.tensor,
    lse: tl.tensor, heads: tl.tensor, partial_out: tl.tensor, statistics: tl.tensor,
    rows: tl.tensor, whole: tl.tensor, nsplit: tl.tensor, tiles_per_split: tl.tensor,
    tile_keys: tl.tensor, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the requests that a uniform schedule split. The grid is (those requests, heads)."""
    request, head = whole + tl.program_id(0), tl.program_id(1)
    lists = lists_of_lengths(window_width, window_lengths, extra_width, extra_lengths)
    results = Results(
        sinks, out, stride_out_request, stride_out_head, lse, heads, partial_out, statistics, rows
    )
    # This kernel starts only after the attention kernel's own wait, so the lengths are final.
    _, keys = count_keys(lists, request)
    tiles = count_tiles(keys, tile_keys)
    splits = tl.cdiv(tiles, tiles_in_split(tiles, nsplit, tiles_per_split))
    # With one split the attention kernel stores the result itself. One CTA stays to wait for it,
    # on the next kernel's behalf; the rest leave while it runs, and so cost nothing.
    if (splits == 1) & (request + head > whole):
        return
    sink = load_sinks(results, head)
    wait_for_previous_kernel()
    if splits > 1:
        first, dims = (request - whole) * nsplit, tl.arange(0, DIM)
        merge_segments(results, request, 0, first, splits, head, dims, sink, CHUNK)
