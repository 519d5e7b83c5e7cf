"""Joins the splits of a request, in a fixed order, so that the same input gives the same bits."""

import triton
import triton.language as tl

from ..primitives import LOG2E, NO_PEAK, reciprocal_or_zero, round_to, wait_for_previous_kernel
from .schedule import count_tiles, list_length, splits_in_use
from .signature import UNSPECIALISED
from .v4_layout import DIM


@triton.jit(do_not_specialize=UNSPECIALISED)
def merge_sparse(
    window_width: tl.tensor, window_lengths: tl.tensor,
    extra_width: tl.tensor, extra_lengths: tl.tensor,
    sinks: tl.tensor, out: tl.tensor, stride_out_request: tl.tensor, stride_out_head: tl.tensor,
    partial_out: tl.tensor, partial_lse: tl.tensor,
    heads: tl.tensor, nsplit: tl.tensor, tiles_per_split: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """One CTA per request and head. Each thread reads all splits of its own dimensions."""
    request, head = tl.program_id(0), tl.program_id(1)
    # This kernel starts only after the attention kernel's own wait, so the lengths are final.
    tiles = count_tiles(list_length(window_lengths, request, window_width))
    tiles += count_tiles(list_length(extra_lengths, request, extra_width))
    splits = splits_in_use(tiles, nsplit, tiles_per_split)
    # With one split the attention kernel stores the result itself. One CTA stays to wait for it,
    # on the next kernel's behalf; the rest leave while it runs, and so cost nothing.
    if (splits == 1) & (request + head > 0):
        return
    peak, total = NO_PEAK, 0.0
    if sinks is not None:
        sink = tl.minimum(tl.load(sinks + head).to(tl.float32) * LOG2E, -NO_PEAK)
        peak = tl.maximum(sink, NO_PEAK)
        total = tl.exp2(sink - peak)
    wait_for_previous_kernel()
    if splits == 1:
        return

    dims = tl.arange(0, DIM)
    acc = tl.zeros([DIM], tl.float32)
    first_row = (request * heads + head) * nsplit
    for first in range(0, splits, CHUNK):
        # The merge is pure latency, so all of a chunk's loads must be in flight together.
        # Volatile keeps them in this order: ptxas would move each value's down to its use.
        row, live = first_row + first, splits - first
        first_values, values, lses = partial_out + row * DIM + dims, (), ()
        for i in tl.static_range(CHUNK):
            exists = tl.full([DIM], i, tl.int32) < live
            values += (tl.load(first_values + i * DIM, exists, 0.0, volatile=True),)
        for i in tl.static_range(CHUNK):
            lses += (tl.load(partial_lse + row + i, i < live, -float("inf"), volatile=True),)
        old_peak = peak
        for i in tl.static_range(CHUNK):
            peak = tl.maximum(peak, lses[i])
        decay = tl.exp2(old_peak - peak)
        total, acc = total * decay, acc * decay
        for i in tl.static_range(CHUNK):
            weight = tl.exp2(lses[i] - peak)
            total, acc = total + weight, acc + weight * values[i]

    out += request.to(tl.int64) * stride_out_request + head * stride_out_head
    tl.store(out + dims, round_to(acc * reciprocal_or_zero(total), out.dtype.element_ty))
