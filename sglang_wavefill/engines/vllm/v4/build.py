"""Takes over V4's decode, or says why it should stay stock.

V4's layers name their own backend and ignore the registry, so we extend their private
`_forward_decode`. The worker then makes sure that vLLM's graphs came through it.
"""

import inspect
from typing import Any

import torch
from vllm.models.deepseek_v4.attention import DeepseekV4Attention

from ....decode.device import describe_gpu
from ....decode.sparse.decoder import SparseDecoder
from ....errors import Unsupported
from ....planner.layers import v4_layers
from ....planner.plan import cost_of_pins
from ....planner.routing import require_some_route
from ....settings import Settings
from ...extend import extended
from ...report import PlanLog, Served, Tables
from ...sparse import (
    Attention,
    open_shelf,
    require_bf16,
    require_served_heads,
    require_served_ratios,
)
from ..modes import STOCK_INDEXER
from ..takeover import Takeover
from .attention import SEAM_PARAMETERS, WavefillV4Attention, ratio_of

EXTENDED = ("DeepseekV4FlashMLAAttention", "DeepseekV4FlashInferSM120Attention")
# Of the window, and of C4 and C128 at vLLM's 256 tokens to a block. Others use the same binaries.
CHECKED_PAGE_SIZES = (64, 64, 2)


def take_over_v4(
    model: torch.nn.Module, config: Any, device: torch.device, settings: Settings
) -> Takeover:
    """A draft model's layers are not among `model`'s, and stay stock."""
    modules: list[Any] = [m for m in model.modules() if isinstance(m, DeepseekV4Attention)]
    if not modules:
        raise Unsupported("the model has none of the V4 attention layers that we know")
    require_bf16(config.model_config.dtype)
    for module in modules:
        _require_plain(module)
    heads, window = modules[0].n_local_heads, modules[0].window_size
    require_served_heads(heads)
    require_served_ratios(ratios := set(map(ratio_of, modules)))
    top_k, limit = config.model_config.hf_text_config.index_topk, config.model_config.max_model_len
    layers = v4_layers(heads, ratios, top_k, limit, window)

    gpu, pins = describe_gpu(device, settings.sm_count), settings.pins
    shelf = open_shelf(gpu, settings)
    require_some_route(gpu, layers, pins.force_ours, shelf)
    decoder = SparseDecoder(gpu, device, heads, CHECKED_PAGE_SIZES, pins, shelf)
    attention = Attention(decoder, layers, PlanLog(layer.kind for layer in layers))
    description = f"{heads} heads within {type(modules[0]).__name__}"
    for place, module in enumerate(modules):
        module.__class__ = extended(module.__class__, WavefillV4Attention)
        module.wavefill = attention, place, settings
    tables = Tables(shelf.describe(layers, pins), found=bool(shelf.in_use(layers)))
    served = Served(description, layers, cost_of_pins, tables, STOCK_INDEXER)
    return Takeover(decoder, served, modules)


def _require_plain(module: Any) -> None:
    if type(module).__name__ not in EXTENDED:
        raise Unsupported(f"vLLM chose {type(module).__name__}, which we do not extend")
    parameters = tuple(inspect.signature(module._forward_decode).parameters)
    if parameters != SEAM_PARAMETERS:
        raise Unsupported(f"this vLLM's V4 `_forward_decode` takes other arguments: {parameters}")
    if module.kv_cache_dtype != "fp8_ds_mla":
        raise Unsupported(f"the KV cache is {module.kv_cache_dtype}, not V4's packed FP8")
