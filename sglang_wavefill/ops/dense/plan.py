"""Plans a dense layer kind and batch: its persistent grid, and whether it is ours or stock."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import NO_OVERRIDES, Overrides
from sglang_wavefill.planner.plan import (
    FORCED,
    HOW_TO_FORCE,
    MAX_PARTS,
    SCRATCH_BYTES,
    STATISTICS_BYTES,
    TYPICAL_CONTEXT,
    Route,
    is_measured,
)
from sglang_wavefill.planner.waves import ceil_div, waves

from .config import KernelConfig, tiling_for
from .spec import DenseSpec

PINNED_SCRATCH_BYTES = 2 * SCRATCH_BYTES
# A part with fewer keys costs more in the merge than it saves.
MIN_KEYS, MIN_WIDE_KEYS = 32, 128
CHANGE_KEYS = 48
# MLA's partial results are large, so a second CTA on each SM pays only with a few requests.
MAX_MLA_PIECES = 64
# The wide kernel's are larger still: one request takes half as long again on 256 parts as on 128.
FEW_WIDE_PARTS, WIDE_PIECES = 128, 8
FULL_ENOUGH = 0.9

# From sweeps on an H100: a call's fixed time, a CTA's time for a key when memory does not bind,
# and the share of the nominal bandwidth that scattered rows reach.
START_US, KEY_US, ACHIEVED_BANDWIDTH = 4.0, 0.028, 0.89
# Each byte of a partial result is written and read back, at the end, when nothing else runs.
PARTIAL_WEIGHT = 2


@dataclass(frozen=True)
class DensePlan:
    layer: DenseSpec
    batch: int
    tiling: KernelConfig
    parts: int
    """The batch's keys are cut into this many equal runs, each with a CTA for every head tile."""
    least_keys: int
    target_ctas: int
    """The pin, or else `ctas`."""
    pin_capped: bool
    sms: int
    ctas_per_sm: int
    """As many as the grid needs to run in one wave, or as fit."""

    @property
    def ctas(self) -> int:
        return self.parts * _head_tiles(self.layer, self.tiling)

    @property
    def nsplit(self) -> int:
        """Parts for each request, rounded up. A long one takes them from the short ones."""
        return ceil_div(self.parts, self.batch)

    @property
    def waves(self) -> int:
        return waves(self.ctas, self.sms, self.ctas_per_sm).count

    @property
    def utilization(self) -> float:
        return waves(self.ctas, self.sms, self.ctas_per_sm).utilization

    @property
    def scratch_bytes(self) -> int:
        return self.parts * _part_bytes(self.layer)

    def summary(self) -> str:
        return (
            f"{self.layer} TARGET_CTAS={self.target_ctas} NSPLIT={self.nsplit} "
            f"BLOCK_H={self.tiling.block_h} waves={self.waves} ({self.utilization:.0%} full)"
            f"{', pin capped' if self.pin_capped else ''}"
        )

    def explain(self) -> str:
        return (
            f"The keys of {self.batch} requests are cut into {self.parts} equal parts at replay. "
            f"With {self.ctas // self.parts} head tile(s) that is {self.ctas} CTAs, which fill "
            f"{self.utilization:.0%} of {self.waves} wave(s) of "
            f"{self.sms} SMs x {self.ctas_per_sm}."
        )


@lru_cache(maxsize=8_192)
def plan_dense(
    gpu: Gpu, layer: DenseSpec, batch: int, overrides: Overrides = NO_OVERRIDES
) -> DensePlan:
    """Never reads lengths, which are all 1 while a graph is captured.

    >>> from sglang_wavefill.planner.devices import GPUS
    >>> plan_dense(GPUS["h100"], DenseSpec(32, 8, 128, 128), batch=48).summary()
    '32/8x128 TARGET_CTAS=384 NSPLIT=1 BLOCK_H=8 waves=1 (97% full)'
    """
    if batch < 1:
        raise ValueError(f"batch must be at least 1, not {batch}")
    tiling = tiling_for(layer, gpu.architecture, overrides.block_h)
    head_tiles, most = _head_tiles(layer, tiling), most_parts(layer, overrides)
    resident = overrides.ctas_per_sm or tiling.resource_usage(layer).ctas_per_sm(gpu.architecture)
    pinned = (
        batch * overrides.nsplit
        if overrides.nsplit
        else ceil_div(overrides.target_ctas or 0, head_tiles)
    )
    if layer.window and not pinned:
        most = min(most, batch * ceil_div(layer.window, MIN_KEYS))
    if layer.mla and not pinned:
        most = min(most, max(gpu.sms, batch * MAX_MLA_PIECES))
    if tiling.wide and not pinned:
        most = min(most, max(FEW_WIDE_PARTS, batch * WIDE_PIECES))
    parts = min(pinned, most) or _full_wave(gpu.sms, layer, batch, tiling, resident, most)
    ctas = parts * head_tiles
    return DensePlan(
        layer=layer,
        batch=batch,
        tiling=tiling,
        parts=parts,
        least_keys=1 if overrides.nsplit else MIN_WIDE_KEYS if tiling.wide else MIN_KEYS,
        target_ctas=overrides.target_or(ctas),
        pin_capped=parts < pinned or tiling.block_h < (overrides.block_h or 0),
        sms=gpu.sms,
        ctas_per_sm=overrides.ctas_per_sm or min(ceil_div(ctas, gpu.sms), resident),
    )


def most_parts(layer: DenseSpec, overrides: Overrides) -> int:
    limit = PINNED_SCRATCH_BYTES if overrides.nsplit or overrides.target_ctas else SCRATCH_BYTES
    return min(MAX_PARTS, limit // _part_bytes(layer))


def scratch_bound(layer: DenseSpec, overrides: Overrides) -> int:
    """For any batch and any lengths."""
    return most_parts(layer, overrides) * _part_bytes(layer)


def predicted_us(gpu: Gpu, plan: DensePlan, keys: int | None = None) -> float:
    """For that many keys in the batch, or else for the typical context."""
    layer = plan.layer
    keys = keys or plan.batch * layer.keys_at(TYPICAL_CONTEXT)
    working = min(plan.parts, max(ceil_div(keys, plan.least_keys), plan.batch))
    partial_bytes = 0 if plan.batch % working == 0 else working * _part_bytes(layer) // 2
    bytes_per_us = gpu.gigabytes_per_second * 1e3 * ACHIEVED_BANDWIDTH
    memory_us = keys * layer.kv_heads * layer.key_bytes / bytes_per_us
    contention = plan.ctas_per_sm if layer.mla else 1  # MLA's warps fill an SM's arithmetic units.
    waves_us = plan.waves * contention * keys / working * KEY_US
    return START_US + max(memory_us, waves_us) + PARTIAL_WEIGHT * partial_bytes / bytes_per_us


def cost_of_overrides(gpu: Gpu, layer: DenseSpec, batch: int, overrides: Overrides) -> float:
    """The predicted time with the pins, over the time with the planner's own choice."""
    unpinned = plan_dense(gpu, layer, batch, Overrides(ctas_per_sm=overrides.ctas_per_sm))
    return predicted_us(gpu, plan_dense(gpu, layer, batch, overrides)) / predicted_us(gpu, unpinned)


def _full_wave(
    sms: int, layer: DenseSpec, batch: int, tiling: KernelConfig, resident: int, most: int
) -> int:
    """The parts of the smallest full wave that even lengths divide. Failing that, of the smallest.

    With whole parts to a request no CTA changes request, and with whole requests to a part
    nothing is merged.
    """
    head_tiles = _head_tiles(layer, tiling)
    fillable = max(int(MAX_PARTS * head_tiles / (FULL_ENOUGH * sms)), 1)
    fewest = min(tiling.ctas_per_sm, resident, fillable)
    crowds = range(fewest, fewest + 1 if layer.mla else min(2 * fewest, resident) + 1)
    rooms = {crowd * sms: max(min(crowd * sms // head_tiles, most), 1) for crowd in crowds}
    multiples = [(slots, room // batch * batch) for slots, room in rooms.items()]
    divisors = [(slots, batch // ceil_div(batch, room)) for slots, room in rooms.items()]
    for slots, parts in multiples + [pair for pair in divisors if batch % pair[1] == 0]:
        if parts * head_tiles >= FULL_ENOUGH * slots:
            return parts
    return rooms[fewest * sms]


def _head_tiles(layer: DenseSpec, tiling: KernelConfig) -> int:
    return layer.kv_heads * ceil_div(layer.queries, tiling.block_h)


def _part_bytes(layer: DenseSpec) -> int:
    """Two pieces, each a 16-bit row and its statistics for every head."""
    return 2 * layer.tokens * layer.heads * (2 * layer.v_dim + STATISTICS_BYTES)


def choose_dense_route(
    gpu: Gpu,
    layers: Iterable[DenseSpec],
    force_ours: bool = False,
    default_is_triton: bool = False,
) -> Route:
    """One choice for the whole model.

    Past one head tile, each further one reads and multiplies every key again, and kernels that take
    more heads at once are faster.
    """
    if force_ours:
        return FORCED
    widest = max(layers, key=lambda layer: layer.queries)
    heads = f"{widest.group} query heads to a KV head"
    heads += f", for each of {widest.tokens} draft tokens" * (widest.tokens > 1)
    if widest.queries <= tiling_for(widest, gpu.architecture).block_h:
        return Route(True, f"{'' if is_measured(gpu) else 'unmeasured GPU, and '}only {heads}")
    if default_is_triton:
        return Route(True, "faster than the Triton backend on an H100")
    if widest.tokens > 1:
        return Route(False, f"with {heads}, we would read each key more than once")
    return Route(False, f"with {heads}, FlashAttention 3 can be faster on an H100")


def require_dense_route(
    gpu: Gpu, layers: Iterable[DenseSpec], force_ours: bool, default_is_triton: bool
) -> Route:
    route = choose_dense_route(gpu, layers, force_ours, default_is_triton)
    if not route.ours:
        raise Unsupported(f"{route.reason}. {HOW_TO_FORCE}")
    return route
