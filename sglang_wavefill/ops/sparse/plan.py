"""Plans a sparse layer kind and batch: routes it, lists its launches and chooses one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import NO_OVERRIDES, Overrides
from sglang_wavefill.planner.plan import (
    MAX_PARTITIONS,
    SCRATCH_BYTES,
    SEGMENT_BYTES,
    Route,
    TunedLookup,
    decide_route,
)
from sglang_wavefill.planner.waves import Waves, ceil_div, waves

from .config import MAX_NSPLIT, KernelConfig, LaunchConfig, SplitConfig, configs_for
from .cost import Cost, estimate_cost, expected_us
from .spec import TYPICAL, SparseSpec

# For up to so many heads, each layer kind keeps up with SGLang's default on an H100 until this
# batch, and a kind not named always does. A race overrules it. A test holds it to the timings.
_SM90_WINS_UP_TO: dict[int, dict[str, int]] = {
    16: {},
    32: {"dsa_bf16": 112},
    64: {"swa": 136, "c128": 64, "dsa": 96, "dsa_bf16": 8},
    128: {"swa": 32, "c4": 16, "c128": 32, "dsa": 4, "dsa_bf16": 4},
}

SMALLEST_TILE = 32
# Splits that fill more waves than this only add starts and merges.
MAX_SPLIT_WAVES = 5
# One CTA merges a request's segments two at a time, so with many a second launch always wins.
MAX_FUSED_MERGE_SPLITS = 10
RESERVE_SPLITS = (2, 4, 8, 16, 32, 64)

CAPPED_NOTE = ", pin capped by the keys or the scratch"


def choose_route(
    gpu: Gpu,
    spec: SparseSpec,
    batch: int,
    force_ours: bool = False,
    tuned_tables: TunedLookup | None = None,
) -> Route:
    """Decide between ours and stock: by the override, a race, or what we measured ourselves."""
    return decide_route(gpu, spec, batch, _on_an_h100(spec, batch), force_ours, tuned_tables)


def _on_an_h100(spec: SparseSpec, batch: int) -> Route:
    measured_heads = min(heads for heads in _SM90_WINS_UP_TO if heads >= spec.heads)
    bf16 = spec.layout == "dsa_bf16"
    kind, stock = ("dsa_bf16", "FlashAttention 3") if bf16 else (spec.as_measured.kind, "FlashMLA")
    if batch > (limit := _SM90_WINS_UP_TO[measured_heads].get(kind, batch)):
        return Route(False, f"{stock} can be faster past batch {limit}")
    return Route(True, f"faster than {stock} on an H100")


def candidate_launches(
    gpu: Gpu,
    spec: SparseSpec,
    batch: int,
    configs: Sequence[KernelConfig],
    overrides: Overrides = NO_OVERRIDES,
) -> Iterator[LaunchConfig]:
    """Yield every legal launch that is worth comparing, for each of the configs."""
    for config in configs:
        ctas_per_sm = overrides.ctas_per_sm or config.resource_usage.ctas_per_sm(gpu.architecture)
        unsplit = LaunchConfig(config, ctas_per_sm, spec, batch, SplitConfig())
        if forced := overrides.nsplit_for(unsplit.ctas):
            splits = [SplitConfig(min(forced, _max_forced_splits(spec, batch)))]
        else:
            families = (_uniform(gpu, unsplit), _tails(gpu, unsplit), _balanced(gpu, unsplit))
            splits = list(dict.fromkeys(split for family in families for split in family))
        for split in splits:
            if (launch := replace(unsplit, split=split)).is_legal:
                yield launch
                if split.parts or 1 < split.nsplit <= MAX_FUSED_MERGE_SPLITS:
                    yield replace(launch, split=replace(split, one_launch=True))


def _max_forced_splits(spec: SparseSpec, batch: int) -> int:
    """Return the largest NSPLIT override that the index lists and the scratch allow."""
    fit = SCRATCH_BYTES // (batch * spec.heads * SEGMENT_BYTES)
    return max(min(ceil_div(spec.max_keys, SMALLEST_TILE), fit, MAX_NSPLIT), 1)


def _uniform(gpu: Gpu, launch: LaunchConfig) -> Iterator[SplitConfig]:
    """Yield the splits that divide every request the same number of ways."""
    waves_hold = gpu.sms * launch.ctas_per_sm / launch.ctas
    yield from (
        SplitConfig(n) for n in _even_splits(launch) if n <= max(MAX_SPLIT_WAVES * waves_hold, 2)
    )
    # Where requests can outgrow the typical one, a launch may keep spare splits for them.
    for nsplit in (n for n in RESERVE_SPLITS if _can_grow(launch) and n <= 2 * waves_hold):
        yield from (
            SplitConfig(nsplit, n)
            for n in _min_tiles_choices(launch)
            if n * nsplit > _tiles(launch)
        )


def _tails(gpu: Gpu, launch: LaunchConfig) -> Iterator[SplitConfig]:
    """Yield the splits that divide only the few requests left over after whole waves."""
    waves = _partitions_in_waves(gpu, launch)
    for wave in waves:
        left_over = launch.batch % wave
        for nsplit in _even_splits(launch)[1:]:
            if launch.batch > wave and 0 < left_over * nsplit <= waves[-1]:
                yield SplitConfig(nsplit, whole=launch.batch - left_over)


def _balanced(gpu: Gpu, launch: LaunchConfig) -> Iterator[SplitConfig]:
    """Yield the splits that divide the whole batch into one wave of equal partitions."""
    for wave in _partitions_in_waves(gpu, launch):
        partitions = min(wave, MAX_PARTITIONS)
        yield SplitConfig(parts=partitions)
        for min_tiles in _min_tiles_choices(launch) if _can_grow(launch) else ():
            # With more tiles than this, the minimum would change nothing.
            if launch.batch * _tiles(launch) < partitions * min_tiles:
                yield SplitConfig(tiles_per_split=min_tiles, parts=partitions)


def _partitions_in_waves(gpu: Gpu, launch: LaunchConfig) -> list[int]:
    """Return the partitions in a full wave, with one CTA per SM and with as many as fit."""
    return sorted({max(gpu.sms * n // launch.head_tiles, 1) for n in (1, launch.ctas_per_sm)})


def _even_splits(launch: LaunchConfig) -> list[int]:
    """Return the smallest NSPLIT that gives each size of split, at the typical context."""
    tiles = _tiles(launch)
    return sorted({ceil_div(tiles, ceil_div(tiles, n)) for n in range(1, min(tiles, 64) + 1)})


def _min_tiles_choices(launch: LaunchConfig) -> list[int]:
    return sorted({ceil_div(_tiles(launch), segments) for segments in (1, 2, 3, 6)})


def _tiles(launch: LaunchConfig) -> int:
    """Return the tiles of one request at the typical context."""
    return launch.config.tiles(launch.spec.lengths_at(TYPICAL).keys)


def _can_grow(launch: LaunchConfig) -> bool:
    return launch.config.tiles(launch.spec.max_keys) > _tiles(launch)


@dataclass(frozen=True)
class SparsePlan:
    """A sparse layer's launch and route at one batch size."""

    gpu: Gpu
    launch: LaunchConfig
    overrides: Overrides
    route: Route
    tuned_table: str | None = None
    """The file that the launch came from, or `None` if the cost model chose it."""
    tokens: int = 1
    """Rows of the batch that each request has. Only `as_json` and `as_row` count in requests."""

    @property
    def spec(self) -> SparseSpec:
        return self.launch.spec

    @property
    def label(self) -> str:
        return self.spec.kind

    @property
    def nsplit(self) -> int:
        return self.launch.nsplit

    @property
    def batch(self) -> int:
        return self.launch.batch

    @property
    def target_ctas(self) -> int:
        return self.overrides.target_or(self.launch.ctas)

    @property
    def override_capped(self) -> bool:
        """Whether the overrides ask for more splits than the index lists or the scratch allow."""
        return self.launch.nsplit < (
            self.overrides.nsplit_for(self.batch * self.launch.head_tiles) or 0
        )

    @property
    def waves(self) -> Waves:
        return waves(self.launch.ctas, self.gpu.sms, self.launch.ctas_per_sm)

    @property
    def cost(self) -> Cost:
        """The predicted times at the typical context."""
        return estimate_cost(self.gpu, self.launch, self.spec.lengths_at(TYPICAL))

    def summary(self) -> str:
        launch = self.launch
        if not self.route.ours:
            return f"{launch.spec.kind} stock ({self.route.reason})"
        counts = {"whole": launch.split.whole, "parts": launch.split.parts}
        how = f"{launch}" + "".join(f" {name}={n}" for name, n in counts.items() if n)
        return (
            f"{launch.spec.kind} NSPLIT={launch.nsplit} TARGET_CTAS={self.target_ctas} "
            f"BLOCK_H={launch.config.block_h} waves={self.waves.count} "
            f"({self.waves.utilization:.0%} full){CAPPED_NOTE if self.override_capped else ''} "
            f"[{how}, {'tuned' if self.tuned_table else 'not tuned'}]"
        )

    def explain(self) -> str:
        launch, split, cost = self.launch, self.launch.split, self.cost
        work = f"{launch.batch - split.whole} requests x {split.nsplit} split(s)"
        work = f"({split.whole} whole requests + {work})" if split.whole else work
        work = f"{split.parts} balanced parts" if split.parts else work
        return (
            f"{work} x {launch.head_tiles} head tile(s) = "
            f"{launch.ctas} CTAs of {launch.config.name}, "
            f"which fill {self.waves.utilization:.0%} of {self.waves.count} wave(s) of "
            f"{self.gpu.sms} SMs x {launch.ctas_per_sm}. At {TYPICAL.usual} tokens of context "
            f"{cost.working_ctas} have work, for a predicted {cost.total_us:.1f} us: SMs "
            f"{cost.waves_us:.1f} overlapping memory {cost.memory_us:.1f}, then merge "
            f"{cost.merge_us:.1f}{' in the same launch' if split.one_launch else ''}. "
            f"Chosen by {self.tuned_table or 'the cost model'}. "
            f"Runs on {'our kernels' if self.route.ours else 'stock'}: {self.route.reason}."
        )

    def as_json(self) -> dict[str, object]:
        launch, cost = self.launch, self.cost
        return {
            "layer": self.spec.kind,
            "layout": self.spec.layout,
            "batch": self.batch // self.tokens,
            "tokens": self.tokens,
            "heads": self.spec.heads,
            "variant": launch.config.name,
            "block_h": launch.config.block_h,
            **vars(launch.split),
            "nsplit": self.nsplit,
            "target_ctas": self.target_ctas,
            "pin_capped": self.override_capped,
            "ctas": launch.ctas,
            "working_ctas": cost.working_ctas,
            "sms": self.gpu.sms,
            "ctas_per_sm": launch.ctas_per_sm,
            "waves": self.waves.count,
            "utilization": self.waves.utilization,
            "scratch_bytes": launch.scratch_bytes,
            "predicted_us": round(cost.total_us, 2),
            "table": self.tuned_table,
            "route": self.route.name,
            "reason": self.route.reason,
            "awaits_race": self.route.awaits_race,
            "explanation": self.explain(),
        }

    def as_row(self) -> dict[str, object]:
        launch, cost = self.launch, self.cost
        return {
            "layer": self.spec.kind,
            "batch": self.batch // self.tokens,
            "BLOCK_H": launch.config.block_h,
            "NSPLIT": f"{self.nsplit} (capped)" if self.override_capped else self.nsplit,
            "TARGET_CTAS": self.target_ctas,
            "CTAs": launch.ctas,
            "working": cost.working_ctas,
            "per SM": launch.ctas_per_sm,
            "waves": self.waves.count,
            "full": f"{self.waves.utilization:.0%}",
            "us": f"{cost.total_us:.1f}",
            "launch": launch,
            "tuned": "yes" if self.tuned_table else "no",
            "runs on": self.route.name + "?" * self.route.awaits_race,
        }


def plan_sparse(
    gpu: Gpu,
    spec: SparseSpec,
    batch: int,
    overrides: Overrides = NO_OVERRIDES,
    configs: tuple[KernelConfig, ...] | None = None,
    tuned_tables: TunedLookup | None = None,
) -> SparsePlan:
    """Choose the launch and the route for a spec and batch size.

    It never reads lengths, which are all 1 while a graph is captured. Under an override, or at
    another batch than its own, a tuned entry gives only the route.
    """
    if batch < 1:
        raise ValueError(f"batch must be at least 1, not {batch}")
    configs = configs or configs_for(gpu.architecture, spec.heads, overrides.block_h, spec.layout)
    route = choose_route(gpu, spec, batch, overrides.force_ours, tuned_tables)
    choice = tuned_tables.find(spec, batch) if tuned_tables else None
    if choice is None or choice.entry.batch != batch or overrides.override_tables:
        return SparsePlan(
            gpu, cheapest_launch(gpu, spec, batch, overrides, configs), overrides, route
        )
    entry = choice.entry
    (config,) = (config for config in configs if config.name == entry.variant)
    ctas_per_sm = config.resource_usage.ctas_per_sm(gpu.architecture)
    launch = LaunchConfig(config, ctas_per_sm, spec, batch, entry.cut)
    return SparsePlan(gpu, launch, overrides, route, choice.file)


@lru_cache(maxsize=8_192)
def cheapest_launch(
    gpu: Gpu, spec: SparseSpec, batch: int, overrides: Overrides,
    configs: tuple[KernelConfig, ...], alone: bool = False,
) -> LaunchConfig:  # fmt: skip
    """Return the candidate launch with the lowest predicted time.

    A call `alone` shares no schedule with other layers, and has no counters for a fused merge.
    """
    launches = candidate_launches(gpu, spec, batch, configs, overrides)
    usable = (launch for launch in launches if not (alone and launch.split.one_launch))
    return min(usable, key=lambda launch: expected_us(gpu, launch, alone))


def cost_of_overrides(gpu: Gpu, spec: SparseSpec, batch: int, overrides: Overrides) -> float:
    """Return the predicted time under the overrides, over that of the planner's own choice."""
    forced, free = (
        expected_us(gpu, plan_sparse(gpu, spec, batch, each).launch)
        for each in (overrides, Overrides(ctas_per_sm=overrides.ctas_per_sm))
    )
    return forced / free
