"""Reads what each decode attention layer is from the loaded model, and refuses what we lack."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionType

from ....decode.dense.arguments import MAX_LOGIT_CAP
from ....decode.dense.kind import Kind
from ....errors import Unsupported
from ...dense import served_shape
from ..modes import is_fp8

TRITON = ("TritonAttentionBackend", "TritonMLABackend")
# By name, because importing them loads their libraries. Their subclasses have other layouts.
EXTENDED = (
    *(*TRITON, "FlashAttentionBackend", "FlashInferBackend"),
    *("FlashAttnMLABackend", "FlashMLABackend"),
)
CACHELESS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


def decode_layers(config: Any) -> Iterator[Any]:
    """A hybrid model's recurrent layers, and a vision tower's, are not attention that decodes."""
    for layer in config.compilation_config.static_forward_context.values():
        if not isinstance(layer, AttentionLayerBase) or isinstance(layer, MambaBase):
            continue
        if getattr(layer, "attn_type", None) in CACHELESS:
            continue
        if type(layer) not in (Attention, MLAAttention):
            raise Unsupported(f"the model has {type(layer).__name__} layers, which we do not serve")
        backend = layer.get_attn_backend()
        if backend.__name__ not in EXTENDED:
            raise Unsupported(f"vLLM chose {backend.__name__}, which we do not extend")
        yield layer


def kind_of(layer: Any, dtype: torch.dtype) -> Kind:
    impl, mla, fp8 = layer.impl, isinstance(layer, MLAAttention), is_fp8(layer.kv_cache_dtype)
    if not fp8 and layer.kv_cache_dtype not in ("auto", str(dtype).removeprefix("torch.")):
        raise Unsupported(f"the KV cache is {layer.kv_cache_dtype}, under a model in {dtype}")
    _require_plain(layer, mla, fp8)
    dims = layer.head_size, layer.kv_lora_rank if mla else layer.head_size_v
    window = getattr(layer, "sliding_window", None) or 0
    shape = served_shape((layer.num_heads, layer.num_kv_heads), dims, mla, fp8, window)
    narrow = torch.float8_e5m2 if layer.kv_cache_dtype == "fp8_e5m2" else torch.float8_e4m3fn
    sinks = None if mla or impl.sinks is None else impl.sinks.dtype
    capped = not mla and bool(impl.logits_soft_cap)
    return Kind(shape, dtype, narrow if fp8 else dtype, capped, sinks, live_scales=fp8)


def _require_plain(layer: Any, mla: bool, fp8: bool) -> None:
    impl, scales = layer.impl, (layer._q_scale, layer._k_scale, layer._v_scale)
    features = {
        "FP8 scales that are not one float32 for each layer": fp8
        and any((scale.numel(), scale.dtype) != (1, torch.float32) for scale in scales)
    }
    if not mla:
        features |= {
            "ALiBi": impl.alibi_slopes is not None,
            "cross-attention": layer.attn_type != AttentionType.DECODER,
            "chunked local attention": getattr(impl, "chunk_lookback", -1) >= 0,
            f"a logit cap above {MAX_LOGIT_CAP}": (impl.logits_soft_cap or 0) > MAX_LOGIT_CAP,
            "values of another width than their keys": layer.head_size_v != layer.head_size,
            "a cache that is written as it is read": (
                layer.attn_backend.forward_includes_kv_cache_update
            ),
        }
    if found := [feature for feature, present in features.items() if present]:
        raise Unsupported(f"the model has layers with {found[0]}")
