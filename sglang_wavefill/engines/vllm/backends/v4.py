"""vLLM's V4 attention layer, with our kernels in the steps that only decode or verify.

V4's layers name their own backend and ignore the registry, so we extend their private
`_forward_decode`. The worker then makes sure that vLLM's graphs came through it.
"""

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
            self.reached, (attention, layer_index, settings) = True, self.wavefill
            try:
                if _decode(self, attention, layer_index, q, swa_metadata, attn_metadata, output):
                    return
            except Unsupported as error:
                fall_back(f"a decode call cannot be served: {error}", settings)
            except AttributeError as error:
                fall_back(missing_hook("vLLM", error), settings)
        stock = super()._forward_decode  # type: ignore[misc]
        stock(q, kv_cache, swa_metadata, attn_metadata, swa_only, output)


def _decode(
    layer: Any,
    attention: SparseLayerRunner,
    layer_index: int,
    q: Tensor,
    window: Any,
    extra: Any,
    output: Tensor,
) -> bool:
    """Attend one layer into `output`, or return `False` if the plan routes its batch to stock.

    Heads past the real ones are padding, and the model drops their results.
    """
    rows, heads, ratio = len(q), layer.n_local_heads, ratio_of(layer)
    caches = [
        _cache(layer.swa_cache_layer.kv_cache, window.decode_swa_indices, window.decode_swa_lens)
    ]
    compressed = partial(_cache, layer.kv_cache)
    if ratio == V4_INDEX_RATIO:  # Only its width counts, until the plan is known to be ours.
        caches.append(compressed(layer.topk_indices_buffer, window.decode_swa_lens))
    elif ratio:
        caches.append(
            compressed(extra.c128a_global_decode_topk_indices, extra.c128a_decode_topk_lens)
        )
    shape = step_shape(rows, window.num_decodes)
    plan = attention.plan(attention.v4_spec(heads, ratio, caches), shape)
    if not plan.route.ours:
        return False
    if ratio == V4_INDEX_RATIO:
        caches[1] = compressed(*_chosen_slots(layer, window, extra, rows))
    attention.run(
        plan, layer_index, get_forward_context(), q[:, :heads], caches, layer.attn_sink[:heads],
        layer.scale, out=output[:, :heads],
    )  # fmt: skip
    return True


def _chosen_slots(layer: Any, window: Any, extra: Any, rows: int) -> Any:
    """Return the slots and lengths of the indexer's top-k, which it gives as positions."""
    return compute_global_topk_indices_and_lens(
        layer.topk_indices_buffer[:rows], window.token_to_req_indices,
        extra.block_table[: window.num_decodes], extra.block_size // V4_INDEX_RATIO,
        window.is_valid_token[:rows],
    )  # fmt: skip


def _cache(pages: Tensor, indices: Tensor, lengths: Tensor) -> SparseCache:
    """Wrap vLLM's `[pages, page size, token bytes]` tensor and its lists as a `SparseCache`.

    The pages' shape is not their layout: each holds all of its rows, then all their scales.
    """
    if pages.ndim != 3 or pages.shape[2] != TOKEN_BYTES["v4"] or not pages[0].is_contiguous():
        raise Unsupported(f"the KV cache is {list(pages.shape)}, not V4's packed FP8 pages")
    return SparseCache(pages.flatten(1), pages.shape[1], indices.flatten(1), lengths)


def install_v4(
    model: torch.nn.Module, config: Any, device: torch.device, settings: Settings
) -> InstalledBackend:
    """Extend every V4 layer of `model` with our kernels, or raise `Unsupported`.

    A draft model's layers are not among `model`'s, and stay stock.
    """
    modules: list[Any] = [m for m in model.modules() if isinstance(m, DeepseekV4Attention)]
    if not modules:
        raise Unsupported("the model has none of the V4 attention layers that we know")
    require_bf16(config.model_config.dtype)
    for module in modules:
        _require_supported_layer(module)
    heads, window = modules[0].n_local_heads, modules[0].window_size
    require_served_heads(heads)
    require_served_ratios(ratios := set(map(ratio_of, modules)))
    top_k, limit = config.model_config.hf_text_config.index_topk, config.model_config.max_model_len
    specs = v4_specs(heads, ratios, top_k, limit, window)

    stock, requests = type(modules[0]).__name__, config.scheduler_config.max_num_seqs
    races = sparse_races(
        specs, "vllm", EXTENDED[stock], requests, 1 + config.num_speculative_tokens
    )
    layers = SparseLayers(f"{heads} heads within {stock}", specs, CHECKED_PAGE_SIZES, races)
    find = partial(find_indexers, model, config, V4_INDEX_RATIO, device, settings)
    attention, indexer, backend_info, tuned_tables = start_sparse(
        layers, find, device, settings, lambda gpu: block_races(model, config, gpu, settings)
    )
    # The block wants the layers as vLLM built them.
    block = start_in_vllm(model, config, attention.decoder.gpu, settings, tuned_tables)
    for layer_index, module in enumerate(modules):
        module.__class__ = extended(module.__class__, WavefillV4Attention)
        module.wavefill = attention, layer_index, settings
    return InstalledBackend(
        attention.decoder, replace(backend_info, block=block), modules,
        indexer=hook_indexer(indexer, model, config, settings) if indexer else None,
    )  # fmt: skip


def _require_supported_layer(module: Any) -> None:
    if type(module).__name__ not in EXTENDED:
        raise Unsupported(not_extended(type(module).__name__))
    require_v4_hook(module)
    if module.kv_cache_dtype != "fp8_ds_mla":
        raise Unsupported(f"the KV cache is {module.kv_cache_dtype}, not V4's packed FP8")
