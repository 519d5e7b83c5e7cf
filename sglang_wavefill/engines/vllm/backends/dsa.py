"""vLLM's sparse MLA backends, with our kernel in a DSA model's steps that only decode or verify.

By the time of `forward_mqa`, vLLM has stored the new tokens and the indexer has chosen each row's
keys. Stock's metadata is built as usual, so any call can be left to stock.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.backend import AttentionImplBase
from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.common.hooks import extended, missing_hook
from sglang_wavefill.engines.common.sparse import (
    SparseLayerRunner,
    SparseLayers,
    require_bf16,
    require_served_heads,
    start_sparse,
)
from sglang_wavefill.engines.vllm.support import not_extended
from sglang_wavefill.engines.vllm.support_sparse import has_fp8_rows, require_dsa_mode
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.spec import LATENT_DIM, ROPE_DIM, SparseSpec, dsa_spec
from sglang_wavefill.planner.plan import DSA_RATIO
from sglang_wavefill.race.sparse import dsa_kernel, sparse_races
from sglang_wavefill.settings import Settings

from .indexer import find_indexers, hook_indexer, step_shape
from .installed import InstalledBackend

EXTENDED = ("FlashAttnMLASparseImpl", "FlashMLASparseImpl", "FlashInferMLASparseSM120Impl")
CHECKED_PAGE_SIZES = (64,)  # Other sizes use the same binaries.
Queries = Tensor | tuple[Tensor, Tensor]


@dataclass
class SharedState:
    """What all of a model's layers share."""

    attention: SparseLayerRunner
    verified_tokens: int
    settings: Settings
    lengths: Tensor
    """The keys that each row has in this step, as its first layer counted them."""


class WavefillDsa(AttentionImplBase):  # type: ignore[misc]
    """A mixin for a DSA layer's attention implementation."""

    wavefill: tuple[SharedState, int]
    """The model's state, and this layer's index among those that we serve."""
    reached = False

    def forward_mqa(self, q: Queries, pages: Tensor, attn_metadata: Any, layer: Any) -> Any:
        shared, layer_index = self.wavefill
        try:
            # vLLM counts a short prompt as a decode, so we go by the longest query.
            if attn_metadata.max_query_len <= shared.verified_tokens:
                self.reached = True
                if (out := _decode(self, shared, layer_index, q, pages, attn_metadata)) is not None:
                    return out, None
        except Unsupported as error:
            fall_back(f"a decode call cannot be served: {error}", shared.settings)
        except AttributeError as error:
            fall_back(missing_hook("vLLM", error), shared.settings)
        return super().forward_mqa(q, pages, attn_metadata, layer)


def _decode(
    impl: Any, shared: SharedState, layer_index: int, q: Queries, pages: Tensor, metadata: Any
) -> Tensor | None:
    """Return the layer's output, or `None` if the step is stock's."""
    if metadata.num_prefills or not metadata.num_decodes:
        return None
    attention, step = shared.attention, get_forward_context()
    latent, rope = q if isinstance(q, tuple) else (q, None)
    plan = attention.plan(attention.specs[0], step_shape(len(latent), metadata.num_decodes))
    if not plan.route.ours:
        return None
    if pages.shape[1:-1] != (metadata.block_size,) or not pages[0].is_contiguous():
        raise Unsupported(f"the KV cache is {list(pages.shape)}, not pages of whole rows")
    # All layers share a schedule, so they must agree on the lengths, even those of padding rows.
    is_first = not attention.is_prepared(plan, layer_index, step)
    slots, counts = _chosen_slots(impl, metadata, plan.batch, count=is_first)
    if is_first:
        shared.lengths = counts
    rows = pages.flatten(1).view(torch.uint8)
    cache = SparseCache(rows, metadata.block_size, slots, shared.lengths, "dsa")
    return attention.run(plan, layer_index, step, latent, [cache], None, impl.scale, rope)


def _chosen_slots(impl: Any, metadata: Any, rows: int, count: bool) -> Any:
    """Turn the indexer's positions into cache slots, and return them with each row's count.

    In 0.26 counting costs a launch, so the counts are `None` unless `count` is set. Later releases,
    which have index groups, must always count: only then do they put a row's gaps last.
    """
    chosen, group = impl.topk_indices_buffer[:rows], getattr(impl, "index_group", None)
    if group and group.num_layers > 1:  # These layers share one choice, which is converted once.
        return impl._convert_logical_to_physical_topk(
            chosen, metadata, block_stride_rows=None, return_valid_counts=True
        )
    convert = partial(
        triton_convert_req_index_to_global_index, metadata.req_id_per_token[:rows],
        metadata.block_table, chosen, BLOCK_SIZE=metadata.block_size,
        NUM_TOPK_TOKENS=chosen.shape[1],
    )  # fmt: skip
    return convert(return_valid_counts=True) if count or group else (convert(), None)


def install_dsa(
    model: torch.nn.Module, config: Any, device: torch.device, settings: Settings
) -> InstalledBackend:
    """Extend every attention layer of `model` with our kernels, or raise `Unsupported`.

    A draft model's layers are not among `model`'s, and stay stock.
    """
    require_dsa_mode(config.model_config.architectures[0], vars(config.attention_config))
    require_bf16(config.model_config.dtype)
    layers: list[Any] = [m for m in model.modules() if isinstance(m, MLAAttention)]
    if not layers:
        raise Unsupported("the model has none of the DSA attention layers that we know")
    spec, *others = {_spec_of(layer) for layer in layers}
    if others:
        raise Unsupported("the model's layers differ in their KV caches")

    rows = "FP8" if spec.layout == "dsa" else "bf16"
    stock = layers[0].attn_backend.get_name()
    description = f"{spec.heads} heads of DSA on {rows} rows, within {stock}"
    find = partial(find_indexers, model, config, DSA_RATIO, device, settings)
    kernel = dsa_kernel(stock, spec.layout, config.model_config.hf_text_config.model_type)
    tokens = 1 + config.num_speculative_tokens
    races = sparse_races([spec], "vllm", kernel, config.scheduler_config.max_num_seqs, tokens)
    attention, indexer, backend_info, _ = start_sparse(
        SparseLayers(description, [spec], CHECKED_PAGE_SIZES, races), find, device, settings
    )
    shared = SharedState(attention, tokens, settings, torch.empty(0))
    impls = [layer.impl for layer in layers]
    for layer_index, impl in enumerate(impls):
        impl.__class__ = extended(impl.__class__, WavefillDsa)
        impl.wavefill = shared, layer_index
    return InstalledBackend(
        attention.decoder, backend_info, impls,
        indexer=hook_indexer(indexer, model, config, settings) if indexer else None,
    )  # fmt: skip


def _spec_of(layer: Any) -> SparseSpec:
    """Return a layer's spec, or raise `Unsupported` if we do not serve it."""
    fp8 = has_fp8_rows(layer.attn_backend.get_name(), layer.kv_cache_dtype)
    if type(layer.impl).__name__ not in EXTENDED:
        raise Unsupported(not_extended(type(layer.impl).__name__))
    if (dims := (layer.kv_lora_rank, layer.qk_rope_head_dim)) != (LATENT_DIM, ROPE_DIM):
        raise Unsupported(f"its latent and RoPE dimensions are {dims}, not {LATENT_DIM, ROPE_DIM}")
    require_served_heads(layer.num_heads)
    return dsa_spec(layer.num_heads, layer.impl.topk_indices_buffer.shape[1], fp8)
