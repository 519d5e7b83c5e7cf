"""Reads what each decode attention layer is from the loaded model, and refuses what we lack."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

from ....decode.dense.arguments import FP8S, MAX_LOGIT_CAP
from ....decode.dense.kind import Kind
from ....errors import Unsupported
from ....planner.dense.layers import DenseLayer
from ...dense import require_half, served_shape
from ..modes import require_plain_architecture
from .pools import Pool

SINK_NAMES = ("sinks", "attention_sink_bias")
SPECIAL_ATTRIBUTES = {
    "is_cross_attention": "cross-attention",
    "out_dtype": "a result dtype of their own",
    "window_anchor_at_start": "a window with an anchor",
}


@dataclass(frozen=True)
class Site:
    """Layers at one site share their index lists and their schedule."""

    layer: DenseLayer
    own_slots: bool


def read_model(runner: Any, pool: Pool, tokens: int) -> tuple[dict[int, Site], list[Kind]]:
    """The site of each layer id, and each kind of kernel that the model will call."""
    architecture = runner.model_config.hf_config.architectures[0]
    require_plain_architecture(architecture)
    require_half(runner.dtype)
    sites: dict[int, Site] = {}
    kinds: dict[Kind, None] = {}
    for parent, layer in _decode_layers(runner.model, pool):
        _require_plain(runner, layer, tokens)
        kind = _kind_of(runner.dtype, pool, parent, layer, tokens)
        site = Site(kind.layer, pool.has_own_slots(layer))
        if sites.setdefault(layer.layer_id, site) != site:
            raise Unsupported(f"layer {layer.layer_id} attends in more than one way")
        kinds[kind] = None
    if not sites:
        raise Unsupported(f"{architecture} has no attention layer that decodes")
    return sites, [*kinds]


def window_of(layer: Any) -> int:
    """As for FlashAttention, the layer's size counts the keys before the newest. None is -1."""
    return int(layer.sliding_window_size) + 1


def _decode_layers(model: torch.nn.Module, pool: Pool) -> Iterator[tuple[torch.nn.Module, Any]]:
    """Each with the module that holds it."""
    for parent in model.modules():
        # Under `--model-impl transformers` they are in a plain dict.
        for layer in (*parent.children(), *getattr(parent, "attention_instances", {}).values()):
            if not isinstance(layer, RadixAttention) or not pool.has_keys(layer):
                continue
            try:
                width = pool.keys(layer).shape[-1]
            except (LookupError, ValueError):
                raise Unsupported(f"attention layer {layer.layer_id} has no KV cache") from None
            if not pool.mla or layer.qk_head_dim == width:  # Only prefill uses MLA's other form.
                yield parent, layer


def _require_plain(runner: Any, layer: Any, tokens: int) -> None:
    features = [what for name, what in SPECIAL_ATTRIBUTES.items() if getattr(layer, name, None)]
    if layer.xai_temperature_len > 0:
        features.append("a temperature that modifies their scores")
    if getattr(layer, "use_irope", False) and runner.attention_chunk_size:
        features.append("chunked local attention")
    if getattr(runner, "prefill_aware_swa", False):
        features.append("a window that keeps the prompt")
    if layer.logit_cap > MAX_LOGIT_CAP:
        features.append(f"a logit cap above {MAX_LOGIT_CAP}")
    if tokens > 1 and layer.attn_type != AttentionType.DECODER:
        features.append("attention that is not causal, in which drafts would see later ones")
    if features:
        raise Unsupported(f"the model has layers with {features[0]}")


def _kind_of(
    dtype: torch.dtype, pool: Pool, parent: torch.nn.Module, layer: Any, tokens: int
) -> Kind:
    cache = pool.keys(layer)
    if cache.dtype not in (dtype, *FP8S):
        raise Unsupported(f"the KV cache is {cache.dtype}, under a model in {dtype}")
    if pool.mla and cache.dtype in FP8S and layer.k_scale is not None and layer.k_scale != 1:
        raise Unsupported("SGLang's prefill backends disagree on how to scale an FP8 MLA cache")
    heads, dims = (layer.tp_q_head_num, layer.tp_k_head_num), (layer.qk_head_dim, layer.v_head_dim)
    shape = served_shape(heads, dims, pool.mla, cache.dtype in FP8S, window_of(layer), tokens)
    # Only a guess, to compile early. The decoder checks any other kind at its first call.
    parameters = parent.named_parameters(recurse=False)
    sinks = next((p.dtype for name, p in parameters if name in SINK_NAMES), None)
    live_scales = pool.scales(layer, cache).live is not None
    return Kind(shape, dtype, cache.dtype, layer.logit_cap > 0, sinks, live_scales)
