"""Lists the legal launches of a layer and batch, prices each, and keeps the cheapest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from .cost import Cost, Grid, price, splits_that_fit
from .devices import Gpu
from .layers import TYPICAL_CONTEXT, Layer
from .occupancy import ceil_div, waves
from .routing import Route, choose_route
from .variants import Variant, variants_for

# Scratch comes out of the engine's small reserve. The planner's own choices need less than pins.
SCRATCH_BYTES = 32 << 20
PINNED_SCRATCH_BYTES = 64 << 20
MAX_NSPLIT = 256
CAPPED_NOTE = ", pin capped by the keys or the scratch"
NSPLITS = (*range(1, 21), 24, 28, 32, 36, 48, 64)


@dataclass(frozen=True)
class Pins:
    """Choices taken out of the planner's hands. `None` leaves one to it."""

    nsplit: int | None = None
    target_ctas: int | None = None
    block_h: int | None = None
    ctas_per_sm: int | None = None
    force_ours: bool = False

    @property
    def scratch_limit(self) -> int:
        return PINNED_SCRATCH_BYTES if self.nsplit or self.target_ctas else SCRATCH_BYTES

    def __str__(self) -> str:
        """The pins that override the cost model, by the names that operators know."""
        named = {"NSPLIT": self.nsplit, "TARGET_CTAS": self.target_ctas, "BLOCK_H": self.block_h}
        pins = " ".join(f"{name}={value}" for name, value in named.items() if value)
        return pins + (" (NSPLIT wins)" if self.nsplit and self.target_ctas else "")

    def target_or(self, ctas: int) -> int:
        """The TARGET_CTAS that a plan reports: the pin, where it was in force."""
        return self.target_ctas if self.target_ctas and not self.nsplit else ctas

    def nsplit_for(self, ctas_per_split: int) -> int | None:
        return self.nsplit or ceil_div(self.target_ctas or 0, ctas_per_split) or None


NO_PINS = Pins()


@dataclass(frozen=True)
class Plan:
    layer: str
    batch: int
    heads: int
    block_h: int
    nsplit: int
    tiles_per_split: int
    """A request takes one split for every so many tiles, up to `nsplit`."""
    target_ctas: int
    """The pin, or else the target that gives this `nsplit`."""
    pin_capped: bool
    """The pins ask for more splits than the index lists or the scratch can hold."""
    ctas: int
    working_ctas: int
    """Those that have keys at the typical context."""
    sms: int
    ctas_per_sm: int
    waves: int
    utilization: float
    scratch_bytes: int
    cost: Cost
    """At the typical context."""
    route: Route

    def summary(self) -> str:
        if not self.route.ours:
            return f"{self.layer} stock ({self.route.reason})"
        return (
            f"{self.layer} NSPLIT={self.nsplit} TARGET_CTAS={self.target_ctas} "
            f"BLOCK_H={self.block_h} waves={self.waves} ({self.utilization:.0%} full)"
            f"{CAPPED_NOTE if self.pin_capped else ''}"
        )

    def explain(self) -> str:
        return (
            f"{self.batch} requests x {ceil_div(self.heads, self.block_h)} head tile(s) x "
            f"{self.nsplit} split(s) = {self.ctas} CTAs, which fill {self.utilization:.0%} of "
            f"{self.waves} wave(s) of {self.sms} SMs x {self.ctas_per_sm}. At {TYPICAL_CONTEXT} "
            f"tokens of context {self.working_ctas} have work, for a predicted "
            f"{self.cost.total_us:.1f} us: SMs {self.cost.waves_us:.1f} overlapping memory "
            f"{self.cost.memory_us:.1f}, then merge {self.cost.merge_us:.1f}. "
            f"Runs on {'our kernels' if self.route.ours else 'stock'}: {self.route.reason}."
        )


@lru_cache(maxsize=8_192)
def plan_sparse(
    gpu: Gpu,
    layer: Layer,
    batch: int,
    pins: Pins = NO_PINS,
    variants: tuple[Variant, ...] | None = None,
) -> Plan:
    """Never reads lengths, which are all 1 while a graph is captured.

    >>> from .devices import GPUS
    >>> c4 = Layer(heads=16, window=128, capacity=512, ratio=4)
    >>> plan_sparse(GPUS["h100"], c4, batch=80).summary()
    'c4 NSPLIT=3 TARGET_CTAS=240 BLOCK_H=16 waves=1 (91% full)'
    """
    if batch < 1:
        raise ValueError(f"batch must be at least 1, not {batch}")
    mix = layer.length_mix()

    def expected_log_time(grid: Grid) -> float:
        return sum(w * math.log(price(gpu, grid, lengths).total_us) for lengths, w in mix.items())

    candidates = [
        grid
        for variant in variants or variants_for(layer.heads, pins.block_h)
        for grid in _legal_grids(gpu, layer, batch, pins, variant)
    ]
    grid, typical = min(candidates, key=expected_log_time), next(iter(mix))
    ctas = grid.ctas_per_split * grid.nsplit
    filled = waves(ctas, gpu.sms, grid.ctas_per_sm)
    return Plan(
        layer=layer.kind,
        batch=batch,
        heads=layer.heads,
        block_h=grid.variant.block_h,
        nsplit=grid.nsplit,
        tiles_per_split=grid.tiles_per_split,
        target_ctas=pins.target_or(ctas),
        pin_capped=grid.nsplit < (pins.nsplit_for(grid.ctas_per_split) or 0),
        ctas=ctas,
        working_ctas=grid.ctas_per_split * grid.splits_in_use(typical.tiles),
        sms=gpu.sms,
        ctas_per_sm=grid.ctas_per_sm,
        waves=filled.count,
        utilization=filled.utilization,
        scratch_bytes=grid.scratch_bytes,
        cost=price(gpu, grid, typical),
        route=choose_route(gpu, layer, batch, pins.force_ours),
    )


def cost_of_pins(gpu: Gpu, layer: Layer, batch: int, pins: Pins) -> float:
    """The predicted time with the pins, over the time with the planner's own choice."""
    unpinned = plan_sparse(gpu, layer, batch, Pins(ctas_per_sm=pins.ctas_per_sm))
    return plan_sparse(gpu, layer, batch, pins).cost.total_us / unpinned.cost.total_us


def _legal_grids(
    gpu: Gpu, layer: Layer, batch: int, pins: Pins, variant: Variant
) -> Iterator[Grid]:
    ctas_per_sm = pins.ctas_per_sm or variant.footprint.ctas_per_sm(gpu.architecture)
    fits_scratch = splits_that_fit(pins.scratch_limit, batch, layer.heads)
    most = min(layer.most_tiles, fits_scratch, MAX_NSPLIT)

    def grid(nsplit: int, tiles_per_split: int) -> Grid:
        return Grid(variant, ctas_per_sm, batch, layer.heads, nsplit, tiles_per_split)

    if pinned := pins.nsplit_for(grid(1, 1).ctas_per_split):
        yield grid(min(pinned, most), 1)
        return

    tiles = layer.tiles_at(TYPICAL_CONTEXT)
    # Where requests can outgrow the typical one, it may leave splits in reserve for them.
    reserving = {ceil_div(tiles, used) for used in (1, 2, 3, 4, 6) if layer.most_tiles > tiles}
    for nsplit in (n for n in NSPLITS if n <= most):
        using_all = max(tiles // nsplit, 1)
        for tiles_per_split in sorted({using_all} | {n for n in reserving if n > using_all}):
            yield grid(nsplit, tiles_per_split)
