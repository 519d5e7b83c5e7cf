"""Reads a partition's work for the tall and the portable kernel.

In a step that shares prefixes an item is a stretch of keys, with the queries of several requests.
In any other step it is a request. `Work.shared` tells the two apart.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sglang_wavefill.ops.common.scheduler import (
    list_bounds,
    read_partition,
    scratch_row,
    segment_of,
)
from sglang_wavefill.ops.common.triton_utils import wait_for_previous_kernel
from sglang_wavefill.ops.dense.sharing import table as at


class Work(NamedTuple):
    """A partition's span of entries, and its range of items."""

    shared: tl.tensor
    span: tl.tuple
    first: tl.tensor
    end: tl.tensor


class Item(NamedTuple):
    """An item's row of the table. Nothing is derived yet, so loading it stalls no warp."""

    start: tl.tensor
    stop: tl.tensor
    offset: tl.tensor
    list_end: tl.tensor
    first_member: tl.tensor
    size: tl.tensor


class Segment(NamedTuple):
    """The entries of an item that lie in this partition."""

    start: tl.tensor
    stop: tl.tensor
    list_end: tl.tensor
    opens: tl.tensor
    whole: tl.tensor
    """Whether they are all of a request's, so that the result needs no merge."""


@triton.jit
def start_work(schedule: tl.tensor, STEPS: tl.constexpr) -> Work:
    """Wait for the previous kernel, and read this CTA's partition.

    `STEPS` is "shared", "unshared" or "all". In any other step there is no work.
    """
    wait_for_previous_kernel()
    if STEPS == "unshared":  # A step that shares has emptied the ordinary schedule.
        return Work(tl.cast(0, tl.int1), *read_partition(schedule, tl.program_id(1)))
    else:
        shared = tl.load(schedule + at.IS_SHARED) != 0
        offset = at.ITEM_SCHEDULE if STEPS == "shared" else tl.where(shared, at.ITEM_SCHEDULE, 0)
        span, first, end = read_partition(schedule + offset, tl.program_id(1))
        return Work(shared, span, first, tl.where(shared, end, first) if STEPS == "shared" else end)


@triton.jit
def read_item(schedule: tl.tensor, indptr: tl.tensor, work: Work, index: tl.tensor) -> Item:
    if work.shared:
        row = schedule + index
        return Item(
            tl.load(row + at.ITEM_INDPTR), tl.load(row + at.ITEM_INDPTR + 1),
            tl.load(row + at.ITEM_OFFSETS), tl.load(row + at.ITEM_LIST_ENDS),
            tl.load(row + at.ITEM_FIRST_MEMBERS), tl.load(row + at.ITEM_SIZES),
        )  # fmt: skip
    else:
        start, stop = list_bounds(indptr, index, work.span[2])
        return Item(start, stop, tl.cast(0, tl.int32), stop, index, tl.cast(1, tl.int32))


@triton.jit
def segment_in(item: Item, work: Work) -> Segment:
    start, stop, opens, whole = segment_of(item.start, item.stop, work.span)
    return Segment(
        start + item.offset, stop + item.offset, item.list_end, opens, whole & ~work.shared
    )


@triton.jit
def read_members(schedule: tl.tensor, work: Work, item: Item, member: tl.tensor) -> tl.tuple:
    """Return the request of each of an item's members, or -1, and two terms of its scratch row."""
    index, exists = item.first_member + member, member < item.size
    position, listed = index % at.MAX_BATCH, member < tl.where(work.shared, item.size, 0)
    request = tl.load(schedule + at.ORDER + position, listed, tl.where(exists, index, -1))
    first_row = tl.load(schedule + at.FIRST_ROWS + position, listed, 0)
    return request, first_row, tl.load(schedule + at.MEMBER_ROWS + index, listed, 0)


@triton.jit
def result_rows(work: Work, segment: Segment, members: tl.tuple) -> tl.tensor:
    """Return where each member's result goes: its request if whole, a row of scratch, or -1."""
    request, first_row, later_rows = members
    partition = tl.program_id(1)
    row = tl.where(segment.whole, request, scratch_row(partition, segment.opens))
    row = tl.where(work.shared, first_row + later_rows + partition, row)
    return tl.where(segment.start < segment.stop, tl.where(request >= 0, row, -1), -1)


@triton.jit
def lanes_of(
    tile: tl.tuple, lanes: tl.tensor, GROUP: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the member, the draft token and the head of each lane of a head tile."""
    query = tile[1] + lanes
    return query // (GROUP * TOKENS), query // GROUP % TOKENS, tile[0] * GROUP + query % GROUP
