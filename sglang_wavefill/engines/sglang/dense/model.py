"""Reads what each decode attention layer is from the loaded model, and refuses what we lack."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention

from ....decode.dense.arguments import FP8S, HALVES
from ....decode.dense.kind import Kind
from ....errors import Unsupported
from ....planner.dense.layers import DenseLayer
from .pools import Pool

# These read the stock backend's decode metadata themselves, or add to its scores.
SPECIAL_ARCHITECTURES = ("Inkling", "Dots3", "MuseSpark", "MuseGlimmer", "MiniCPMSALA")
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


def read_model(runner: Any, pool: Pool) -> tuple[dict[int, Site], list[Kind]]:
    """The site of each layer id, and each kind of kernel that the model will call."""
    architecture = runner.model_config.hf_config.architectures[0]
    if architecture.startswith(SPECIAL_ARCHITECTURES):
        raise Unsupported(f"{architecture} needs more of its backend than plain attention")
    if runner.dtype not in HALVES:
        raise Unsupported(f"the model runs in {runner.dtype}, not bfloat16 or float16")
    sites: dict[int, Site] = {}
    kinds: dict[Kind, None] = {}
    for parent in runner.model.modules():
        for layer in (child for child in parent.children() if isinstance(child, RadixAttention)):
            if pool.mla and layer.qk_head_dim != pool.keys(layer).shape[-1]:
                continue  # MLA's other form, which only prefill uses.
            _require_plain(runner, layer)
            kind = _kind_of(runner.dtype, pool, parent, layer)
            site = Site(kind.layer, pool.has_own_slots(layer))
            if sites.setdefault(layer.layer_id, site) != site:
                raise Unsupported(f"layer {layer.layer_id} attends in more than one way")
            kinds[kind] = None
    if not sites:
        raise Unsupported(f"{architecture} has no attention layer that decodes")
    return sites, [*kinds]


def _require_plain(runner: Any, layer: Any) -> None:
    features = [what for name, what in SPECIAL_ATTRIBUTES.items() if getattr(layer, name, None)]
    if layer.xai_temperature_len > 0:
        features.append("a temperature that modifies their scores")
    if getattr(layer, "use_irope", False) and runner.attention_chunk_size:
        features.append("chunked local attention")
    if getattr(runner, "prefill_aware_swa", False):
        features.append("a window that keeps the prompt")
    if features:
        raise Unsupported(f"the model has layers with {features[0]}")


def _kind_of(dtype: torch.dtype, pool: Pool, parent: torch.nn.Module, layer: Any) -> Kind:
    cache = pool.keys(layer)
    if cache.dtype not in (dtype, *FP8S):
        raise Unsupported(f"the KV cache is {cache.dtype}, under a model in {dtype}")
    pool.scales(layer, cache)
    # The layer's size counts the keys before the newest, as FlashAttention's does.
    window = layer.sliding_window_size + 1
    heads, dims = (layer.tp_q_head_num, layer.tp_k_head_num), (layer.qk_head_dim, layer.v_head_dim)
    try:
        shape = DenseLayer(*heads, *dims, pool.mla, cache.dtype in FP8S, window)
    except ValueError as error:
        raise Unsupported(f"the model's attention has a shape that we lack: {error}") from None
    sinks = [p.dtype for name, p in parent.named_parameters(recurse=False) if "sink" in name]
    return Kind(shape, dtype, cache.dtype, layer.logit_cap > 0, sinks[0] if sinks else None)
