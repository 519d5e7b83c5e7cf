"""Plans the launch for steps that share prefixes, and the costs by which a step chooses it."""

from dataclasses import dataclass
from typing import NamedTuple

from sglang_wavefill.ops.dense.config import KernelConfig, tall_change_keys, tall_config
from sglang_wavefill.ops.dense.spec import DenseSpec, SharingSpec
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import (
    MAX_PARTITIONS,
    SCRATCH_BYTES,
    SchedulerConfig,
    TunedLookup,
    is_measured,
)

MIN_BATCH, MAX_BATCH = 2, 1_024
MAX_LEVELS = 6
MAX_SCRATCH_ROWS = 8_192
# A request may have a segment in every partition, and one more for each level.
MOST_PARTITIONS = MAX_PARTITIONS - MAX_LEVELS
MIN_STRETCH = 128
# A request's merge is slow past about 128 segments, and a partition's results are large.
FEW_PARTITIONS, SEGMENTS_PER_REQUEST, MIN_KEYS = 132, 8, 256

# These were fitted to an H200. A step that shares takes this much longer than its keys account for.
FIXED_US = 3.0
# The tall kernel widens FP8 for a whole head tile, so it gains less from the smaller cache.
TALL_COST, FP8_TALL_COST = 1.0, 1.5
# The narrow kernel finds a key in L2 when it reads it again.
REREAD_COST = 0.6
RACED_BATCH = 16  # The costs that are measured at this batch size serve all others.


class SharingCosts(NamedTuple):
    """The costs of a `SharingPlan`, which depend on the card."""

    tall_cost: float
    reread_cost: float
    fixed_cost: float


@dataclass(frozen=True, kw_only=True)
class SharingPlan(SchedulerConfig):
    """The tall kernel's launch for a step that shares. Costs are in first reads of a key."""

    config: KernelConfig
    members: int
    """The requests whose queries fill a head tile."""
    scratch_rows: int
    min_stretch: int = MIN_STRETCH
    tall_cost: float
    """For a key of a work item."""
    reread_cost: float
    """For a key that an unshared step reads again. It may still be in L2."""
    fixed_cost: float


def fitted_costs(gpu: Gpu, spec: DenseSpec) -> SharingCosts:
    key_us = spec.kv_heads * spec.key_bytes / (gpu.gigabytes_per_second * 1e3)
    return SharingCosts(FP8_TALL_COST if spec.fp8 else TALL_COST, REREAD_COST, FIXED_US / key_us)


def sharing_costs(
    gpu: Gpu, spec: DenseSpec, overrides: Overrides, tuned_tables: TunedLookup | None
) -> SharingCosts | None:
    """Return the costs by which a step decides to share, or `None` if no step is to share.

    A server, which has tables, shares only where that was measured to pay.
    """
    if tuned_tables is None:
        return fitted_costs(gpu, spec)
    if choice := tuned_tables.find(SharingSpec(spec), RACED_BATCH):
        entry = choice.entry
        costs = SharingCosts(entry.tall_cost, entry.reread_cost, entry.fixed_cost)
        return None if entry.use_stock else costs
    trusted = is_measured(gpu) or overrides.force_ours or tuned_tables.awaits_race
    return fitted_costs(gpu, spec) if trusted else None


def plan_sharing(
    gpu: Gpu, spec: DenseSpec, batch: int, costs: SharingCosts | None = None
) -> SharingPlan | None:
    """Return the plan, or `None` if no step of this size could gain by sharing."""
    config, rows = tall_config(spec, gpu.architecture), scratch_rows(spec)
    members = config.block_h // spec.queries
    # A window's lists begin at different tokens, so they have no common prefix.
    if spec.window or members < 2 or not MIN_BATCH <= batch <= min(MAX_BATCH, rows // 3):
        return None
    partitions = min(
        gpu.sms * config.ctas_per_sm // spec.kv_heads,
        max(FEW_PARTITIONS, batch * SEGMENTS_PER_REQUEST),
        MOST_PARTITIONS,
        # A third of scratch is for the partitions, and the rest for two stretches to a request.
        rows // 3 // min(members, batch),
    )
    return SharingPlan(
        config=config,
        members=members,
        scratch_rows=rows,
        partitions=max(partitions, 1),
        min_keys=MIN_KEYS,
        change_keys=tall_change_keys(config),
        **(costs or fitted_costs(gpu, spec))._asdict(),
    )


def scratch_rows(spec: DenseSpec) -> int:
    return min(SCRATCH_BYTES // spec.partial_bytes, MAX_SCRATCH_ROWS)
