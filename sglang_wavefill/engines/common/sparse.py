"""What a sparse backend needs in any engine: its start-up, and each layer's plan and launch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import warn_once
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.config import MAX_BALANCED_BATCH
from sglang_wavefill.ops.sparse.decoder import SparseDecoder, SparseMetadata
from sglang_wavefill.ops.sparse.kernels.scheduler import schedule_size
from sglang_wavefill.ops.sparse.plan import SparsePlan, choose_route, cost_of_overrides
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
from sglang_wavefill.race.base import Race
from sglang_wavefill.race.indexer import IndexerRace
from sglang_wavefill.race.sparse import SparseRace
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables

from .fallback import note_stock_indexer
from .hooks import missing_hook
from .indexer import IndexerRunner
from .indexer_agreement import announce_indexer, decline_indexer
from .indexer_routes import KeepStockIndexer, require_indexer_route
from .predict_sparse import cannot_race
from .report import BackendInfo, PlanLog, StepShape
from .tables import open_tables

ENGINE_NAMES = {"sglang": "SGLang", "vllm": "vLLM"}


def require_bf16(dtype: torch.dtype) -> None:
    if dtype != torch.bfloat16:
        raise Unsupported(f"the model runs in {dtype}, not bfloat16")


def require_served_heads(heads: int) -> None:
    if heads > MAX_HEADS:
        raise Unsupported(f"{heads} heads per rank is past the limit of {MAX_HEADS}")


def require_served_ratios(ratios: set[int]) -> None:
    if others := ratios - set(LAYER_KINDS):
        raise Unsupported(f"layers with compress ratio {sorted(others)} are not served")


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


class SparseLayers(NamedTuple):
    """A rank's attention layers, as its engine holds them."""

    description: str
    specs: Sequence[SparseSpec]
    page_sizes: Sequence[int]
    races: Sequence[SparseRace]


class SparseRunners(NamedTuple):
    """A sparse model's checked kernels, their description, and the tables that route them."""

    attention: SparseLayerRunner
    indexer: IndexerRunner | None
    backend_info: BackendInfo
    tuned_tables: TunedTables


def start_sparse(
    layers: SparseLayers, find_indexers: Callable[[], Sequence[IndexerRace]], device: torch.device,
    settings: Settings, other_races: Callable[[Gpu], Sequence[Race]] = lambda _: (),
) -> SparseRunners:  # fmt: skip
    """Race, build and check a model's attention and its indexer, whose races `find_indexers` gives.

    Raises `Unsupported` if attention fails its check. Under STRICT a fault in the indexer does too.
    """
    tokens, runners = layers.races[0].tokens, None
    announce_indexer(tokens)
    try:
        runners = _start(layers, find_indexers, device, settings, other_races)
        return runners
    finally:
        if not (runners and runners.indexer):
            decline_indexer(tokens)


def _start(
    layers: SparseLayers, find_indexers: Callable[[], Sequence[IndexerRace]], device: torch.device,
    settings: Settings, other_races: Callable[[Gpu], Sequence[Race]],
) -> SparseRunners:  # fmt: skip
    description, specs, page_sizes, races = layers
    gpu, overrides = describe_gpu(device, settings.sm_count), settings.overrides
    log, obstacles = PlanLog(spec.kind for spec in specs), list[str]()

    @contextmanager
    def or_stock_indexer() -> Iterator[None]:
        try:
            yield
        except (Unsupported, ImportError, AttributeError) as error:
            if settings.strict and not isinstance(error, KeepStockIndexer):
                raise
            known, engine = isinstance(error, Unsupported), ENGINE_NAMES[races[0].engine]
            obstacles.append(str(error) if known else missing_hook(engine, error))

    indexer_races: Sequence[IndexerRace] = ()
    with or_stock_indexer():
        indexer_races = find_indexers()
    tuned_tables = open_tables([*races, *indexer_races, *other_races(gpu)], gpu, device, settings)
    attention = SparseLayerRunner(specs, device, gpu, overrides, tuned_tables, page_sizes, log)
    if not races[0].batches and not overrides.force_ours:
        warn_once(cannot_race(races[0]))
    if reason := _why_all_stock(gpu, specs, overrides.force_ours, tuned_tables):
        warn_once(f"every attention layer is routed to stock on {gpu}: {reason}")
        description += " (routed to stock)"

    # The ranks agree on the indexer last, when nothing is left that could send one back to stock.
    indexer, indexers = None, [race.spec for race in indexer_races]
    if indexers:
        with or_stock_indexer():
            require_indexer_route(gpu, indexer_races, overrides.force_ours, tuned_tables)
            indexer = IndexerRunner(
                indexers, device, gpu, overrides, tuned_tables, races[0].tokens, log
            )
    scoring = indexer.describe() if indexer else None
    for obstacle in obstacles:
        note_stock_indexer(obstacle)
        scoring = f"stock indexer ({obstacle})"
    tunable: list[SparseSpec | IndexerSpec] = [*specs, *(indexers if indexer else ())]
    tables = tuned_tables.describe(tunable, overrides)
    backend_info = BackendInfo(description, specs, cost_of_overrides, tables, scoring)
    return SparseRunners(attention, indexer, backend_info, tuned_tables)


def _why_all_stock(
    gpu: Gpu, specs: Sequence[SparseSpec], force_ours: bool, tuned_tables: TunedTables
) -> str | None:
    """Return the first layer's reason if no layer is ours at any batch, or else `None`."""
    routes = (
        choose_route(gpu, spec, batch, force_ours, tuned_tables)
        for spec in specs
        for batch in (1, *tuned_tables.by_batch)
    )
    first = next(routes)
    return None if first.ours or any(route.ours for route in routes) else first.reason
