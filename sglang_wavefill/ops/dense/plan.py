"""Plans a dense layer kind and batch: its persistent grid, and whether it is ours or stock."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from sglang_wavefill.planner.devices import SM90, Gpu
from sglang_wavefill.planner.overrides import NO_OVERRIDES, Overrides
from sglang_wavefill.planner.plan import (
    FORCED,
    MAX_PARTITIONS,
    SCRATCH_BYTES,
    TYPICAL_CONTEXT,
    Route,
    SchedulerConfig,
    TunedLookup,
    decide_route,
)
from sglang_wavefill.planner.waves import Waves, ceil_div, waves

from .config import KernelConfig, config_for, tall_change_keys
from .sharing.plan import SharingPlan, plan_sharing, scratch_rows, sharing_costs
from .spec import DenseSpec

OVERRIDDEN_SCRATCH_BYTES = 2 * SCRATCH_BYTES
# A partition with fewer keys costs more in the merge than it saves.
MIN_KEYS, MIN_TALL_KEYS = 32, 128
CHANGE_KEYS = 48
# MLA's partial results are large, so a second CTA on each SM pays only with a few requests.
MAX_MLA_SEGMENTS = 64
# The tall kernel's are larger still: one request is 1.5 times slower on 256 partitions than on 128.
FEW_TALL_PARTITIONS, TALL_SEGMENTS = 128, 8
SWAPPED_SEGMENTS = 32  # One CTA on an SM cannot widen FP8 as fast as it arrives.
FULL_ENOUGH = 0.9  # A wave counts as full with this share of its slots.

# Sweeps on an H100 gave a call's fixed time, a CTA's time for a key when memory does not bind,
# and the share of the nominal bandwidth that scattered rows reach.
START_US, KEY_US, ACHIEVED_BANDWIDTH = 4.0, 0.028, 0.89
# Each byte of a partial result is written and read back, at the end, when nothing else runs.
PARTIAL_WEIGHT = 2


@dataclass(frozen=True, kw_only=True)
class DensePlan(SchedulerConfig):
    """A dense layer's launch at one batch size: the scheduler's settings, and the kernel's."""

    gpu: Gpu
    spec: DenseSpec
    batch: int
    config: KernelConfig
    target_ctas: int
    """The TARGET_CTAS override if it is in force, or else `ctas`."""
    override_capped: bool
    """Whether the overrides ask for more partitions, or a larger head tile, than are allowed."""
    ctas_per_sm: int
    """The CTAs per SM that run the grid in one wave, or as many as fit if that is fewer."""
    sharing: SharingPlan | None = None
    """The launch for steps whose requests share prefixes, or `None` if none looks for them."""
    route: Route
    """Which kernel a server runs. A `DenseDecoder` itself runs any plan that it is given."""
    tuned_table: str | None = None
    """The table that gave the partitions, if one did."""

    @cached_property
    def unshared(self) -> "DensePlan":
        return replace(self, sharing=None)

    @property
    def label(self) -> str:
        return str(self.spec)

    @property
    def ctas(self) -> int:
        return self.partitions * _head_tiles(self.spec, self.config)

    @property
    def nsplit(self) -> int:
        """The partitions per request, rounded up. A long request takes them from short ones."""
        return ceil_div(self.partitions, self.batch)

    @property
    def waves(self) -> Waves:
        return waves(self.ctas, self.gpu.sms, self.ctas_per_sm)

    @property
    def scratch_bytes(self) -> int:
        shared_rows = self.sharing.scratch_rows if self.sharing else 0
        return max(2 * self.partitions, shared_rows) * self.spec.partial_bytes

    def summary(self) -> str:
        if not self.route.ours:
            return f"{self.spec} stock ({self.route.reason})"
        return (
            f"{self.spec} TARGET_CTAS={self.target_ctas} NSPLIT={self.nsplit} "
            f"BLOCK_H={self.config.block_h} waves={self.waves.count} "
            f"({self.waves.utilization:.0%} full){', pin capped' if self.override_capped else ''}"
            + (f", or {self.sharing.partitions} parts if requests share" if self.sharing else "")
            + (" [tuned]" if self.tuned_table else "")
        )

    def explain(self) -> str:
        return (
            f"The keys of {self.batch} requests are cut into {self.partitions} equal parts "
            f"at replay. With {self.ctas // self.partitions} head tile(s) that is {self.ctas} "
            f"CTAs, which fill {self.waves.utilization:.0%} of {self.waves.count} wave(s) of "
            f"{self.gpu.sms} SMs x {self.ctas_per_sm}."
        )

    def as_json(self) -> dict[str, object]:
        return {
            "layer": self.spec.kind,
            **vars(self.spec),
            "batch": self.batch,
            "nsplit": self.nsplit,
            "parts": self.partitions,
            "target_ctas": self.target_ctas,
            "pin_capped": self.override_capped,
            "ctas": self.ctas,
            "sms": self.gpu.sms,
            "ctas_per_sm": self.ctas_per_sm,
            "waves": self.waves.count,
            "utilization": self.waves.utilization,
            "scratch_bytes": self.scratch_bytes,
            "block_h": self.config.block_h,
            "predicted_us": round(predicted_us(self.gpu, self), 2),
            "route": self.route.name,
            "reason": self.route.reason,
            "awaits_race": self.route.awaits_race,
            "table": self.tuned_table,
            "explanation": self.explain(),
        }

    def as_row(self) -> dict[str, object]:
        return {
            "layer": self.spec.kind,
            "batch": self.batch,
            "BLOCK_H": self.config.block_h,
            "parts": f"{self.partitions} (capped)" if self.override_capped else self.partitions,
            "NSPLIT": self.nsplit,
            "TARGET_CTAS": self.target_ctas,
            "CTAs": self.ctas,
            "per SM": self.ctas_per_sm,
            "waves": self.waves.count,
            "full": f"{self.waves.utilization:.0%}",
            "us": f"{predicted_us(self.gpu, self):.1f}",
            "runs on": self.route.name + "?" * self.route.awaits_race,
        }


def plan_dense(
    gpu: Gpu, spec: DenseSpec, batch: int, overrides: Overrides = NO_OVERRIDES,
    tuned_tables: TunedLookup | None = None, stock_is_triton: bool = False,
) -> DensePlan:  # fmt: skip
    """Choose the route, the kernel's config and the partitions, for a spec and batch size.

    It never reads lengths, which are all 1 while a graph is captured. Tables can change, so a plan
    that comes from them is cached by the decoder, and not here.

    >>> from sglang_wavefill.planner.devices import GPUS
    >>> plan_dense(GPUS["h100"], DenseSpec(32, 8, 128, 128), batch=48).summary()
    '32/8x128 TARGET_CTAS=384 NSPLIT=1 BLOCK_H=8 waves=1 (97% full), or 33 parts if requests share'
    """
    if tuned_tables is None:
        return _cached_plan(gpu, spec, batch, overrides, None, stock_is_triton)
    return _plan(gpu, spec, batch, overrides, tuned_tables, stock_is_triton)


def _plan(
    gpu: Gpu, spec: DenseSpec, batch: int, overrides: Overrides,
    tuned_tables: TunedLookup | None, stock_is_triton: bool,
) -> DensePlan:  # fmt: skip
    if batch < 1:
        raise ValueError(f"batch must be at least 1, not {batch}")
    config = config_for(spec, gpu.architecture, overrides.block_h)
    head_tiles, limit = _head_tiles(spec, config), max_partitions(spec, overrides)
    resident = overrides.ctas_per_sm or config.resource_usage(spec).ctas_per_sm(gpu.architecture)
    forced = batch * (overrides.nsplit or 0) or ceil_div(overrides.target_ctas or 0, head_tiles)
    tuned = tuned_tables and not overrides.override_tables and tuned_tables.find(spec, batch)
    tuned_table, wanted = None, forced
    if tuned and tuned.entry.batch == batch:  # A neighbour's entry gives only its route.
        tuned_table, wanted = tuned.file, tuned.entry.parts
    partitions = min(wanted, limit) or _full_wave(
        gpu.sms, spec, batch, config, resident,
        min(limit, _useful_partitions(gpu, spec, batch, config)),
    )  # fmt: skip
    ctas = partitions * head_tiles
    costs = overrides.share_prefixes and sharing_costs(gpu, spec, overrides, tuned_tables)
    sharing = plan_sharing(gpu, spec, batch, costs) if costs else None
    if sharing and 2 * partitions > sharing.scratch_rows:  # Only an override asks for so many.
        sharing = None
    on_an_h100 = choose_dense_route(gpu, spec, stock_is_triton=stock_is_triton)
    return DensePlan(
        gpu=gpu,
        spec=spec,
        batch=batch,
        config=config,
        partitions=partitions,
        min_keys=1 if overrides.nsplit else MIN_TALL_KEYS if config.tall else MIN_KEYS,
        target_ctas=overrides.target_or(ctas),
        override_capped=partitions < forced or config.block_h < (overrides.block_h or 0),
        change_keys=tall_change_keys(config) if config.tall else CHANGE_KEYS,
        ctas_per_sm=overrides.ctas_per_sm or min(ceil_div(ctas, gpu.sms), resident),
        sharing=sharing,
        route=decide_route(gpu, spec, batch, on_an_h100, overrides.force_ours, tuned_tables),
        tuned_table=tuned_table,
    )


_cached_plan = lru_cache(maxsize=8_192)(_plan)


def max_partitions(spec: DenseSpec, overrides: Overrides) -> int:
    """Return the most partitions whose partial results fit in scratch."""
    limit = OVERRIDDEN_SCRATCH_BYTES if overrides.nsplit or overrides.target_ctas else SCRATCH_BYTES
    return min(MAX_PARTITIONS, limit // _partition_bytes(spec))


def scratch_bound(spec: DenseSpec, overrides: Overrides) -> int:
    """Return the bytes of scratch that suffice for any batch and any lengths."""
    shared_rows = scratch_rows(spec) * (overrides.share_prefixes and not spec.window)
    return max(2 * max_partitions(spec, overrides), shared_rows) * spec.partial_bytes


def predicted_us(gpu: Gpu, plan: DensePlan, keys: int | None = None) -> float:
    """Predict one layer's time, for `keys` in the whole batch or else at the typical context."""
    spec = plan.spec
    keys = keys or plan.batch * spec.keys_at(TYPICAL_CONTEXT)
    working = min(plan.partitions, max(ceil_div(keys, plan.min_keys), plan.batch))
    partial_bytes = 0 if plan.batch % working == 0 else working * _partition_bytes(spec) // 2
    bytes_per_us = gpu.gigabytes_per_second * 1e3 * ACHIEVED_BANDWIDTH
    memory_us = keys * spec.kv_heads * spec.key_bytes / bytes_per_us
    contention = plan.ctas_per_sm if spec.mla else 1  # MLA's warps fill an SM's arithmetic units.
    waves_us = plan.waves.count * contention * keys / working * KEY_US
    return START_US + max(memory_us, waves_us) + PARTIAL_WEIGHT * partial_bytes / bytes_per_us


def cost_of_overrides(gpu: Gpu, spec: DenseSpec, batch: int, overrides: Overrides) -> float:
    """Return the predicted time under the overrides, over that of the planner's own choice."""
    unpinned = replace(overrides, nsplit=None, target_ctas=None, block_h=None)
    free = plan_dense(gpu, spec, batch, unpinned)
    return predicted_us(gpu, plan_dense(gpu, spec, batch, overrides)) / predicted_us(gpu, free)


def _useful_partitions(gpu: Gpu, spec: DenseSpec, batch: int, config: KernelConfig) -> int:
    """Return the most partitions that gain more than their merge costs."""
    limit = MAX_PARTITIONS
    if spec.window:
        limit = min(limit, batch * ceil_div(spec.window, MIN_KEYS))
    if spec.mla:
        limit = min(limit, max(gpu.sms, batch * MAX_MLA_SEGMENTS))
    if config.tall:
        segments = SWAPPED_SEGMENTS if config.swapped else TALL_SEGMENTS
        limit = min(limit, max(FEW_TALL_PARTITIONS, batch * segments))
    return limit


def _full_wave(
    sms: int, spec: DenseSpec, batch: int, config: KernelConfig, resident: int, limit: int
) -> int:
    """Return the partition count of the smallest full wave that divides equal requests evenly.

    Failing that, it is that of the smallest wave. With whole partitions to a request no CTA changes
    request, and with whole requests to a partition nothing is merged.
    """
    head_tiles = _head_tiles(spec, config)
    fillable = max(int(MAX_PARTITIONS * head_tiles / (FULL_ENOUGH * sms)), 1)
    fewest = min(config.ctas_per_sm, resident, fillable)
    residencies = range(fewest, fewest + 1 if spec.mla else min(2 * fewest, resident) + 1)
    capacities = {ctas * sms: max(min(ctas * sms // head_tiles, limit), 1) for ctas in residencies}
    multiples = [(slots, capacity // batch * batch) for slots, capacity in capacities.items()]
    divisors = [
        (slots, batch // ceil_div(batch, capacity)) for slots, capacity in capacities.items()
    ]
    for slots, partitions in multiples + [pair for pair in divisors if batch % pair[1] == 0]:
        if partitions * head_tiles >= FULL_ENOUGH * slots:
            return partitions
    return capacities[fewest * sms]


def _head_tiles(spec: DenseSpec, config: KernelConfig) -> int:
    return spec.kv_heads * ceil_div(spec.queries, config.block_h)


def _partition_bytes(spec: DenseSpec) -> int:
    """Return a partition's scratch, which is for its first and its last segment."""
    return 2 * spec.partial_bytes


def choose_dense_route(
    gpu: Gpu, spec: DenseSpec, force_ours: bool = False, stock_is_triton: bool = False
) -> Route:
    """Return the route that our measurements on an H100 give a kind of layer, at any batch size.

    Past one head tile, each further one reads and multiplies every key again, and kernels that take
    more heads at once are faster.
    """
    if force_ours:
        return FORCED
    heads = f"{spec.group} query heads to a KV head"
    heads += f", for each of {spec.tokens} draft tokens" * (spec.tokens > 1)
    config = config_for(spec, gpu.architecture)
    fits = spec.queries <= config.block_h
    # On sm90 stock multiplies FP8 directly, but our unswapped tall kernel must widen it first.
    widens = gpu.architecture == SM90 and spec.fp8 and config.tall and not config.swapped
    if fits and not widens:
        return Route(True, f"only {heads}")
    if stock_is_triton:
        return Route(True, "faster than the Triton backend on an H100")
    if fits:
        return Route(False, f"with {heads}, we lose on large batches of an FP8 cache")
    return Route(False, f"with {heads}, we would read each key more than once")
