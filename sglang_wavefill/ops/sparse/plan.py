"""Plans a sparse layer kind and batch: routes it, lists its launches and chooses one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import NO_OVERRIDES, Overrides
from sglang_wavefill.planner.plan import (
    FORCED,
    MAX_PARTS,
    PIECE_BYTES,
    SCRATCH_BYTES,
    Route,
    TunedChoice,
    TunedLookup,
    is_measured,
    tuned_route,
)
from sglang_wavefill.planner.waves import Waves, ceil_div, waves

from .config import MAX_NSPLIT, KernelConfig, LaunchConfig, SplitConfig, variants_for
from .cost import Cost, estimate_cost, expected_us
from .spec import TYPICAL, SparseSpec

UNMEASURED_STOCK_HEADS = 32
# Where no tuned table says: for up to so many heads, the batch up to which each layer kind keeps up
# with SGLang's default on an H100. A kind not named always does. The figures are in docs/data.
_SM90_WINS_UP_TO: dict[int, dict[str, int]] = {
    16: {},
    32: {"dsa_bf16": 112},
    64: {"swa": 136, "c128": 64, "dsa": 96, "dsa_bf16": 8},
    128: {"swa": 32, "c4": 16, "c128": 32, "dsa": 4, "dsa_bf16": 4},
}


def choose_route(
    gpu: Gpu,
    layer: SparseSpec,
    batch: int,
    force_ours: bool = False,
    tuned: TunedChoice | None = None,
) -> Route:
    if force_ours:
        return FORCED
    if route := tuned_route(tuned, batch):
        return route
    if not is_measured(gpu):
        if layer.heads >= UNMEASURED_STOCK_HEADS:
            return Route(False, f"unmeasured GPU, and {UNMEASURED_STOCK_HEADS} heads or more")
        return Route(True, f"unmeasured GPU, and under {UNMEASURED_STOCK_HEADS} heads")
    measured_heads = min(heads for heads in _SM90_WINS_UP_TO if heads >= layer.heads)
    bf16 = layer.layout == "dsa_bf16"
    kind, stock = ("dsa_bf16", "FlashAttention 3") if bf16 else (layer.kind, "FlashMLA")
    if batch > (limit := _SM90_WINS_UP_TO[measured_heads].get(kind, batch)):
        return Route(False, f"{stock} can be faster past batch {limit}")
    return Route(True, f"faster than {stock} on an H100")


def require_some_route(
    gpu: Gpu, layers: Iterable[SparseSpec], force_ours: bool, tuned_tables: TunedLookup
) -> None:
    """A server on which nothing would be ours keeps the stock backend."""
    routes = [
        choose_route(gpu, layer, batch, force_ours, tuned_tables.find(layer, batch))
        for layer in layers
        for batch in (1, *tuned_tables.by_batch)
    ]
    if not any(route.ours for route in routes):
        raise Unsupported(
            f"every layer is routed to stock on {gpu}: {routes[0].reason}. "
            f"`wavefill tune` races ours against it, and {FORCED.reason} insists on ours"
        )


SMALLEST_TILE = 32
# More splits than this only add starts and merges.
MAX_SPLIT_WAVES = 5
# One CTA merges a request's pieces two at a time, so with many a second launch always wins.
MAX_JOINED_SPLITS = 10
RESERVES = (2, 4, 8, 16, 32, 64)


def candidate_grids(
    gpu: Gpu,
    layer: SparseSpec,
    batch: int,
    variants: Sequence[KernelConfig],
    overrides: Overrides = NO_OVERRIDES,
) -> Iterator[LaunchConfig]:
    for variant in variants:
        ctas_per_sm = overrides.ctas_per_sm or variant.resource_usage.ctas_per_sm(gpu.architecture)
        unsplit = LaunchConfig(variant, ctas_per_sm, layer, batch, SplitConfig())
        if pinned := overrides.nsplit_for(unsplit.ctas):
            cuts = [SplitConfig(min(pinned, _most_pinned_splits(layer, batch)))]
        else:
            families = (_uniform(gpu, unsplit), _tails(gpu, unsplit), _balanced(gpu, unsplit))
            cuts = list(dict.fromkeys(cut for family in families for cut in family))
        for cut in cuts:
            if (grid := replace(unsplit, cut=cut)).is_legal:
                yield grid
                if cut.parts or 1 < cut.nsplit <= MAX_JOINED_SPLITS:
                    yield replace(grid, cut=replace(cut, one_launch=True))


def _most_pinned_splits(layer: SparseSpec, batch: int) -> int:
    fit = SCRATCH_BYTES // (batch * layer.heads * PIECE_BYTES)
    return max(min(ceil_div(layer.most_keys, SMALLEST_TILE), fit, MAX_NSPLIT), 1)


def _uniform(gpu: Gpu, grid: LaunchConfig) -> Iterator[SplitConfig]:
    waves_hold = gpu.sms * grid.ctas_per_sm / grid.ctas
    yield from (
        SplitConfig(n) for n in _even_splits(grid) if n <= max(MAX_SPLIT_WAVES * waves_hold, 2)
    )
    # Where requests can outgrow the typical one, it may leave splits in reserve for them.
    for nsplit in (n for n in RESERVES if _can_grow(grid) and n <= 2 * waves_hold):
        yield from (SplitConfig(nsplit, n) for n in _least_tiles(grid) if n * nsplit > _tiles(grid))


def _tails(gpu: Gpu, grid: LaunchConfig) -> Iterator[SplitConfig]:
    """Just past a wave, only the few requests that are left over need be split."""
    waves = _parts_in_waves(gpu, grid)
    for wave in waves:
        left_over = grid.batch % wave
        for nsplit in _even_splits(grid)[1:]:
            if grid.batch > wave and 0 < left_over * nsplit <= waves[-1]:
                yield SplitConfig(nsplit, whole=grid.batch - left_over)


def _balanced(gpu: Gpu, grid: LaunchConfig) -> Iterator[SplitConfig]:
    for wave in _parts_in_waves(gpu, grid):
        parts = min(wave, MAX_PARTS)
        yield SplitConfig(parts=parts)
        for least in _least_tiles(grid) if _can_grow(grid) else ():
            if grid.batch * _tiles(grid) < parts * least:  # Otherwise it would change nothing.
                yield SplitConfig(tiles_per_split=least, parts=parts)


def _parts_in_waves(gpu: Gpu, grid: LaunchConfig) -> list[int]:
    """With one CTA on each SM, and with as many as fit."""
    return sorted({max(gpu.sms * n // grid.head_tiles, 1) for n in (1, grid.ctas_per_sm)})


def _even_splits(grid: LaunchConfig) -> list[int]:
    """The least NSPLIT that gives each size of split."""
    tiles = _tiles(grid)
    return sorted({ceil_div(tiles, ceil_div(tiles, n)) for n in range(1, min(tiles, 64) + 1)})


def _least_tiles(grid: LaunchConfig) -> list[int]:
    return sorted({ceil_div(_tiles(grid), pieces) for pieces in (1, 2, 3, 6)})


def _tiles(grid: LaunchConfig) -> int:
    return grid.variant.tiles(grid.layer.lengths_at(TYPICAL).keys)


def _can_grow(grid: LaunchConfig) -> bool:
    return grid.variant.tiles(grid.layer.most_keys) > _tiles(grid)


CAPPED_NOTE = ", pin capped by the keys or the scratch"


@dataclass(frozen=True)
class Plan:
    gpu: Gpu
    grid: LaunchConfig
    overrides: Overrides
    route: Route
    table: str | None = None
    """The tuned table that the grid came from."""

    @property
    def batch(self) -> int:
        return self.grid.batch

    @property
    def target_ctas(self) -> int:
        return self.overrides.target_or(self.grid.ctas)

    @property
    def pin_capped(self) -> bool:
        """The pins ask for more splits than the index lists or the scratch can hold."""
        return self.grid.nsplit < (
            self.overrides.nsplit_for(self.batch * self.grid.head_tiles) or 0
        )

    @property
    def waves(self) -> Waves:
        return waves(self.grid.ctas, self.gpu.sms, self.grid.ctas_per_sm)

    @property
    def cost(self) -> Cost:
        """At the typical context."""
        return estimate_cost(self.gpu, self.grid, self.grid.layer.lengths_at(TYPICAL))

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
    layer: SparseSpec,
    batch: int,
    overrides: Overrides = NO_OVERRIDES,
    variants: tuple[KernelConfig, ...] | None = None,
    tuned: TunedChoice | None = None,
) -> Plan:
    """Never reads lengths, which are all 1 while a graph is captured.

    Under a pin, or at another batch than its own, a tuned entry gives only the route.
    """
    if batch < 1:
        raise ValueError(f"batch must be at least 1, not {batch}")
    variants = variants or variants_for(
        gpu.architecture, layer.heads, overrides.block_h, layer.layout
    )
    route = choose_route(gpu, layer, batch, overrides.force_ours, tuned)
    if tuned is None or tuned.entry.batch != batch or overrides.override_tables:
        return Plan(gpu, cheapest_grid(gpu, layer, batch, overrides, variants), overrides, route)
    entry = tuned.entry
    (variant,) = (variant for variant in variants if variant.name == entry.variant)
    ctas_per_sm = variant.resource_usage.ctas_per_sm(gpu.architecture)
    grid = LaunchConfig(variant, ctas_per_sm, layer, batch, entry.cut)
    return Plan(gpu, grid, overrides, route, tuned.file)


@lru_cache(maxsize=8_192)
def cheapest_grid(
    gpu: Gpu, layer: SparseSpec, batch: int, overrides: Overrides,
    variants: tuple[KernelConfig, ...], alone: bool = False,
) -> LaunchConfig:  # fmt: skip
    """A call `alone` shares no schedule with other layers, and has no counters for one launch."""
    grids = candidate_grids(gpu, layer, batch, variants, overrides)
    usable = (grid for grid in grids if not (alone and grid.cut.one_launch))
    return min(usable, key=lambda grid: expected_us(gpu, grid, alone))


def cost_of_overrides(gpu: Gpu, layer: SparseSpec, batch: int, overrides: Overrides) -> float:
    """The predicted time with the pins, over the time with the model's own choice."""
    pinned, free = (
        expected_us(gpu, plan_sparse(gpu, layer, batch, each).grid)
        for each in (overrides, Overrides(ctas_per_sm=overrides.ctas_per_sm))
    )
    return pinned / free
