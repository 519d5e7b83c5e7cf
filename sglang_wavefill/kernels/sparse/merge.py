"""The second launch of the uniform schedule, which joins each request's splits."""

import triton
import triton.language as tl

from ..primitives import wait_for_previous_kernel
from .cursor import count_keys, count_tiles
from .results import Results, join_pieces, load_sinks
from .schedule import lists_of_lengths, tiles_in_split
from .signature import UNSPECIALISED
from .v4_layout import DIM


@triton.jit(do_not_specialize=UNSPECIALISED)
def merge_sparse(
    window_width: tl.tensor, window_lengths: tl.tensor,
    extra_width: tl.tensor, extra_lengths: tl.tensor,
    sinks: tl.tensor, out: tl.tensor, stride_out_request: tl.tensor, stride_out_head: tl.tensor,
    heads: tl.tensor, partial_out: tl.tensor, statistics: tl.tensor, rows: tl.tensor,
    whole: tl.tensor, nsplit: tl.tensor, tiles_per_split: tl.tensor, tile_keys: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """One CTA per head of each request that is not left whole."""
    request, head = whole + tl.program_id(0), tl.program_id(1)
    lists = lists_of_lengths(window_width, window_lengths, extra_width, extra_lengths)
    results = Results(
        sinks, out, stride_out_request, stride_out_head, heads, partial_out, statistics, rows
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
        join_pieces(results, request, 0, first, splits, head, dims, sink, CHUNK)
