"""A CTA's place in its work, which is a run of tiles that may cross from request to request.

A request's keys are those of its first list (the window), then those of its second (the extra
cache), cut into tiles. Even an empty request has one tile, which reads nothing and gives zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl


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
