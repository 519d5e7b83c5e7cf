"""Which tiles each CTA takes. A CTA's share is a *part*, and what it has of a request a *piece*.

The uniform schedule leaves the first requests whole, which fill whole waves, and cuts each of the
rest into NSPLIT parts. It needs no table. The balanced one lays all tiles end to end and cuts that
line, once a step. Both work from the real lengths, so a captured graph follows whatever lengths it
is replayed with.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sglang_wavefill.ops.common import scheduler as line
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
    *("heads", "rows", "table", "counters", "balanced", "one_launch"),
    *("whole", "nsplit", "tiles_per_split", "tile_keys", "bounds", "batch", "batch_bits", "parts"),
]


# A CTA's place in its work, which is a run of tiles that may cross from request to request. A
# request's keys are those of its first list (the window), then those of its second (the extra
# cache), cut into tiles. Even an empty request has one tile, which reads nothing and gives zeros.


class IndexList(NamedTuple):
    indices: tl.tensor
    stride: tl.tensor
    width: tl.tensor
    lengths: tl.tensor


class Cursor(NamedTuple):
    request: tl.tensor
    tile: tl.tensor
    """Within the request."""
    window_keys: tl.tensor
    keys: tl.tensor
    left: tl.tensor
    """The CTA's tiles from this one on."""


@triton.jit
def count_keys(lists: tl.tuple, request: tl.tensor) -> tuple[tl.tensor, ...]:
    """In a request's window, and in both of its lists."""
    window, extra = lists
    window_keys = tl.minimum(tl.maximum(tl.load(window.lengths + request), 0), window.width)
    extra_keys = tl.minimum(tl.maximum(tl.load(extra.lengths + request), 0), extra.width)
    return window_keys, window_keys + extra_keys


@triton.jit
def count_tiles(keys: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.maximum((keys + (TILE - 1)) // TILE, 1)


@triton.jit
def piece_tiles(at: Cursor, TILE: tl.constexpr) -> tl.tensor:
    """Until the request ends, or the CTA's work does."""
    return tl.minimum(count_tiles(at.keys, TILE) - at.tile, at.left)


@triton.jit
def next_piece(at: Cursor, lists: tl.tuple, TILE: tl.constexpr) -> Cursor:
    """It does not branch, so its loads hold nothing up until they are used."""
    left = at.left - piece_tiles(at, TILE)
    request = tl.where(left > 0, at.request + 1, at.request)
    window_keys, keys = count_keys(lists, request)
    return Cursor(request, at.tile * 0, window_keys, keys, left)


@triton.jit
def advance(at: Cursor, tiles: tl.tensor, lists: tl.tuple, TILE: tl.constexpr) -> Cursor:
    """By so many tiles, which must not pass the piece's end."""
    if ((at.tile + tiles) * TILE >= at.keys) & (at.left > tiles):
        at = next_piece(at, lists, TILE)
    else:
        at = Cursor(at.request, at.tile + tiles, at.window_keys, at.keys, at.left - tiles)
    return at


@triton.jit
def window_rows(at: Cursor, TILE: tl.constexpr) -> tl.tensor:
    """How many rows from here on are the window's. Past the window it is negative."""
    return at.window_keys - at.tile * TILE


@triton.jit
def tile_entries(
    at: Cursor, lists: tl.tuple, rows: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Pointers to the index lists' entries for the rows from here on, and which of them exist."""
    window, extra = lists
    in_window = window.indices + (at.request.to(tl.int64) * window.stride + at.tile * TILE)
    in_extra = extra.indices + (at.request.to(tl.int64) * extra.stride - window_rows(at, TILE))
    entries = tl.where(rows < window_rows(at, TILE), in_window, in_extra) + rows
    return entries, rows < tl.where(at.left > 0, at.keys - at.tile * TILE, 0)


@triton.jit
def row_pools(in_window: tl.tensor, pools: tl.tuple) -> tl.tuple:
    """Selects instead of branching, so that one tile can hold rows of both caches."""
    window, extra = pools
    pool = ()
    for field in tl.static_range(len(window)):
        pool += (tl.where(in_window, window[field], extra[field]),)
    return pool


# Balanced work's table starts with a cursor for each part, so that one load starts a CTA. Then
# come the table of the cuts, and the bounds of each request's tiles on the line.
CURSOR_COLUMNS = tl.constexpr(8)
CUTS = tl.constexpr(line.MAX_PARTS.value * CURSOR_COLUMNS.value)
CHANGE_TILES = tl.constexpr(config.CHANGE_TILES)


class Part(NamedTuple):
    table: tl.tensor
    balanced: tl.tensor
    index: tl.tensor
    """Among the parts that may leave a result in scratch."""
    split: tl.tensor
    split_tiles: tl.tensor
    """These two are of the uniform schedule alone."""


def bounds_offset(batch: int) -> int:
    return int(CUTS.value + line.table_size(batch))


def table_size(batch: int) -> int:
    return bounds_offset(batch) + batch + 1


@triton.jit(do_not_specialize=UNSPECIALISED)
def balance_tiles(
    window_width: tl.tensor, window_lengths: tl.tensor,
    extra_width: tl.tensor, extra_lengths: tl.tensor,
    table: tl.tensor, bounds: tl.tensor, batch: tl.tensor, batch_bits: tl.tensor,
    parts: tl.tensor, tiles_per_split: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    lists = lists_of_lengths(window_width, window_lengths, extra_width, extra_lengths)
    lanes = tl.arange(0, line.MAX_PARTS)
    wait_for_previous_kernel()

    total = 0
    tl.store(bounds, 0)
    for first in range(0, batch, line.MAX_PARTS):
        exists = first + lanes < batch
        _, keys = count_keys(lists, tl.where(exists, first + lanes, 0))
        tiles = tl.where(exists, count_tiles(keys, TILE), 0)
        tl.store(bounds + 1 + first + lanes, total + tl.cumsum(tiles, 0), exists)
        total += tl.sum(tiles, 0)
    tl.debug_barrier()
    line.cut_into_parts(
        bounds, table + CUTS, batch, batch_bits, total, parts, tiles_per_split, CHANGE_TILES
    )
    tl.debug_barrier()

    span, request, _ = line.read_part(table + CUTS, lanes)
    window_keys, keys = count_keys(lists, request)
    cursor = (request, span[0] - tl.load(bounds + request), window_keys, keys, span[1] - span[0])
    for column in tl.static_range(len(cursor)):
        tl.store(table + lanes * CURSOR_COLUMNS + column, cursor[column])


@triton.jit
def lists_of_lengths(
    window_width: tl.tensor, window_lengths: tl.tensor,
    extra_width: tl.tensor, extra_lengths: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """For a kernel that reads no indices."""
    return IndexList(0, 0, window_width, window_lengths), IndexList(
        0, 0, extra_width, extra_lengths
    )


@triton.jit
def tiles_in_split(tiles: tl.tensor, nsplit: tl.tensor, tiles_per_split: tl.tensor) -> tl.tensor:
    """A short request drops the splits that it does not need."""
    return tl.maximum(quotient(tiles + nsplit - 1, nsplit), tiles_per_split)


@triton.jit
def quotient(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Unsigned, which is the shorter. A CTA's start is bound by its instructions."""
    return (numerator.to(tl.uint32) // denominator.to(tl.uint32)).to(tl.int32)


@triton.jit
def find_part(place: tl.tuple, lists: tl.tuple, TILE: tl.constexpr) -> tuple[Part, Cursor]:
    """An idle CTA has no tiles left."""
    index, table, balanced, whole, nsplit, tiles_per_split = place
    if balanced:
        row = table + index * CURSOR_COLUMNS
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
    part = Part(table, balanced, index, split, split_tiles)
    return part, Cursor(request, tile, window_keys, keys, left)


@triton.jit
def parts_of_request(part: Part, piece: Cursor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The first of the parts that share a request which was cut, and how many they are."""
    if part.balanced:
        # A row tells of the part's first request. One that this part opens is the next's first.
        row = part.table + CUTS + (part.index + tl.where(piece.tile == 0, 1, 0)) * line.COLUMNS
        first = tl.load(row + line.FIRST_PART)
        count = tl.load(row + line.LAST_PART) - first + 1
    else:
        first, count = (
            part.index - part.split,
            tl.cdiv(count_tiles(piece.keys, TILE), part.split_tiles),
        )
    return first, count


@triton.jit
def partial_row(balanced: tl.tensor, index: tl.tensor, opens_request: tl.tensor) -> tl.tensor:
    """Where a part leaves a piece's result. A uniform part has only one."""
    return tl.where(balanced != 0, line.scratch_row(index, opens_request), index)
