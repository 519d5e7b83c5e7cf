"""Puts our kernel in place of DeepGEMM's in the indexer of vLLM's V4 and DSA models.

The indexer is a custom operator that a compiled model calls directly, so no method of the model
lies around it. We replace the scoring function in its module, and pass on every call that is not
ours: those of a draft model, and of steps with any prefill.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import sparse_attn_indexer as stock_indexer

from sglang_wavefill.engines.common.fallback import fall_back_in_indexer
from sglang_wavefill.engines.common.hooks import missing_hook
from sglang_wavefill.engines.common.indexer import IndexerOperands, IndexerRunner
from sglang_wavefill.engines.common.indexer_routes import KeepStockIndexer, indexer_of
from sglang_wavefill.engines.common.report import StepShape
from sglang_wavefill.engines.vllm.support_sparse import served_indexers
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.indexer.spec import KEY_DIM
from sglang_wavefill.race.indexer import IndexerRace
from sglang_wavefill.settings import Settings

SCORES = "fp8_fp4_paged_mqa_logits"
OPERANDS = ("q", "kv_cache", "weights", "context_lens", "block_tables", "schedule_metadata")
# Each release has some of these options. Any other value asks for what our kernel lacks.
USUAL_OPTIONS = {"clean_logits": False, "logits_dtype": torch.float32, "indices": None}


def step_shape(rows: int, requests: int) -> StepShape:
    """Return the size of a step, under which its attention and its indexer are both logged."""
    tokens, uneven = divmod(rows, requests)
    return StepShape(rows) if uneven else StepShape(requests, tokens)


class IndexerHook:
    """Stands in for vLLM's scoring function. It knows the model's layers by their `caches`."""

    reached = False

    def __init__(
        self, runner: IndexerRunner, caches: Sequence[Any], verified_tokens: int, settings: Settings
    ) -> None:
        self._runner, self._caches, self._settings = runner, caches, settings
        self._tokens = verified_tokens if runner.specs[-1].tokens > 1 else 1
        self._stock = getattr(stock_indexer, SCORES)
        self.__signature__ = inspect.signature(self._stock)

    def __call__(self, q: tuple[Tensor, Any], pages: Tensor, *args: Any, **options: Any) -> Any:
        try:
            step = self._find_step(pages)
            if step is not None and not step.num_prefills:
                self.reached = True
                if (logits := self._score(step, q[0], pages, *args, **options)) is not None:
                    return logits
        except Unsupported as error:
            fall_back_in_indexer(f"a call cannot be served: {error}", self._settings)
        except AttributeError as error:
            fall_back_in_indexer(missing_hook("vLLM", error), self._settings)
        return self._stock(q, pages, *args, **options)

    def _find_step(self, pages: Tensor) -> Any:
        """Return vLLM's metadata for the layer that owns `pages`, or `None` if it is not ours."""
        address = pages.data_ptr()
        for cache in self._caches:
            if cache.kv_cache.data_ptr() == address:
                return get_forward_context().attn_metadata.get(cache.prefix)
        return None

    def _score(
        self, step: Any, q: Tensor, pages: Tensor, weights: Tensor, lengths: Tensor,
        page_table: Tensor, _schedule: Tensor, max_model_len: int, **options: Any,
    ) -> Tensor | None:  # fmt: skip
        """Return the logits, or `None` to leave them to stock.

        `q` is `[requests, tokens, heads, dim]`, or has each token as a request of its own.
        """
        for name, value in options.items():
            if name not in USUAL_OPTIONS or value is not USUAL_OPTIONS[name]:
                raise Unsupported(f"vLLM sets its {name}")
        rows = q.flatten(0, 1)
        # No request has more than a verify's tokens, so with this many rows each has them all.
        tokens = self._tokens if len(rows) == step.num_decodes * self._tokens else 1
        if len(rows) != step.num_decode_tokens or q.shape[1] not in (1, tokens):
            return None  # Some requests lack drafts, which no captured graph allows.
        operands = IndexerOperands(rows, pages, weights, lengths, page_table, max_model_len)
        return self._runner.score(operands, step_shape(len(rows), step.num_decodes), tokens)


def find_indexers(
    model: torch.nn.Module, config: Any, ratio: int, device: torch.device, settings: Settings
) -> list[IndexerRace]:
    """Return the races of the model's indexer, or raise `Unsupported` if it must stay stock."""
    if not _key_caches(model):
        return []
    hf_config, speculation = config.model_config.hf_text_config, config.speculative_config
    if hf_config.index_head_dim != KEY_DIM:
        raise KeepStockIndexer(f"index_head_dim is {hf_config.index_head_dim}, not {KEY_DIM}")
    parameters = tuple(inspect.signature(getattr(stock_indexer, SCORES)).parameters)
    if parameters[: len(OPERANDS) + 1] != (*OPERANDS, "max_model_len"):
        raise Unsupported(f"this vLLM's {SCORES} takes other arguments: {parameters}")
    return served_indexers(
        indexer_of(hf_config.index_n_heads, ratio), 1 + config.num_speculative_tokens,
        describe_gpu(device, settings.sm_count).architecture,
        attention_config=vars(config.attention_config),
        speculation=vars(speculation) if speculation else {},
        graph_mode=config.compilation_config.cudagraph_mode.name,
        requests=config.scheduler_config.max_num_seqs,
        context_limit=config.model_config.max_model_len,
    )  # fmt: skip


def hook_indexer(
    runner: IndexerRunner, model: torch.nn.Module, config: Any, settings: Settings
) -> IndexerHook:
    """Make vLLM score the keys of `model` with `runner` from now on."""
    hook = IndexerHook(runner, _key_caches(model), 1 + config.num_speculative_tokens, settings)
    setattr(stock_indexer, SCORES, hook)
    return hook


def _key_caches(model: torch.nn.Module) -> list[Any]:
    return [m.k_cache for m in model.modules() if isinstance(m, stock_indexer.SparseAttnIndexer)]
