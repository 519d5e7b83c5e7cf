"""What the V4 and DSA backends share: the shape of a step, the indexer's hook and start-up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.ragged_verify import ragged_verify_compact_enabled
from torch import Tensor

from sglang_wavefill.engines.common.fallback import fall_back_in_indexer
from sglang_wavefill.engines.common.indexer import IndexerOperands, IndexerRunner
from sglang_wavefill.engines.common.indexer_routes import indexer_specs
from sglang_wavefill.engines.common.report import BackendInfo, StepShape
from sglang_wavefill.engines.common.sparse import (
    SparseLayerRunner,
    SparseLayers,
    require_bf16,
    require_served_heads,
    start_sparse,
)
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.race.base import Race
from sglang_wavefill.race.indexer import IndexerRace, indexer_races
from sglang_wavefill.race.sparse import raced_rows, sparse_races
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
    """Works out each step's shape."""

    def __init__(self, stock: Any) -> None:
        drafts = stock.speculative_num_draft_tokens
        self.verified_tokens: int = drafts if drafts and not ragged_verify_compact_enabled() else 1

    def shape(self, forward_batch: Any, rows: int) -> StepShape:
        """Return how the step's `rows` query rows divide among its requests."""
        verifies = forward_batch.forward_mode.is_target_verify()
        if verifies and rows == forward_batch.batch_size * self.verified_tokens:
            return StepShape(forward_batch.batch_size, self.verified_tokens)
        return StepShape(rows, 1)


@dataclass(frozen=True)
class IndexerHookTarget:
    """The engine's scoring function, which it looks up at each call, and its argument reader."""

    module: ModuleType
    name: str
    operands: Callable[..., IndexerOperands]
    spec: IndexerSpec
    """The indexer's spec with one token per request."""
    stock: str = "deepgemm"


class IndexerHook:
    """Replaces the engine's scoring function with our kernel, in the steps that we serve."""

    def __init__(
        self, runner: IndexerRunner, target: IndexerHookTarget, steps: StepTracker,
        settings: Settings,
    ) -> None:  # fmt: skip
        self._runner, self._target, self._steps, self._settings = runner, target, steps, settings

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
            operands = self._target.operands(*args, **options)
        except TypeError:
            raise Unsupported(f"this SGLang's {self._target.name} takes other arguments") from None
        if not (rows := len(operands.q)):
            return None
        shape = self._steps.shape(forward_batch, rows)
        return self._runner.score(operands, shape, shape.tokens)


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


def device_of(runner: Any) -> torch.device:
    return torch.device(runner.device, runner.gpu_id)


def build_components(
    stock: Any, runner: Any, settings: Settings, description: str, specs: Sequence[SparseSpec],
    page_sizes: Sequence[int], stock_kernel: str,
    find_indexer: Callable[[], IndexerHookTarget | None],
    other_races: Callable[[Gpu], Sequence[Race]] = lambda _: (),
) -> tuple[SparseComponents, BackendInfo, TunedTables]:  # fmt: skip
    """Run `start_sparse` against `stock_kernel`, and hook the indexer if it is ours."""
    steps, find_target = StepTracker(stock), cache(find_indexer)
    requests, tokens = runner.req_to_token_pool.size, stock.speculative_num_draft_tokens or 1

    def find_races() -> list[IndexerRace]:
        if not (target := find_target()):
            return []
        getattr(target.module, target.name)  # A release without it is refused now, not in a step.
        return indexer_races(
            indexer_specs(target.spec, steps.verified_tokens), "sglang", target.stock,
            raced_rows(requests, tokens), runner.model_config.context_len,
        )  # fmt: skip

    races = sparse_races(specs, "sglang", stock_kernel, requests, tokens, page_sizes[0])
    attention, indexer, backend_info, tuned_tables = start_sparse(
        SparseLayers(description, specs, page_sizes, races), find_races, device_of(runner),
        settings, other_races,
    )  # fmt: skip
    hook = None
    if indexer and (target := find_target()):
        hook = IndexerHook(indexer, target, steps, settings)
    return SparseComponents(attention, steps, hook, settings), backend_info, tuned_tables
