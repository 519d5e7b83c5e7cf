"""Finds a dense model's attention layers in vLLM, and says which kernel each would need."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionType

from sglang_wavefill.engines.common.dense import served_spec
from sglang_wavefill.engines.vllm.compat import sliding_window
from sglang_wavefill.engines.vllm.support import (
    DENSE_BACKENDS,
    TRITON_BACKENDS,
    UNEQUAL_WIDTHS,
    drafts_are_prefill,
    is_fp8,
    lacking_feature,
    not_extended,
)
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.arguments import MAX_LOGIT_CAP
from sglang_wavefill.ops.dense.params import KernelKey

CACHELESS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


def decoding_layers(target: torch.nn.Module, config: Any) -> Iterator[Any]:
    """Yield each of `target`'s attention layers that decodes.

    Recurrent layers, an indexer's cache, a vision tower's and a draft model's are passed over.
    """
    # Under `--model-impl transformers`, 0.26 has its layers in a dict, and not as children.
    own = {*target.modules(), *getattr(target, "attention_instances", {}).values()}
    for layer in config.compilation_config.static_forward_context.values():
        if not isinstance(layer, AttentionLayerBase) or isinstance(layer, MambaBase):
            continue
        if getattr(layer, "attn_type", None) in CACHELESS or type(layer).__name__.endswith("Cache"):
            continue
        if layer in own or not config.speculative_config:
            yield layer


def causal_impl(layer: Any) -> Any:
    """Return the implementation that a layer decodes with. A joined backend's layer has two."""
    return getattr(layer.impl, "causal_impl", layer.impl)


def stock_is_triton(layer: Any) -> bool:
    return layer.attn_backend.get_name() in TRITON_BACKENDS


def kernel_key(layer: Any, *, dtype: torch.dtype, tokens: int, ranks: int) -> KernelKey:
    """Return the key of a layer's kernels, or raise `Unsupported` if we do not serve it.

    Where several `ranks` share a request's keys, each attends for the heads of them all.
    """
    if type(layer) not in (Attention, MLAAttention):
        raise Unsupported(f"the model has {type(layer).__name__} layers, which we do not serve")
    backend, impl, mla = layer.attn_backend, causal_impl(layer), isinstance(layer, MLAAttention)
    if backend.__name__ not in DENSE_BACKENDS.values():
        raise Unsupported(not_extended(backend.__name__))
    fp8 = is_fp8(layer.kv_cache_dtype)
    if not fp8 and layer.kv_cache_dtype not in ("auto", str(dtype).removeprefix("torch.")):
        raise Unsupported(f"the KV cache is {layer.kv_cache_dtype}, under a model in {dtype}")
    _require_served_features(layer, mla, fp8, ranks)
    if mla and tokens > 1 and backend.get_builder_cls().query_len_support.name == "SINGLE_ONLY":
        raise drafts_are_prefill(backend.__name__)
    heads = layer.num_heads * ranks, layer.num_kv_heads
    dims = layer.head_size, layer.kv_lora_rank if mla else layer.head_size_v
    spec = served_spec(heads, dims, mla, fp8, sliding_window(layer), tokens)
    narrow = torch.float8_e5m2 if layer.kv_cache_dtype == "fp8_e5m2" else torch.float8_e4m3fn
    sinks = None if mla or impl.sinks is None else impl.sinks.dtype
    capped = not mla and bool(impl.logits_soft_cap)
    cache_dtype = narrow if fp8 else dtype
    return KernelKey(spec, dtype, cache_dtype, capped, sinks, live_scales=fp8, lse=ranks > 1)


def _require_served_features(layer: Any, mla: bool, fp8: bool, ranks: int) -> None:
    """Raise `Unsupported` if the layer has a feature that our kernels lack."""
    impl, scales = causal_impl(layer), (layer._q_scale, layer._k_scale, layer._v_scale)
    features = {
        "FP8 scales that are not one float32 for each layer": fp8
        and any((scale.numel(), scale.dtype) != (1, torch.float32) for scale in scales)
    }
    if ranks > 1:
        features |= {
            "a window under context parallelism": bool(sliding_window(layer)),
            "no MLA under context parallelism": not mla,
            # Another rank may run stock's kernel, so ours must have its base.
            "a log-sum-exp in base 2": not impl.lse_base_on_e,
        }
    if not mla:
        features |= {
            "ALiBi": impl.alibi_slopes is not None,
            "cross-attention": layer.attn_type != AttentionType.DECODER,
            "chunked local attention": getattr(impl, "chunk_lookback", -1) >= 0,
            f"a logit cap above {MAX_LOGIT_CAP}": (impl.logits_soft_cap or 0) > MAX_LOGIT_CAP,
            UNEQUAL_WIDTHS: layer.head_size_v != layer.head_size,
            "a cache that is written as it is read": (
                layer.attn_backend.forward_includes_kv_cache_update
            ),
        }
    if found := [feature for feature, present in features.items() if present]:
        raise Unsupported(lacking_feature(found[0]))
