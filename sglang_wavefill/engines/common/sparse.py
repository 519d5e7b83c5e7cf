"""What a sparse backend needs in any engine: its start-up, and each layer's plan and launch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import warn_once
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.config import MAX_BALANCED_BATCH
from sglang_wavefill.ops.sparse.decoder import SparseDecoder, SparseMetadata
from sglang_wavefill.ops.sparse.kernels.scheduler import schedule_size
from sglang_wavefill.ops.sparse.plan import SparsePlan, cost_of_overrides, require_some_route
from sglang_wavefill.ops.sparse.spec import (
    LAYER_KINDS,
    LOW_RATIO_KINDS,
    MAX_HEADS,
    TOP_K_RATIO,
    LowRatioSpec,
    SparseSpec,
)
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables, load_tables

from .fallback import note_stock_indexer
from .hooks import missing_hook
from .indexer import IndexerRunner
from .indexer_routes import INDEXER_ALONE, KeepStockIndexer
from .report import BackendInfo, PlanLog, StepShape, TablesInfo


def require_bf16(dtype: torch.dtype) -> None:
    if dtype != torch.bfloat16:
        raise Unsupported(f"the model runs in {dtype}, not bfloat16")


def require_served_heads(heads: int) -> None:
    if heads > MAX_HEADS:
        raise Unsupported(f"{heads} heads per rank is past the limit of {MAX_HEADS}")


def require_served_ratios(ratios: set[int]) -> None:
    if others := ratios - set(LAYER_KINDS):
        raise Unsupported(f"layers with compress ratio {sorted(others)} are not served")


def open_tables(gpu: Gpu, settings: Settings) -> TunedTables:
    """Load the tuned tables for this GPU, and warn once of each that is refused."""
    tuned_tables = load_tables(gpu, triton.__version__, settings.tuned_dir)
    for problem in tuned_tables.refused:
        warn_once(f"a tuned table is refused: {problem}")
    return tuned_tables


class SparseLayerRunner:
    """Runs a model's sparse layers on a checked decoder, and prepares each step as it meets it.

    Raises `Unsupported` if the kernels fail the start-up check.
    """

    def __init__(
        self, specs: Sequence[SparseSpec], device: torch.device, gpu: Gpu, overrides: Overrides,
        tuned_tables: TunedTables, page_sizes: Sequence[int], log: PlanLog,
    ) -> None:  # fmt: skip
        self.decoder = SparseDecoder(
            specs, device, gpu=gpu, overrides=overrides, tuned_tables=tuned_tables,
            page_sizes=page_sizes,
        )  # fmt: skip
        self.decoder.check([self.decoder.usual_key])
        self.specs, self._log = specs, log
        self._capacities = {spec.ratio: spec.capacity for spec in specs}
        # The kinds of layer alternate within a step, so each keeps a schedule of its own.
        self._schedules = {
            spec.ratio: torch.zeros(
                schedule_size(MAX_BALANCED_BATCH), dtype=torch.int32, device=device
            )
            for spec in specs
        }
        self._last_calls: dict[int, tuple[int, Any, SparseMetadata]] = {}

    def v4_spec(self, heads: int, ratio: int, caches: Sequence[SparseCache]) -> SparseSpec:
        """Return the spec of a V4 call, with its list's width capped at the model's capacity.

        Engines pad their lists past the context limit, to widths that no tuned table has.
        """
        if ratio in LOW_RATIO_KINDS:
            return LowRatioSpec.like(self.v4_spec(heads, TOP_K_RATIO, caches), ratio)
        return SparseSpec(
            heads, caches[0].width, min(caches[-1].width, self._capacities[ratio]), ratio
        )

    def plan(self, spec: SparseSpec, shape: StepShape) -> SparsePlan:
        """Return the plan for a step of this shape, and log it the first time."""
        plan = self.decoder.plan(shape.batch * shape.tokens, spec)
        self._log.note(shape, spec.kind, plan)
        return plan

    def run(
        self, plan: SparsePlan, layer_id: int, step: Any, q: Tensor,
        caches: Sequence[SparseCache], sinks: Tensor | None, sm_scale: float,
        q_rope: Tensor | None = None, out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Attend one layer. `step` is the engine's object for the step, such as its metadata."""
        meta = self._prepare_at_first_layer(plan, layer_id, step, caches)
        out = self.decoder.run(
            meta, q, caches, sm_scale=sm_scale, sinks=sinks, q_rope=q_rope, out=out
        )
        self._last_calls[plan.spec.ratio] = layer_id, step, meta
        return out

    def is_prepared(self, plan: SparsePlan, layer_id: int, step: Any) -> bool:
        """Return whether an earlier layer of this kind has already prepared this step.

        Layers run in order, so a later layer with the same `step` object is in the same pass.
        """
        if not (last_call := self._last_calls.get(plan.spec.ratio)):
            return False
        last_layer, last_step, meta = last_call
        return last_layer < layer_id and last_step is step and meta.plan is plan

    def _prepare_at_first_layer(
        self, plan: SparsePlan, layer_id: int, step: Any, caches: Sequence[SparseCache]
    ) -> SparseMetadata:
        """Return the step's metadata for this kind of layer, whose lengths are not ready sooner."""
        prepared = self.is_prepared(plan, layer_id, step)
        last_call = self._last_calls.pop(plan.spec.ratio, None)  # A call that fails leaves none.
        if prepared and last_call:
            return last_call[-1]
        return self.decoder.prepare(plan, caches, buffer=self._schedules[plan.spec.ratio])


class SparseRunners(NamedTuple):
    """A sparse model's checked kernels, and their description."""

    attention: SparseLayerRunner
    indexer: IndexerRunner | None
    backend_info: BackendInfo


def start_sparse(
    engine: str, description: str, specs: Sequence[SparseSpec], page_sizes: Sequence[int],
    find_indexers: Callable[[], Sequence[IndexerSpec]], device: torch.device, settings: Settings,
) -> SparseRunners:  # fmt: skip
    """Build and check a model's attention and its indexer, whose shapes `find_indexers` gives.

    Raises `Unsupported` if attention fails its check, or if neither it nor the indexer would be
    ours. STRICT is a promise about attention, which an indexer of ours does not keep.
    """
    gpu, overrides = describe_gpu(device, settings.sm_count), settings.overrides
    tuned_tables, log = open_tables(gpu, settings), PlanLog(spec.kind for spec in specs)

    indexer, obstacle = None, None
    try:
        if indexers := find_indexers():
            indexer = IndexerRunner(indexers, device, gpu, overrides, tuned_tables, log)
    except (Unsupported, ImportError, AttributeError) as error:
        if settings.strict and not isinstance(error, KeepStockIndexer):
            raise
        obstacle = str(error) if isinstance(error, Unsupported) else missing_hook(engine, error)
    try:
        require_some_route(gpu, specs, overrides.force_ours, tuned_tables)
    except Unsupported as error:
        if settings.strict or not indexer:
            raise
        warn_once(f"{INDEXER_ALONE}: {error}")
        description += " (routed to stock)"

    attention = SparseLayerRunner(specs, device, gpu, overrides, tuned_tables, page_sizes, log)
    if obstacle:
        note_stock_indexer(obstacle)
    scoring = indexer.describe() if indexer else obstacle and f"stock indexer ({obstacle})"
    tunable: list[SparseSpec | IndexerSpec] = [*specs, *(indexer.specs if indexer else ())]
    tables = TablesInfo(
        tuned_tables.describe(tunable, overrides), found=bool(tuned_tables.in_use(specs))
    )
    backend_info = BackendInfo(description, specs, cost_of_overrides, tables, scoring)
    return SparseRunners(attention, indexer, backend_info)
