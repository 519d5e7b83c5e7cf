"""The grids that are worth pricing or timing, for one layer kind and batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from .devices import Gpu
from .grid import MAX_NSPLIT, MOST_PARTS, PIECE_BYTES, SCRATCH_BYTES, Cut, Grid
from .layers import TYPICAL, Layer
from .occupancy import ceil_div
from .pins import NO_PINS, Pins
from .variants import Variant

SMALLEST_TILE = 32
# More splits than this only add starts and merges.
MOST_SPLIT_WAVES = 5
# One CTA merges a request's pieces two at a time, so with many a second launch always wins.
MOST_JOINED_SPLITS = 10
RESERVES = (2, 4, 8, 16, 32, 64)


def candidate_grids(
    gpu: Gpu, layer: Layer, batch: int, variants: Sequence[Variant], pins: Pins = NO_PINS
) -> Iterator[Grid]:
    for variant in variants:
        ctas_per_sm = pins.ctas_per_sm or variant.footprint.ctas_per_sm(gpu.architecture)
        unsplit = Grid(variant, ctas_per_sm, layer, batch, Cut())
        if pinned := pins.nsplit_for(unsplit.ctas):
            cuts = [Cut(min(pinned, _most_pinned_splits(layer, batch)))]
        else:
            families = (_uniform(gpu, unsplit), _tails(gpu, unsplit), _balanced(gpu, unsplit))
            cuts = list(dict.fromkeys(cut for family in families for cut in family))
        for cut in cuts:
            if (grid := replace(unsplit, cut=cut)).is_legal:
                yield grid
                if cut.parts or 1 < cut.nsplit <= MOST_JOINED_SPLITS:
                    yield replace(grid, cut=replace(cut, one_launch=True))


def _most_pinned_splits(layer: Layer, batch: int) -> int:
    fit = SCRATCH_BYTES // (batch * layer.heads * PIECE_BYTES)
    return max(min(ceil_div(layer.most_keys, SMALLEST_TILE), fit, MAX_NSPLIT), 1)


def _uniform(gpu: Gpu, grid: Grid) -> Iterator[Cut]:
    waves_hold = gpu.sms * grid.ctas_per_sm / grid.ctas
    yield from (Cut(n) for n in _even_splits(grid) if n <= max(MOST_SPLIT_WAVES * waves_hold, 2))
    # Where requests can outgrow the typical one, it may leave splits in reserve for them.
    for nsplit in (n for n in RESERVES if _can_grow(grid) and n <= 2 * waves_hold):
        yield from (Cut(nsplit, n) for n in _least_tiles(grid) if n * nsplit > _tiles(grid))


def _tails(gpu: Gpu, grid: Grid) -> Iterator[Cut]:
    """Just past a wave, only the few requests that are left over need be split."""
    waves = _parts_in_waves(gpu, grid)
    for wave in waves:
        left_over = grid.batch % wave
        for nsplit in _even_splits(grid)[1:]:
            if grid.batch > wave and 0 < left_over * nsplit <= waves[-1]:
                yield Cut(nsplit, whole=grid.batch - left_over)


def _balanced(gpu: Gpu, grid: Grid) -> Iterator[Cut]:
    for wave in _parts_in_waves(gpu, grid):
        parts = min(wave, MOST_PARTS)
        yield Cut(parts=parts)
        for least in _least_tiles(grid) if _can_grow(grid) else ():
            if grid.batch * _tiles(grid) < parts * least:  # Otherwise it would change nothing.
                yield Cut(tiles_per_split=least, parts=parts)


def _parts_in_waves(gpu: Gpu, grid: Grid) -> list[int]:
    """With one CTA on each SM, and with as many as fit."""
    return sorted({max(gpu.sms * n // grid.head_tiles, 1) for n in (1, grid.ctas_per_sm)})


def _even_splits(grid: Grid) -> list[int]:
    """The least NSPLIT that gives each size of split."""
    tiles = _tiles(grid)
    return sorted({ceil_div(tiles, ceil_div(tiles, n)) for n in range(1, min(tiles, 64) + 1)})


def _least_tiles(grid: Grid) -> list[int]:
    return sorted({ceil_div(_tiles(grid), pieces) for pieces in (1, 2, 3, 6)})


def _tiles(grid: Grid) -> int:
    return grid.variant.tiles(grid.layer.lengths_at(TYPICAL).keys)


def _can_grow(grid: Grid) -> bool:
    return grid.variant.tiles(grid.layer.most_keys) > _tiles(grid)
