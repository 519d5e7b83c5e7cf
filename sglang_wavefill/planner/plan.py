"""Chooses the launch of a layer kind and batch: the tuned one, or the cheapest by the model."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, cast

from .candidates import candidate_grids
from .cost import Cost, expected_us, price
from .devices import Gpu
from .grid import Grid
from .layers import TYPICAL, Layer
from .occupancy import Waves, waves
from .pins import NO_PINS, Pins
from .routing import Route, choose_route
from .variants import Variant, variants_for

if TYPE_CHECKING:  # The public function reads no tables, and need not load pydantic.
    from .tables.entries import Entry
    from .tables.shelf import Found

CAPPED_NOTE = ", pin capped by the keys or the scratch"


@dataclass(frozen=True)
class Plan:
    gpu: Gpu
    grid: Grid
    pins: Pins
    route: Route
    table: str | None = None
    """The tuned table that the grid came from."""

    @property
    def batch(self) -> int:
        return self.grid.batch

    @property
    def target_ctas(self) -> int:
        return self.pins.target_or(self.grid.ctas)

    @property
    def pin_capped(self) -> bool:
        """The pins ask for more splits than the index lists or the scratch can hold."""
        return self.grid.nsplit < (self.pins.nsplit_for(self.batch * self.grid.head_tiles) or 0)

    @property
    def waves(self) -> Waves:
        return waves(self.grid.ctas, self.gpu.sms, self.grid.ctas_per_sm)

    @property
    def cost(self) -> Cost:
        """At the typical context."""
        return price(self.gpu, self.grid, self.grid.layer.lengths_at(TYPICAL))

    def summary(self) -> str:
        grid = self.grid
        if not self.route.ours:
            return f"{grid.layer.kind} stock ({self.route.reason})"
        counts = {"whole": grid.cut.whole, "parts": grid.cut.parts}
        launch = f"{grid}" + "".join(f" {name}={n}" for name, n in counts.items() if n)
        return (
            f"{grid.layer.kind} NSPLIT={grid.nsplit} TARGET_CTAS={self.target_ctas} "
            f"BLOCK_H={grid.variant.block_h} waves={self.waves.count} "
            f"({self.waves.utilization:.0%} full){CAPPED_NOTE if self.pin_capped else ''} "
            f"[{launch}, {'tuned' if self.table else 'not tuned'}]"
        )

    def explain(self) -> str:
        grid, cut, cost = self.grid, self.grid.cut, self.cost
        work = f"{grid.batch - cut.whole} requests x {cut.nsplit} split(s)"
        work = f"({cut.whole} whole requests + {work})" if cut.whole else work
        work = f"{cut.parts} balanced parts" if cut.parts else work
        return (
            f"{work} x {grid.head_tiles} head tile(s) = {grid.ctas} CTAs of {grid.variant.name}, "
            f"which fill {self.waves.utilization:.0%} of {self.waves.count} wave(s) of "
            f"{self.gpu.sms} SMs x {grid.ctas_per_sm}. At {TYPICAL.most} tokens of context "
            f"{cost.working_ctas} have work, for a predicted {cost.total_us:.1f} us: SMs "
            f"{cost.waves_us:.1f} overlapping memory {cost.memory_us:.1f}, then merge "
            f"{cost.merge_us:.1f}{' in the same launch' if cut.one_launch else ''}. "
            f"Chosen by {self.table or 'the cost model'}. "
            f"Runs on {'our kernels' if self.route.ours else 'stock'}: {self.route.reason}."
        )


def plan_sparse(
    gpu: Gpu,
    layer: Layer,
    batch: int,
    pins: Pins = NO_PINS,
    variants: tuple[Variant, ...] | None = None,
    tuned: "Found | None" = None,
) -> Plan:
    """Never reads lengths, which are all 1 while a graph is captured.

    Under a pin, or at another batch than its own, a tuned entry gives only the route.
    """
    if batch < 1:
        raise ValueError(f"batch must be at least 1, not {batch}")
    variants = variants or variants_for(gpu.architecture, layer.heads, pins.block_h, layer.layout)
    route = choose_route(gpu, layer, batch, pins.force_ours, tuned)
    if tuned is None or tuned.entry.batch != batch or pins.override_tables:
        return Plan(gpu, cheapest_grid(gpu, layer, batch, pins, variants), pins, route)
    entry = cast("Entry", tuned.entry)
    (variant,) = (variant for variant in variants if variant.name == entry.variant)
    ctas_per_sm = variant.footprint.ctas_per_sm(gpu.architecture)
    grid = Grid(variant, ctas_per_sm, layer, batch, entry.cut)
    return Plan(gpu, grid, pins, route, tuned.file)


@lru_cache(maxsize=8_192)
def cheapest_grid(
    gpu: Gpu, layer: Layer, batch: int, pins: Pins, variants: tuple[Variant, ...],
    alone: bool = False,
) -> Grid:  # fmt: skip
    """A call `alone` shares no schedule with other layers, and has no counters for one launch."""
    grids = candidate_grids(gpu, layer, batch, variants, pins)
    usable = (grid for grid in grids if not (alone and grid.cut.one_launch))
    return min(usable, key=lambda grid: expected_us(gpu, grid, alone))


def cost_of_pins(gpu: Gpu, layer: Layer, batch: int, pins: Pins) -> float:
    """The predicted time with the pins, over the time with the model's own choice."""
    pinned, free = (
        expected_us(gpu, plan_sparse(gpu, layer, batch, each).grid)
        for each in (pins, Pins(ctas_per_sm=pins.ctas_per_sm))
    )
    return pinned / free
