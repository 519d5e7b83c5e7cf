"""vLLM's V4 attention layer, with our kernels in the steps that only decode or verify.

V4's layers name their own backend and ignore the registry, so we extend their private
`_forward_decode`. The worker then makes sure that vLLM's graphs came through it.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.attention import DeepseekV4Attention
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens

from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.common.hooks import extended, missing_hook
from sglang_wavefill.engines.common.sparse import (
    SparseLayerRunner,
    SparseLayers,
    require_bf16,
    require_served_heads,
    require_served_ratios,
    start_sparse,
)
from sglang_wavefill.engines.vllm.block.start import block_races, start_in_vllm
from sglang_wavefill.engines.vllm.compat import ratio_of, require_v4_hook
from sglang_wavefill.engines.vllm.support import not_extended
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.plan import SparsePlan
from sglang_wavefill.ops.sparse.spec import TOKEN_BYTES, v4_specs
from sglang_wavefill.planner.plan import V4_INDEX_RATIO
from sglang_wavefill.race.sparse import sparse_races
from sglang_wavefill.settings import Settings

from .indexer import find_indexers, hook_indexer, step_shape
from .installed import InstalledBackend

# These are the layers that we extend, with the stock kernel of each.
EXTENDED = {
    "DeepseekV4FlashMLAAttention": "flashmla",
    "DeepseekV4FlashInferSM120Attention": "vllm_flashinfer",
}
# These are the page sizes of the window, C4 and C128, at vLLM's 256 tokens to a block. Other sizes
# use the same binaries.
CHECKED_PAGE_SIZES = (64, 64, 2)


class WavefillV4Attention(torch.nn.Module):
    """A mixin that runs a V4 layer's decode on our kernel."""

    wavefill: tuple[SparseLayerRunner, int, Settings]
    """The model's runner, this layer's index among those that we serve, and the settings."""
    reached = False

    def _forward_decode(
        self, q: Tensor, kv_cache: Tensor | None, swa_metadata: Any, attn_metadata: Any,
        swa_only: bool, output: Tensor,
    ) -> None:  # fmt: skip
        if not swa_metadata.num_prefills:
            self.reached, (*_, settings) = True, self.wavefill
            try:
                if self._try_decode(q, kv_cache, swa_metadata, attn_metadata, output):
                    return
            except Unsupported as error:
                fall_back(f"a decode call cannot be served: {error}", settings)
            except AttributeError as error:
                fall_back(missing_hook("vLLM", error), settings)
        stock = super()._forward_decode  # type: ignore[misc]
        stock(q, kv_cache, swa_metadata, attn_metadata, swa_only, output)

    def _try_decode(
        self: Any, q: Tensor, pages: Any, window: Any, extra: Any, output: Tensor
    ) -> bool:
        """Attend into `output`, or return `False` if the step is stock's."""
        rows, ratio, caches = len(q), ratio_of(self), [window_cache(self, window)]
        compressed = partial(paged_cache, pages)
        if ratio == V4_INDEX_RATIO:  # Only its width counts, until the plan is known to be ours.
            caches.append(compressed(self.topk_indices_buffer, window.decode_swa_lens))
        elif ratio:
            caches.append(
                compressed(extra.c128a_global_decode_topk_indices, extra.c128a_decode_topk_lens)
            )
        if not (plan := our_plan(self, ratio, caches, rows, window)):
            return False
        if ratio == V4_INDEX_RATIO:
            chosen = chosen_positions(self, window, extra, rows)
            caches[1] = compressed(*compute_global_topk_indices_and_lens(*chosen))
        attend(self, plan, get_forward_context(), q, caches, output)
        return True


def our_plan(
    layer: Any, ratio: int, caches: Sequence[SparseCache], rows: int, window: Any
) -> SparsePlan | None:
    """Plan and log a layer's step. Returns `None` if the plan routes it to stock."""
    attention: SparseLayerRunner = layer.wavefill[0]
    spec = attention.v4_spec(layer.n_local_heads, ratio, caches)
    plan = attention.plan(spec, step_shape(rows, window.num_decodes))
    return plan if plan.route.ours else None


def attend(
    layer: Any, plan: SparsePlan, step: object, q: Tensor, caches: Sequence[SparseCache],
    output: Tensor,
) -> None:  # fmt: skip
    """Launch a layer, on the schedule of the last one if that had the same plan and `step`.

    Heads past the real ones are padding, and the model drops their results.
    """
    (attention, layer_index, _), heads = layer.wavefill, layer.n_local_heads
    attention.run(
        plan, layer_index, step, q[:, :heads], caches, layer.attn_sink[:heads], layer.scale,
        out=output[:, :heads],
    )  # fmt: skip


def chosen_positions(layer: Any, window: Any, extra: Any, rows: int) -> tuple[Any, ...]:
    """Return the indexer's top-k, with all else that vLLM needs to turn it into cache slots."""
    return (
        layer.topk_indices_buffer[:rows], window.token_to_req_indices,
        extra.block_table[: window.num_decodes], extra.block_size // layer.compress_ratio,
        window.is_valid_token[:rows],
    )  # fmt: skip


def window_cache(layer: Any, window: Any) -> SparseCache:
    pages = layer.swa_cache_layer.kv_cache
    return paged_cache(pages, window.decode_swa_indices, window.decode_swa_lens)


def paged_cache(pages: Tensor, indices: Tensor, lengths: Tensor) -> SparseCache:
    """Wrap vLLM's `[pages, page size, token bytes]` tensor and its lists as a `SparseCache`.

    The pages' shape is not their layout: each holds all of its rows, then all their scales.
    """
    if pages.ndim != 3 or pages.shape[2] != TOKEN_BYTES["v4"] or not pages[0].is_contiguous():
        raise Unsupported(f"the KV cache is {list(pages.shape)}, not V4's packed FP8 pages")
    return SparseCache(pages.flatten(1), pages.shape[1], indices.flatten(1), lengths)


def install_v4(
    model: torch.nn.Module, config: Any, device: torch.device, settings: Settings
) -> InstalledBackend:
    """Extend every V4 layer of `model` with our kernels, or raise `Unsupported`."""
    modules = served_modules(model, config, DeepseekV4Attention, EXTENDED)
    require_served_ratios(ratios := set(map(ratio_of, modules)))
    stock = EXTENDED[type(modules[0]).__name__]
    layers = sparse_layers(modules[0], config, ratios, stock, CHECKED_PAGE_SIZES)
    find = partial(find_indexers, model, config, V4_INDEX_RATIO, device, settings)
    attention, indexer, backend_info, tuned_tables = start_sparse(
        layers, find, device, settings, lambda gpu: block_races(model, config, gpu, settings)
    )
    # The block wants the layers as vLLM built them.
    block = start_in_vllm(model, config, attention.decoder.gpu, settings, tuned_tables)
    extend(modules, WavefillV4Attention, attention, settings)
    return InstalledBackend(
        attention.decoder, replace(backend_info, block=block), modules,
        indexer=hook_indexer(indexer, model, config, settings) if indexer else None,
    )  # fmt: skip


def served_modules(
    model: torch.nn.Module, config: Any, base: type, class_names: Container[str]
) -> list[Any]:
    """Return the model's layers of class `base`, or raise `Unsupported` unless we serve them all.

    A draft model's layers are not among `model`'s, and stay stock.
    """
    modules: list[Any] = [module for module in model.modules() if isinstance(module, base)]
    if not modules:
        raise Unsupported("the model has none of the V4 attention layers that we know")
    require_bf16(config.model_config.dtype)
    for module in modules:
        if type(module).__name__ not in class_names:
            raise Unsupported(not_extended(type(module).__name__))
        require_v4_hook(module)
        if module.kv_cache_dtype != "fp8_ds_mla":
            raise Unsupported(f"the KV cache is {module.kv_cache_dtype}, not V4's packed FP8")
    require_served_heads(modules[0].n_local_heads)
    return modules


def sparse_layers(
    module: Any, config: Any, ratios: set[int], stock: str, page_sizes: Sequence[int]
) -> SparseLayers:
    """Describe a model whose layers are like `module`, and their races against `stock`."""
    heads, model = module.n_local_heads, config.model_config
    top_k, requests = model.hf_text_config.index_topk, config.scheduler_config.max_num_seqs
    specs = v4_specs(heads, ratios, top_k, model.max_model_len, module.window_size)
    tokens = 1 + config.num_speculative_tokens
    races = sparse_races(specs, "vllm", stock, requests, tokens, window_page=page_sizes[0])
    return SparseLayers(f"{heads} heads within {type(module).__name__}", specs, page_sizes, races)


def extend(
    modules: Sequence[Any], mixin: type, attention: SparseLayerRunner, settings: Settings
) -> None:
    for layer_index, module in enumerate(modules):
        module.__class__ = extended(module.__class__, mixin)
        module.wavefill = attention, layer_index, settings
