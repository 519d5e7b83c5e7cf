"""Predicts the time of one layer's call.

The constants here and in `variants.py` are a least-squares fit to sweeps on an H100, made by
`scripts/fit_cost_model.py`. Another card changes only the SM count, residency and bandwidth:
clock speed and L2 hits are left out.
"""

from dataclasses import dataclass

from .devices import Gpu
from .layers import TILE_KEYS, Lengths
from .occupancy import ceil_div
from .variants import Variant

TOKEN_BYTES = 584
HEAD_BYTES = 512 * 2
PIECE_BYTES = 513 * 4  # One head of one split in scratch: a float32 row and its log-sum-exp.


@dataclass(frozen=True)
class Rates:
    launch_us: float = 0.559
    idle_cta_us: float = 0.865
    """A CTA whose split is dropped holds its slot until it has read the lengths."""
    achieved_bandwidth: float = 0.95
    overlap: float = 1.9
    """The norm that joins SM time and memory time: 1 would add them, infinity take the larger."""
    merge_start_us: float = 0.827
    merge_split_us: float = 0.0558
    merge_piece_us: float = 0.0704


RATES = Rates()


@dataclass(frozen=True)
class Grid:
    """A candidate launch."""

    variant: Variant
    ctas_per_sm: int
    batch: int
    heads: int
    nsplit: int
    tiles_per_split: int

    @property
    def ctas_per_split(self) -> int:
        return self.batch * ceil_div(self.heads, self.variant.block_h)

    @property
    def scratch_bytes(self) -> int:
        return self.batch * self.heads * self.nsplit * PIECE_BYTES if self.nsplit > 1 else 0

    def splits_in_use(self, tiles: int) -> int:
        """The twin of the kernels' rule, by which a short request drops splits."""
        return max(min(ceil_div(tiles, self.tiles_per_split), self.nsplit), 1)


def splits_that_fit(scratch_bytes: int, batch: int, heads: int) -> int:
    """At least one, since an unsplit launch needs no scratch."""
    return max(scratch_bytes // (batch * heads * PIECE_BYTES), 1)


@dataclass(frozen=True)
class Cost:
    """Microseconds. SM time and memory time overlap, so the total is less than the sum."""

    waves_us: float
    memory_us: float
    merge_us: float
    total_us: float


def price(gpu: Gpu, grid: Grid, lengths: Lengths, rates: Rates = RATES) -> Cost:
    splits, most_splits = grid.splits_in_use(lengths.tiles), grid.splits_in_use(lengths.longest)
    working = grid.ctas_per_split * splits
    idle = grid.ctas_per_split * (grid.nsplit - splits)
    slots = gpu.sms * grid.ctas_per_sm

    # The busiest SM sets the pace: whole waves, then a last one that may be less crowded.
    on_busiest = ceil_div(working, gpu.sms)
    if working + idle >= slots and 2 * working > gpu.sms:
        # A grid that fills every slot is not spread evenly, so CTAs with work end up in pairs.
        on_busiest = max(on_busiest, min(grid.ctas_per_sm, 2))
    earlier_waves, last_crowd = divmod(on_busiest - 1, grid.ctas_per_sm)
    tiles = ceil_div(lengths.tiles, splits)
    before_last = earlier_waves * _cta_us(grid.variant, tiles, grid.ctas_per_sm)
    last = _cta_us(grid.variant, tiles, last_crowd + 1)
    straggler = _cta_us(grid.variant, ceil_div(lengths.longest, most_splits), 1)
    waves_us = before_last + max(last, straggler) + rates.idle_cta_us * idle / slots

    pieces = grid.batch * grid.heads * splits if splits > 1 else 0
    keys = ((grid.batch - 1) * lengths.tiles + lengths.longest) * TILE_KEYS
    traffic = keys * TOKEN_BYTES + 2 * grid.batch * grid.heads * HEAD_BYTES + pieces * PIECE_BYTES
    memory_us = traffic / (gpu.gigabytes_per_second * 1e3 * rates.achieved_bandwidth)

    merge_us = 0.0  # A merge with nothing to do hides behind the attention kernel.
    if most_splits > 1:
        merge_us += rates.merge_start_us + rates.merge_split_us * most_splits
        merge_us += rates.merge_piece_us * pieces / gpu.sms

    attend_us = (waves_us**rates.overlap + memory_us**rates.overlap) ** (1 / rates.overlap)
    return Cost(waves_us, memory_us, merge_us, rates.launch_us + attend_us + merge_us)


def _cta_us(variant: Variant, tiles: int, crowd: int) -> float:
    return (variant.start_us + tiles * variant.tile_us) * (1 + variant.crowding * (crowd - 1))
