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

HEAD_BYTES = LATENT_DIM * 2
SCHEDULE_US = 4.7  # The balanced schedule's kernel takes this long.


class PartitionGroup(NamedTuple):
    """A group of `size` equal partitions. Each runs as one CTA for each head tile."""

    size: int
    tiles: float
    changes: int = 0
    """How many times each moves on to another request."""


@dataclass(frozen=True)
class Work:
    """The partitions and segments that a launch makes of a batch with given lengths."""

    groups: tuple[PartitionGroup, ...]
    """The partitions that have keys, in the order in which they start."""
    longest_partition: int
    """The length of the longest one, in tiles."""
    segments: int
    """The number of segments whose partial results go through scratch."""
    max_segments: int
    """The most segments that one request has."""


def divide(launch: LaunchConfig, lengths: Lengths) -> Work:
    """Return the work that the kernels' scheduler would make of these lengths."""
    tiles, longest = map(launch.config.tiles, lengths)
    return (_balanced if launch.split.parts else _uniform)(launch, tiles, longest)


def tiles_in_split(tiles: int, nsplit: int, tiles_per_split: int) -> int:
    """Return the tiles in each uniform split of a request that has `tiles` in all."""
    return min(max(ceil_div(tiles, nsplit), tiles_per_split), tiles)


def partitions_in_use(partitions: int, tiles: int, tiles_per_split: int, batch: int) -> int:
    """Return how many of the partitions get work.

    It is a multiple of the batch if that idles few, so that equal requests end where partitions do.
    """
    used = min(partitions, max(ceil_div(tiles, tiles_per_split), batch))
    aligned = used - used % batch
    return aligned if aligned * 10 >= used * 9 else used


def _uniform(launch: LaunchConfig, tiles: int, longest: int) -> Work:
    split, requests = launch.split, launch.batch - launch.split.whole
    each, max_tiles = (
        tiles_in_split(n, split.nsplit, split.tiles_per_split) for n in (tiles, longest)
    )
    splits, max_splits = ceil_div(tiles, each), ceil_div(longest, max_tiles)
    groups = PartitionGroup(split.whole, tiles), PartitionGroup(requests * splits, each)
    segments = requests * splits if splits > 1 else 0
    if split.whole:  # The long request is taken to be among the whole ones.
        return Work(groups, longest, segments, splits)
    return Work(groups, max_tiles, segments, max_splits)


def _balanced(launch: LaunchConfig, tiles: int, longest: int) -> Work:
    batch, even = launch.batch, tiles == longest
    total = (batch - 1) * tiles + longest + (0 if even else batch * CHANGE_TILES)
    used = partitions_in_use(launch.split.parts, total, launch.split.tiles_per_split, batch)
    each = ceil_div(total, used)
    if even and batch % used == 0:
        return Work((PartitionGroup(used, each, batch // used - 1),), each, 0, 1)
    if even and used % batch == 0:
        return Work((PartitionGroup(used, each),), each, used, used // batch)
    changes = ceil_div(each - 1, tiles if even else tiles + CHANGE_TILES)
    # A partition that is a tile longer than the mean does not always have the most changes too.
    slowest = (total / used + each) / 2 - (0 if even else changes * CHANGE_TILES)
    group = PartitionGroup(used, max(slowest, 1), changes)
    return Work((group,), each, used + min(used, batch), ceil_div(longest - 1, each) + 1)


@dataclass(frozen=True)
class Rates:
    """The cost model's fitted constants that do not depend on the kernel's config."""

    launch_us: float = 1.92
    idle_cta_us: float = 0.16
    """A CTA without work holds its slot until it has read the lengths."""
    achieved_bandwidth: float = 0.95
    overlap: float = 2.53
    """The p-norm that combines SM and memory time: 1 adds them, and infinity takes the larger."""
    idle_merge_us: float = 0.426
    merge_start_us: float = 0.466
    merge_split_us: float = 0.0195
    merge_segment_us: float = 0.0627
    wide_merge_us: float = 0.52
    """The extra time of the uniform merge's binary for over eight splits."""
    merge_level_us: float = 0.219
    """The balanced merge has a level for each fourfold rise in segments."""
    last_level_us: float = 1.0
    fused_start_us: float = 1.48
    fused_step_us: float = 0.512
    """In a fused merge, a warp combines two segments of two heads at each step."""


RATES = Rates()


@dataclass(frozen=True)
class Cost:
    """A launch's predicted times in microseconds. SM and memory time overlap in the total."""

    working_ctas: int
    waves_us: float
    memory_us: float
    merge_us: float
    total_us: float


def expected_us(gpu: Gpu, launch: LaunchConfig, alone: bool = False) -> float:
    """Return the launch's predicted time, as a weighted geometric mean over the context mix.

    Layers share the cost of their schedule, but a call `alone` pays for all of it.
    """
    spec, schedule_us = launch.spec, SCHEDULE_US if launch.split.parts else 0.0
    schedule_us /= 1 if alone else spec.layers_per_schedule
    return math.prod(
        (estimate_cost(gpu, launch, spec.lengths_at(contexts)).total_us + schedule_us) ** weight
        for contexts, weight in spec.context_mix().items()
    )


def estimate_cost(gpu: Gpu, launch: LaunchConfig, lengths: Lengths, rates: Rates = RATES) -> Cost:
    """Predict the time of one launch at the given lengths, without its schedule."""
    work, heads = divide(launch, lengths), launch.spec.heads
    working = launch.head_tiles * sum(group.size for group in work.groups)
    waves_us = max(
        _busiest_sm_us(gpu, launch, work),
        _cta_us(launch, PartitionGroup(1, work.longest_partition)),
    )
    waves_us += rates.idle_cta_us * (launch.ctas - working) / (gpu.sms * launch.ctas_per_sm)

    keys = (launch.batch - 1) * lengths.keys + lengths.longest
    traffic = keys * TOKEN_BYTES[launch.spec.layout]
    traffic += (2 * launch.batch + work.segments) * heads * HEAD_BYTES
    memory_us = traffic / (gpu.gigabytes_per_second * 1e3 * rates.achieved_bandwidth)

    attend_us = (waves_us**rates.overlap + memory_us**rates.overlap) ** (1 / rates.overlap)
    merge_us = _merge_us(gpu, launch, work, rates)
    return Cost(working, waves_us, memory_us, merge_us, rates.launch_us + attend_us + merge_us)


def _busiest_sm_us(gpu: Gpu, launch: LaunchConfig, work: Work) -> float:
    """Return the time of the SM with the most work.

    Each of its CTA slots runs a queue of CTAs, and they slow one another while they overlap.
    """
    queues = [0.0] * launch.ctas_per_sm
    for group in work.groups:
        ctas = group.size * launch.head_tiles
        on_sm = ceil_div(ctas, gpu.sms)
        if launch.ctas > gpu.sms and 2 * ctas > gpu.sms and launch.split.family == "uniform":
            # Idle CTAs take places too, so those with work end up in pairs.
            on_sm = max(on_sm, min(launch.ctas_per_sm, 2))
        rounds, rest = divmod(on_sm, launch.ctas_per_sm)
        each_us = _cta_us(launch, group)
        queues = sorted(us + each_us * (rounds + (slot < rest)) for slot, us in enumerate(queues))
    return queues[-1] + launch.config.cta_cost.contention * sum(queues[:-1])


def _cta_us(launch: LaunchConfig, group: PartitionGroup) -> float:
    cta_cost = launch.config.cta_cost
    return cta_cost.start_us + group.tiles * cta_cost.tile_us + group.changes * cta_cost.change_us


def _merge_us(gpu: Gpu, launch: LaunchConfig, work: Work, rates: Rates) -> float:
    config, split = launch.config, launch.split
    if work.max_segments == 1:  # A merge with nothing to do mostly hides behind the attention.
        return rates.idle_merge_us if launch.scratch_bytes and not split.one_launch else 0.0
    if split.one_launch:
        steps = ceil_div(work.max_segments, 2) * ceil_div(config.block_h, 2 * config.warps)
        return rates.fused_start_us + rates.fused_step_us * steps
    if split.parts:
        level = ((work.max_segments - 1).bit_length() - 1) // 2
        depth_us = rates.merge_level_us * level + rates.last_level_us * (level == 3)
    else:
        depth_us = rates.merge_split_us * work.max_segments
        depth_us += rates.wide_merge_us * (split.nsplit > 8)
    segments_us = rates.merge_segment_us * work.segments * launch.spec.heads / gpu.sms
    return rates.merge_start_us + depth_us + segments_us
