"""Predicts the time of one layer's call.

The constants here and in `variants.py` are a least-squares fit to sweeps on an H100, made by
`scripts/fit_cost_model.py`. Another card changes only the SM count, residency and bandwidth:
clock speed and L2 hits are left out.
"""

import math
from dataclasses import dataclass

from .devices import Gpu
from .grid import Grid
from .layers import TOKEN_BYTES, Lengths
from .occupancy import ceil_div
from .work import Parts, Work, divide

HEAD_BYTES = 512 * 2
SCHEDULE_US = 4.7  # The balanced schedule's kernel.


@dataclass(frozen=True)
class Rates:
    launch_us: float = 1.92
    idle_cta_us: float = 0.16
    """A CTA without work holds its slot until it has read the lengths."""
    achieved_bandwidth: float = 0.95
    overlap: float = 2.53
    """The norm that joins SM time and memory time: 1 would add them, infinity take the larger."""
    idle_merge_us: float = 0.426
    merge_start_us: float = 0.466
    merge_split_us: float = 0.0195
    merge_piece_us: float = 0.0627
    wide_merge_us: float = 0.52
    """The uniform merge's binary for over eight splits."""
    merge_level_us: float = 0.219
    """The balanced merge has a level for each fourfold rise in pieces."""
    last_level_us: float = 1.0
    join_start_us: float = 1.48
    join_step_us: float = 0.512
    """In one launch, a warp merges two pieces of two heads at each step."""


RATES = Rates()


@dataclass(frozen=True)
class Cost:
    """Microseconds. SM time and memory time overlap, so the total is less than the sum."""

    working_ctas: int
    waves_us: float
    memory_us: float
    merge_us: float
    total_us: float


def expected_us(gpu: Gpu, grid: Grid, alone: bool = False) -> float:
    """The geometric mean over the mix of contexts. A call `alone` pays for all of its schedule."""
    layer, schedule_us = grid.layer, SCHEDULE_US if grid.cut.parts else 0.0
    schedule_us /= 1 if alone else layer.alike
    return math.prod(
        (price(gpu, grid, layer.lengths_at(contexts)).total_us + schedule_us) ** weight
        for contexts, weight in layer.context_mix().items()
    )


def price(gpu: Gpu, grid: Grid, lengths: Lengths, rates: Rates = RATES) -> Cost:
    work, heads = divide(grid, lengths), grid.layer.heads
    working = grid.head_tiles * sum(parts.number for parts in work.parts)
    waves_us = max(_busiest_sm_us(gpu, grid, work), _cta_us(grid, Parts(1, work.longest_part)))
    waves_us += rates.idle_cta_us * (grid.ctas - working) / (gpu.sms * grid.ctas_per_sm)

    traffic = ((grid.batch - 1) * lengths.keys + lengths.longest) * TOKEN_BYTES[grid.layer.layout]
    traffic += (2 * grid.batch + work.pieces) * heads * HEAD_BYTES
    memory_us = traffic / (gpu.gigabytes_per_second * 1e3 * rates.achieved_bandwidth)

    attend_us = (waves_us**rates.overlap + memory_us**rates.overlap) ** (1 / rates.overlap)
    merge_us = _merge_us(gpu, grid, work, rates)
    return Cost(working, waves_us, memory_us, merge_us, rates.launch_us + attend_us + merge_us)


def _busiest_sm_us(gpu: Gpu, grid: Grid, work: Work) -> float:
    """Its slots each run a queue of CTAs, and slow one another for as long as they overlap."""
    queues = [0.0] * grid.ctas_per_sm
    for parts in work.parts:
        ctas = parts.number * grid.head_tiles
        on_sm = ceil_div(ctas, gpu.sms)
        if grid.ctas > gpu.sms and 2 * ctas > gpu.sms and not (grid.cut.whole or grid.cut.parts):
            # Idle CTAs take places too, so those with work end up in pairs.
            on_sm = max(on_sm, min(grid.ctas_per_sm, 2))
        rounds, rest = divmod(on_sm, grid.ctas_per_sm)
        each_us = _cta_us(grid, parts)
        queues = sorted(us + each_us * (rounds + (slot < rest)) for slot, us in enumerate(queues))
    return queues[-1] + grid.variant.pace.crowding * sum(queues[:-1])


def _cta_us(grid: Grid, parts: Parts) -> float:
    pace = grid.variant.pace
    return pace.start_us + parts.tiles * pace.tile_us + parts.changes * pace.change_us


def _merge_us(gpu: Gpu, grid: Grid, work: Work, rates: Rates) -> float:
    variant, cut = grid.variant, grid.cut
    if work.most_pieces == 1:  # A merge with nothing to do mostly hides behind the attention.
        return rates.idle_merge_us if grid.scratch_bytes and not cut.one_launch else 0.0
    if cut.one_launch:
        steps = ceil_div(work.most_pieces, 2) * ceil_div(variant.block_h, 2 * variant.warps)
        return rates.join_start_us + rates.join_step_us * steps
    if cut.parts:
        level = ((work.most_pieces - 1).bit_length() - 1) // 2
        depth_us = rates.merge_level_us * level + rates.last_level_us * (level == 3)
    else:
        depth_us = rates.merge_split_us * work.most_pieces + rates.wide_merge_us * (cut.nsplit > 8)
    pieces_us = rates.merge_piece_us * work.pieces * grid.layer.heads / gpu.sms
    return rates.merge_start_us + depth_us + pieces_us
