"""What a grid's CTAs get of a batch: the planner's twin of the kernels' two schedules."""

from dataclasses import dataclass
from typing import NamedTuple

from .grid import Grid
from .layers import Lengths
from .occupancy import ceil_div

CHANGE_TILES = 1


class Parts(NamedTuple):
    """So many alike. Each has a CTA for every head tile."""

    number: int
    tiles: float
    changes: int = 0
    """Of request."""


@dataclass(frozen=True)
class Work:
    parts: tuple[Parts, ...]
    """Those with keys, in the order in which they start."""
    longest_part: int
    pieces: int
    """That go through scratch."""
    most_pieces: int
    """Of one request."""


def divide(grid: Grid, lengths: Lengths) -> Work:
    tiles, longest = map(grid.variant.tiles, lengths)
    return (_balanced if grid.cut.parts else _uniform)(grid, tiles, longest)


def tiles_in_split(tiles: int, nsplit: int, tiles_per_split: int) -> int:
    return min(max(ceil_div(tiles, nsplit), tiles_per_split), tiles)


def parts_in_use(parts: int, tiles: int, tiles_per_split: int, batch: int) -> int:
    """A multiple of the batch if that idles few, so that even lengths are cut at their ends."""
    used = min(parts, max(ceil_div(tiles, tiles_per_split), batch))
    aligned = used - used % batch
    return aligned if aligned * 10 >= used * 9 else used


def _uniform(grid: Grid, tiles: int, longest: int) -> Work:
    cut, requests = grid.cut, grid.batch - grid.cut.whole
    each, most = (tiles_in_split(n, cut.nsplit, cut.tiles_per_split) for n in (tiles, longest))
    splits, most_splits = ceil_div(tiles, each), ceil_div(longest, most)
    parts = Parts(cut.whole, tiles), Parts(requests * splits, each)
    pieces = requests * splits if splits > 1 else 0
    if cut.whole:  # The long request is taken to be among the whole ones.
        return Work(parts, longest, pieces, splits)
    return Work(parts, most, pieces, most_splits)


def _balanced(grid: Grid, tiles: int, longest: int) -> Work:
    batch, even = grid.batch, tiles == longest
    total = (batch - 1) * tiles + longest + (0 if even else batch * CHANGE_TILES)
    used = parts_in_use(grid.cut.parts, total, grid.cut.tiles_per_split, batch)
    each = ceil_div(total, used)
    if even and batch % used == 0:
        return Work((Parts(used, each, batch // used - 1),), each, 0, 1)
    if even and used % batch == 0:
        return Work((Parts(used, each),), each, used, used // batch)
    changes = ceil_div(each - 1, tiles if even else tiles + CHANGE_TILES)
    # A part that is a tile longer than the mean does not always have the most changes too.
    slowest = (total / used + each) / 2 - (0 if even else changes * CHANGE_TILES)
    parts = Parts(used, max(slowest, 1), changes)
    return Work((parts,), each, used + min(used, batch), ceil_div(longest - 1, each) + 1)
