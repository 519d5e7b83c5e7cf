"""What the V4 and DSA backends share: the shape of a step, the indexer's hook and start-up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.ragged_verify import ragged_verify_compact_enabled
from torch import Tensor

from sglang_wavefill.engines.common.fallback import fall_back_in_indexer, note_stock_indexer
from sglang_wavefill.engines.common.hooks import missing_hook
from sglang_wavefill.engines.common.report import BackendInfo, PlanLog, StepShape, TablesInfo
from sglang_wavefill.engines.common.sparse import (
    SparseLayerRunner,
    open_tables,
    require_bf16,
    require_served_heads,
)
from sglang_wavefill.engines.sglang.support import (
    INDEXER_ALONE,
    KeepStockIndexer,
    indexer_specs,
    require_indexer_route,
    spec_for_tokens,
)
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import warn_once
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.indexer.arguments import allocate_padded_logits
from sglang_wavefill.ops.indexer.scorer import IndexerScorer
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.plan import cost_of_overrides, require_some_route
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import indexer_overrides_warning
from sglang_wavefill.planner.plan import Route
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables


def with_rows(metadata: Tensor, rows: int) -> Tensor:
    """Truncate or zero-pad a metadata tensor to `rows` rows.

    Data-parallel padding can leave q with other rows than its metadata. Added ones are empty.
    """
    if len(metadata) >= rows:
        return metadata[:rows]
    return torch.cat([metadata, metadata.new_zeros(rows - len(metadata), *metadata.shape[1:])])


class StepTracker:
    """Works out each step's shape, and holds the log of the plans made for each shape."""

    def __init__(self, stock: Any, specs: Sequence[SparseSpec]) -> None:
        drafts = stock.speculative_num_draft_tokens
        self.verified_tokens: int = drafts if drafts and not ragged_verify_compact_enabled() else 1
        self.log = PlanLog(spec.kind for spec in specs)

    def shape(self, forward_batch: Any, rows: int) -> StepShape:
        """Return how the step's `rows` query rows divide among its requests."""
        verifies = forward_batch.forward_mode.is_target_verify()
        if verifies and rows == forward_batch.batch_size * self.verified_tokens:
            return StepShape(forward_batch.batch_size, self.verified_tokens)
        return StepShape(rows, 1)


class IndexerOperands(NamedTuple):
    """The indexer's inputs as the engine holds them. All but `pages` have a row per token."""

    q: Tensor
    pages: Tensor
    weights: Tensor
    lengths: Tensor
    page_table: Tensor
    columns: int


@dataclass(frozen=True)
class IndexerHookTarget:
    """The engine's scoring function, which it looks up at each call, and its argument reader."""

    module: ModuleType
    name: str
    operands: Callable[..., IndexerOperands]
    spec: IndexerSpec
    """The indexer's spec with one token per request."""

    def indexers(self, steps: StepTracker) -> list[IndexerSpec]:
        """Return the spec of the indexer for each shape of step that the server may run."""
        return indexer_specs(self.spec, steps.verified_tokens)


class IndexerHook:
    """Replaces the engine's scoring function with our kernel, in the steps that we serve."""

    def __init__(
        self,
        scorer: IndexerScorer,
        target: IndexerHookTarget,
        steps: StepTracker,
        settings: Settings,
    ) -> None:
        self.scorer, self._target, self._steps, self._settings = scorer, target, steps, settings
        self.indexers = target.indexers(steps)

    def describe(self) -> str:
        heads = self._target.spec.heads
        return f"indexer for {heads} heads, checked to {self.scorer.checked_error:.1e}"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, indexer: Callable[[], Any], forward_batch: Any) -> Any:
        """Call the engine's `indexer` with our kernel as its scoring function.

        Prefill and draft models use the same function, so it is replaced only during this call.
        """
        module, name = self._target.module, self._target.name
        stock, reached = getattr(module, name), False

        def score(*args: Any, **options: Any) -> Any:
            nonlocal reached
            reached = True
            try:
                if (logits := self._logits(forward_batch, args, options)) is not None:
                    return logits
            except Unsupported as error:
                fall_back_in_indexer(f"a call cannot be served: {error}", self._settings)
            return stock(*args, **options)

        setattr(module, name, score)
        try:
            result = indexer()
        finally:
            setattr(module, name, stock)
        if not reached:
            fall_back_in_indexer(f"SGLang did not score with {name}", self._settings)
        return result

    def _logits(self, forward_batch: Any, args: Any, options: Any) -> Tensor | None:
        """Return the `[rows, columns]` logits, or `None` if the plan routes the batch to stock."""
        try:
            q, pages, weights, lengths, page_table, columns = self._target.operands(
                *args, **options
            )
        except TypeError:
            raise Unsupported(f"this SGLang's {self._target.name} takes other arguments") from None
        if len(q) == 0:
            return None
        shape = self._steps.shape(forward_batch, len(q))
        spec = spec_for_tokens(self._target.spec, shape.tokens)
        plan = self.scorer.plan(len(q) // spec.tokens, spec)
        try:
            if not plan.route.ours:
                return None
            # A request's last token is the one whose row must list all of its pages.
            requests = page_table[spec.tokens - 1 :: spec.tokens]
            meta = self.scorer.prepare(plan, lengths.flatten(), requests)
            out = allocate_padded_logits(q, columns)
            return self.scorer.run(meta, q, pages.flatten(1), weights, out=out)
        except Unsupported as error:
            plan = replace(plan, route=Route(False, str(error)))
            raise
        finally:
            self._steps.log.note(shape, spec.kind, plan)


class SparseComponents(NamedTuple):
    """The objects from which a V4 or DSA backend is constructed."""

    attention: SparseLayerRunner
    steps: StepTracker
    indexer_hook: IndexerHook | None
    settings: Settings


def require_supported_backend(stock: Any, runner: Any, extended: type | None) -> None:
    """Raise `Unsupported` unless the model is bf16 and `stock` is exactly of class `extended`."""
    require_bf16(runner.dtype)
    if type(stock) is not extended:
        raise Unsupported(f"SGLang chose {type(stock).__name__}, which we do not extend")


def decoded_heads(runner: Any) -> int:
    """Return this rank's query heads, counted from the config as `wavefill plan` and `tune` do."""
    parallel = get_parallel()
    heads: int = runner.model_config.num_attention_heads // parallel.attn_tp_size
    if parallel.enable_cp_decode_attn_tp:  # Context-parallel ranks then share decode's heads too.
        heads //= parallel.attn_cp_size
    require_served_heads(heads)
    return heads


def build_components(
    stock: Any, runner: Any, settings: Settings, description: str, specs: Sequence[SparseSpec],
    page_sizes: Sequence[int], find_indexer: Callable[[], IndexerHookTarget] | None,
) -> tuple[SparseComponents, BackendInfo]:  # fmt: skip
    """Build and check the attention runner and the indexer's hook, and describe them.

    Raises `Unsupported` if attention fails its check, or if neither it nor the indexer would be
    ours. STRICT is a promise about attention, which an indexer of ours does not keep.
    """
    device = torch.device(runner.device, runner.gpu_id)
    gpu, overrides = describe_gpu(device, settings.sm_count), settings.overrides
    tuned_tables = open_tables(gpu, settings)

    steps, indexer_hook, obstacle = StepTracker(stock, specs), None, None
    try:
        if find_indexer:
            indexer_hook = _build_indexer_hook(
                find_indexer(), gpu, device, tuned_tables, steps, settings
            )
    except (Unsupported, ImportError, AttributeError) as error:
        if settings.strict and not isinstance(error, KeepStockIndexer):
            raise
        obstacle = str(error) if isinstance(error, Unsupported) else missing_hook("SGLang", error)
    try:
        require_some_route(gpu, specs, overrides.force_ours, tuned_tables)
    except Unsupported as error:
        if settings.strict or not indexer_hook:
            raise
        warn_once(f"{INDEXER_ALONE}: {error}")
        description += " (routed to stock)"

    attention = SparseLayerRunner(
        specs, device, gpu, overrides, tuned_tables, page_sizes, steps.log
    )
    if obstacle:
        note_stock_indexer(obstacle)
    indexer = (
        indexer_hook.describe() if indexer_hook else obstacle and f"stock indexer ({obstacle})"
    )
    tunable: list[SparseSpec | IndexerSpec] = [
        *specs,
        *(indexer_hook.indexers if indexer_hook else ()),
    ]
    tables = TablesInfo(
        tuned_tables.describe(tunable, overrides), found=bool(tuned_tables.in_use(specs))
    )
    backend_info = BackendInfo(description, specs, cost_of_overrides, tables, indexer)
    return SparseComponents(attention, steps, indexer_hook, settings), backend_info


def _build_indexer_hook(
    target: IndexerHookTarget,
    gpu: Gpu,
    device: torch.device,
    tuned_tables: TunedTables,
    steps: StepTracker,
    settings: Settings,
) -> IndexerHook:
    getattr(
        target.module, target.name
    )  # A release without it is refused now, not at its first step.
    indexers = target.indexers(steps)
    require_indexer_route(gpu, indexers, settings.overrides.force_ours, tuned_tables)
    if settings.overrides.of_indexer:
        warn_once(indexer_overrides_warning(settings.overrides))
    scorer = IndexerScorer(
        indexers, device, gpu=gpu, overrides=settings.overrides, tuned_tables=tuned_tables
    )
    scorer.check_every_plan()
    return IndexerHook(scorer, target, steps, settings)
