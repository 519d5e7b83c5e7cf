"""Predicts the time of one layer's call, from the work that each of its CTAs gets.

The constants here and in `config.py` are a least-squares fit to sweeps on an H100, made by
`scripts/fit_cost_model.py`. Another card changes only the SM count, residency and bandwidth:
clock speed and L2 hits are left out.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.waves import ceil_div

from .config import CHANGE_TILES, LaunchConfig
from .spec import LATENT_DIM, TOKEN_BYTES, Lengths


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
    max_segments: int
    """Of one request."""


def divide(launch: LaunchConfig, lengths: Lengths) -> Work:
    tiles, longest = map(launch.config.tiles, lengths)
    return (_balanced if launch.split.parts else _uniform)(launch, tiles, longest)


def tiles_in_split(tiles: int, nsplit: int, tiles_per_split: int) -> int:
    return min(max(ceil_div(tiles, nsplit), tiles_per_split), tiles)


def parts_in_use(parts: int, tiles: int, tiles_per_split: int, batch: int) -> int:
    """A multiple of the batch if that idles few, so that even lengths are cut at their ends."""
    used = min(parts, max(ceil_div(tiles, tiles_per_split), batch))
    aligned = used - used % batch
    return aligned if aligned * 10 >= used * 9 else used


def _uniform(launch: LaunchConfig, tiles: int, longest: int) -> Work:
    split, requests = launch.split, launch.batch - launch.split.whole
    each, max_tiles = (
        tiles_in_split(n, split.nsplit, split.tiles_per_split) for n in (tiles, longest)
    )
    splits, max_splits = ceil_div(tiles, each), ceil_div(longest, max_tiles)
    parts = Parts(split.whole, tiles), Parts(requests * splits, each)
    pieces = requests * splits if splits > 1 else 0
    if split.whole:  # The long request is taken to be among the whole ones.
        return Work(parts, longest, pieces, splits)
    return Work(parts, max_tiles, pieces, max_splits)


def _balanced(launch: LaunchConfig, tiles: int, longest: int) -> Work:
    batch, even = launch.batch, tiles == longest
    total = (batch - 1) * tiles + longest + (0 if even else batch * CHANGE_TILES)
    used = parts_in_use(launch.split.parts, total, launch.split.tiles_per_split, batch)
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


HEAD_BYTES = LATENT_DIM * 2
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


def expected_us(gpu: Gpu, launch: LaunchConfig, alone: bool = False) -> float:
    """The geometric mean over the mix of contexts. A call `alone` pays for all of its schedule."""
    spec, schedule_us = launch.spec, SCHEDULE_US if launch.split.parts else 0.0
    schedule_us /= 1 if alone else spec.layers_per_schedule
    return math.prod(
        (estimate_cost(gpu, launch, spec.lengths_at(contexts)).total_us + schedule_us) ** weight
        for contexts, weight in spec.context_mix().items()
    )


def estimate_cost(gpu: Gpu, launch: LaunchConfig, lengths: Lengths, rates: Rates = RATES) -> Cost:
    work, heads = divide(launch, lengths), launch.spec.heads
    working = launch.head_tiles * sum(parts.number for parts in work.parts)
    waves_us = max(_busiest_sm_us(gpu, launch, work), _cta_us(launch, Parts(1, work.longest_part)))
    waves_us += rates.idle_cta_us * (launch.ctas - working) / (gpu.sms * launch.ctas_per_sm)

    traffic = ((launch.batch - 1) * lengths.keys + lengths.longest) * TOKEN_BYTES[
        launch.spec.layout
    ]
    traffic += (2 * launch.batch + work.pieces) * heads * HEAD_BYTES
    memory_us = traffic / (gpu.gigabytes_per_second * 1e3 * rates.achieved_bandwidth)

    attend_us = (waves_us**rates.overlap + memory_us**rates.overlap) ** (1 / rates.overlap)
    merge_us = _merge_us(gpu, launch, work, rates)
    return Cost(working, waves_us, memory_us, merge_us, rates.launch_us + attend_us + merge_us)


def _busiest_sm_us(gpu: Gpu, launch: LaunchConfig, work: Work) -> float:
    """Its slots each run a queue of CTAs, and slow one another for as long as they overlap."""
    queues = [0.0] * launch.ctas_per_sm
    for parts in work.parts:
        ctas = parts.number * launch.head_tiles
        on_sm = ceil_div(ctas, gpu.sms)
        if (
            launch.ctas > gpu.sms
            and 2 * ctas > gpu.sms
            and not (launch.split.whole or launch.split.parts)
        ):
            # Idle CTAs take places too, so those with work end up in pairs.
            on_sm = max(on_sm, min(launch.ctas_per_sm, 2))
        rounds, rest = divmod(on_sm, launch.ctas_per_sm)
        each_us = _cta_us(launch, parts)
        queues = sorted(us + each_us * (rounds + (slot < rest)) for slot, us in enumerate(queues))
    return queues[-1] + launch.config.cta_cost.contention * sum(queues[:-1])


def _cta_us(launch: LaunchConfig, parts: Parts) -> float:
    cta_cost = launch.config.cta_cost
    return cta_cost.start_us + parts.tiles * cta_cost.tile_us + parts.changes * cta_cost.change_us


def _merge_us(gpu: Gpu, launch: LaunchConfig, work: Work, rates: Rates) -> float:
    config, split = launch.config, launch.split
    if work.max_segments == 1:  # A merge with nothing to do mostly hides behind the attention.
        return rates.idle_merge_us if launch.scratch_bytes and not split.one_launch else 0.0
    if split.one_launch:
        steps = ceil_div(work.max_segments, 2) * ceil_div(config.block_h, 2 * config.warps)
        return rates.join_start_us + rates.join_step_us * steps
    if split.parts:
        level = ((work.max_segments - 1).bit_length() - 1) // 2
        depth_us = rates.merge_level_us * level + rates.last_level_us * (level == 3)
    else:
        depth_us = rates.merge_split_us * work.max_segments + rates.wide_merge_us * (
            split.nsplit > 8
        )
    pieces_us = rates.merge_piece_us * work.pieces * launch.spec.heads / gpu.sms
    return rates.merge_start_us + depth_us + pieces_us
