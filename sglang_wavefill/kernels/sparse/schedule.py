"""The uniform schedule: how a request's keys are cut into tiles, and its tiles into splits.

A request's tiles are those of its first list (the window), then those of its second (the
extra cache). Every kernel derives the cut from the real lengths with these functions, so a
captured graph follows whatever lengths it is replayed with.
"""

import triton
import triton.language as tl

TILE = tl.constexpr(32)


@triton.jit
def list_length(lengths: tl.tensor, request: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(lengths + request), 0), width)


@triton.jit
def count_tiles(length: tl.tensor) -> tl.tensor:
    return (length + (TILE - 1)) // TILE


@triton.jit
def splits_in_use(tiles: tl.tensor, nsplit: tl.tensor, tiles_per_split: tl.tensor) -> tl.tensor:
    """A short request drops the splits it does not need. An empty one keeps one, for its zeros."""
    return tl.maximum(tl.minimum((tiles + tiles_per_split - 1) // tiles_per_split, nsplit), 1)


@triton.jit
def split_range(tiles: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tuple[tl.tensor, ...]:
    return split * tiles // splits, (split + 1) * tiles // splits


@triton.jit
def tile_entries(
    lists: tl.tuple, tile: tl.tensor, end: tl.tensor, lanes: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Pointers to a tile's entries in its index list, and which exist. None do from `end` on."""
    window_indices, window_length, extra_indices, extra_length = lists
    window_tiles = count_tiles(window_length)
    in_window = tile < window_tiles
    entries = tl.where(in_window, tile, tile - window_tiles) * TILE + lanes
    length = tl.where(tile < end, tl.where(in_window, window_length, extra_length), 0)
    return tl.where(in_window, window_indices, extra_indices) + entries, entries < length


@triton.jit
def tile_pool(in_window: tl.tensor, window: tl.tuple, extra: tl.tuple) -> tl.tuple:
    """Selects instead of branching, so that one loop body serves both caches."""
    pool = ()
    for field in tl.static_range(len(window)):
        pool += (tl.where(in_window, window[field], extra[field]),)
    return pool
