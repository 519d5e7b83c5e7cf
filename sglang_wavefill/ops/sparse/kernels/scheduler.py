"""Assigns tiles to the sparse kernels' CTAs.

A request's keys are those of its first list (the window), then those of its second (the extra
cache), split into tiles. Even an empty request has one tile, which reads nothing and gives zeros. A
CTA's *partition* is a run of tiles that may cross from request to request, and a *segment* is what
it holds of one request.

The uniform schedule leaves the first requests whole, which fill whole waves, and splits each of the
rest into NSPLIT partitions. Each CTA computes its own. The balanced schedule lays all tiles end to
end and splits them evenly, in a kernel that runs once a step. Both work from the real lengths, so a
captured graph follows whatever lengths it is replayed with.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sglang_wavefill.ops.common import scheduler as common
from sglang_wavefill.ops.common.triton_utils import wait_for_previous_kernel
from sglang_wavefill.ops.sparse import config

# Arguments on which the sparse kernels are never specialised. Triton would otherwise compile anew
# whenever a count became 1 or a multiple of 16. This way the binary that the start-up check ran is
# the one that serves every batch, layer and page size. A tuple's members cannot be exempted, so the
# kernels take these one by one and pack them again.
_PER_CACHE = (
    "{}_slots",
    "{}_page_size",
    "{}_multiplier",
    "{}_shift",
    "{}_indices",
    "stride_{}_indices",
    "{}_width",
    "{}_lengths",
)

UNSPECIALISED = [
    *(name.format(cache) for cache in ("window", "extra") for name in _PER_CACHE),
    *("sinks", "lse"),
    *("heads", "rows", "schedule", "counters", "balanced", "fused_merge"),
    *(
        "whole",
        "nsplit",
        "tiles_per_split",
        "tile_keys",
        "bounds",
        "batch",
        "batch_bits",
        "partitions",
    ),
]


class IndexList(NamedTuple):
    """One cache's slots, `[batch, width]`, and how many of each row count, `[batch]`."""

    indices: tl.tensor
    stride: tl.tensor
    width: tl.tensor
    lengths: tl.tensor


class Cursor(NamedTuple):
    """A CTA's position in its partition."""

    request: tl.tensor
    tile: tl.tensor
    """Counted from the request's first."""
    window_keys: tl.tensor
    keys: tl.tensor
    left: tl.tensor
    """The CTA's tiles from this one on."""


@triton.jit
def count_keys(lists: tl.tuple, request: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the number of keys in a request's window, and in both of its lists."""
    window, extra = lists
    window_keys = tl.minimum(tl.maximum(tl.load(window.lengths + request), 0), window.width)
    extra_keys = tl.minimum(tl.maximum(tl.load(extra.lengths + request), 0), extra.width)
    return window_keys, window_keys + extra_keys


@triton.jit
def count_tiles(keys: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.maximum((keys + (TILE - 1)) // TILE, 1)


@triton.jit
def segment_tiles(at: Cursor, TILE: tl.constexpr) -> tl.tensor:
    """Return the number of tiles from the cursor until its request or its partition ends."""
    return tl.minimum(count_tiles(at.keys, TILE) - at.tile, at.left)


@triton.jit
def next_segment(at: Cursor, lists: tl.tuple, TILE: tl.constexpr) -> Cursor:
    """Return the cursor at the next segment. With no branch, its loads stall nothing until used."""
    left = at.left - segment_tiles(at, TILE)
    request = tl.where(left > 0, at.request + 1, at.request)
    window_keys, keys = count_keys(lists, request)
    return Cursor(request, at.tile * 0, window_keys, keys, left)


@triton.jit
def advance(at: Cursor, tiles: tl.tensor, lists: tl.tuple, TILE: tl.constexpr) -> Cursor:
    """Return the cursor so many tiles on, which must not pass the segment's end."""
    if ((at.tile + tiles) * TILE >= at.keys) & (at.left > tiles):
        at = next_segment(at, lists, TILE)
    else:
        at = Cursor(at.request, at.tile + tiles, at.window_keys, at.keys, at.left - tiles)
    return at


@triton.jit
def window_rows(at: Cursor, TILE: tl.constexpr) -> tl.tensor:
    """Return how many rows from the cursor on are the window's, which is negative past it."""
    return at.window_keys - at.tile * TILE


@triton.jit
def tile_entries(
    at: Cursor, lists: tl.tuple, rows: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return pointers to the lists' entries for `rows` from the cursor on, and which ones exist."""
    window, extra = lists
    in_window = window.indices + (at.request.to(tl.int64) * window.stride + at.tile * TILE)
    in_extra = extra.indices + (at.request.to(tl.int64) * extra.stride - window_rows(at, TILE))
    entries = tl.where(rows < window_rows(at, TILE), in_window, in_extra) + rows
    return entries, rows < tl.where(at.left > 0, at.keys - at.tile * TILE, 0)


@triton.jit
def row_pools(in_window: tl.tensor, pools: tl.tuple) -> tl.tuple:
    """Return the fields of each row's cache, without a branch, so that a tile can mix caches."""
    window, extra = pools
    pool = ()
    for field in tl.static_range(len(window)):
        pool += (tl.where(in_window, window[field], extra[field]),)
    return pool


# A balanced schedule starts with a cursor for each partition, so that one load starts a CTA. Then
# come the common scheduler's rows of partitions, and the bounds of each request's tiles.
CURSOR_COLUMNS = tl.constexpr(8)
PARTITIONS_OFFSET = tl.constexpr(common.MAX_PARTITIONS.value * CURSOR_COLUMNS.value)
CHANGE_TILES = tl.constexpr(config.CHANGE_TILES)


class Partition(NamedTuple):
    """What a CTA needs in order to find its rows of scratch, and the others of its request."""

    schedule: tl.tensor
    balanced: tl.tensor
    index: tl.tensor
    """Counted among the partitions that may leave a result in scratch."""
    split: tl.tensor
    split_tiles: tl.tensor
    """Which split of its request this is, and the tiles in each. Both are 0 if balanced."""


def bounds_offset(batch: int) -> int:
    """Return where the requests' tile bounds start in a balanced schedule, in int32 elements."""
    return int(PARTITIONS_OFFSET.value) + common.schedule_size(batch)


def schedule_size(batch: int) -> int:
    """Return the number of int32 elements in the balanced schedule of `batch` requests."""
    return bounds_offset(batch) + batch + 1


@triton.jit(do_not_specialize=UNSPECIALISED)
def balance_tiles(
    window_width: tl.tensor, window_lengths: tl.tensor,
    extra_width: tl.tensor, extra_lengths: tl.tensor,
    schedule: tl.tensor, bounds: tl.tensor, batch: tl.tensor, batch_bits: tl.tensor,
    partitions: tl.tensor, tiles_per_split: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Write the balanced schedule, in one CTA."""
    lists = lists_of_lengths(window_width, window_lengths, extra_width, extra_lengths)
    lanes = tl.arange(0, common.MAX_PARTITIONS)
    wait_for_previous_kernel()

    total = 0
    tl.store(bounds, 0)
    for first in range(0, batch, common.MAX_PARTITIONS):
        exists = first + lanes < batch
        _, keys = count_keys(lists, tl.where(exists, first + lanes, 0))
        tiles = tl.where(exists, count_tiles(keys, TILE), 0)
        tl.store(bounds + 1 + first + lanes, total + tl.cumsum(tiles, 0), exists)
        total += tl.sum(tiles, 0)
    tl.debug_barrier()
    common.schedule_partitions(
        bounds,
        schedule + PARTITIONS_OFFSET,
        batch,
        batch_bits,
        total,
        partitions,
        tiles_per_split,
        CHANGE_TILES,
    )
    tl.debug_barrier()

    span, request, _ = common.read_partition(schedule + PARTITIONS_OFFSET, lanes)
    window_keys, keys = count_keys(lists, request)
    cursor = (request, span[0] - tl.load(bounds + request), window_keys, keys, span[1] - span[0])
    for column in tl.static_range(len(cursor)):
        tl.store(schedule + lanes * CURSOR_COLUMNS + column, cursor[column])


@triton.jit
def lists_of_lengths(
    window_width: tl.tensor, window_lengths: tl.tensor,
    extra_width: tl.tensor, extra_lengths: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Return both index lists without their slots, for a kernel that reads only lengths."""
    return IndexList(0, 0, window_width, window_lengths), IndexList(
        0, 0, extra_width, extra_lengths
    )


@triton.jit
def tiles_in_split(tiles: tl.tensor, nsplit: tl.tensor, tiles_per_split: tl.tensor) -> tl.tensor:
    """Return the tiles in each uniform split. A short request drops the splits it does not need."""
    return tl.maximum(quotient(tiles + nsplit - 1, nsplit), tiles_per_split)


@triton.jit
def quotient(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Divide as uint32, which takes fewer instructions than int32 in the CTA's prologue."""
    return (numerator.to(tl.uint32) // denominator.to(tl.uint32)).to(tl.int32)


@triton.jit
def find_partition(
    place: tl.tuple, lists: tl.tuple, TILE: tl.constexpr
) -> tuple[Partition, Cursor]:
    """Return a CTA's partition and its first cursor. An idle CTA's cursor has no tiles left."""
    index, schedule, balanced, whole, nsplit, tiles_per_split = place
    if balanced:
        row = schedule + index * CURSOR_COLUMNS
        request, tile, left = tl.load(row), tl.load(row + 1), tl.load(row + 4)
        window_keys, keys, split, split_tiles = tl.load(row + 2), tl.load(row + 3), 0, 0
    else:
        index -= whole
        nsplit = tl.where(index < 0, 1, nsplit)
        after_whole = tl.where(index < 0, index, quotient(index, nsplit))
        request, split = whole + after_whole, index - after_whole * nsplit
        window_keys, keys = count_keys(lists, request)
        split_tiles = tiles_in_split(count_tiles(keys, TILE), nsplit, tiles_per_split)
        tile = split * split_tiles
        left = tl.minimum(count_tiles(keys, TILE) - tile, split_tiles)
    partition = Partition(schedule, balanced, index, split, split_tiles)
    return partition, Cursor(request, tile, window_keys, keys, left)


@triton.jit
def partitions_of_request(
    partition: Partition, segment: Cursor, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the first of the partitions that share a split request, and how many they are."""
    if partition.balanced:
        # Row `i` describes partition `i`'s first request. A request that starts here and spills
        # over is row `i + 1`'s.
        row = (
            partition.schedule
            + PARTITIONS_OFFSET
            + (partition.index + tl.where(segment.tile == 0, 1, 0)) * common.COLUMNS
        )
        first = tl.load(row + common.FIRST_PARTITION)
        count = tl.load(row + common.LAST_PARTITION) - first + 1
    else:
        first, count = (
            partition.index - partition.split,
            tl.cdiv(count_tiles(segment.keys, TILE), partition.split_tiles),
        )
    return first, count


@triton.jit
def partial_row(balanced: tl.tensor, index: tl.tensor, opens_request: tl.tensor) -> tl.tensor:
    """Return a segment's row of scratch. A uniform partition has one, and a balanced one two."""
    return tl.where(balanced != 0, common.scratch_row(index, opens_request), index)
