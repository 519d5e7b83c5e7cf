"""Takes over a dense model's decode, or says why it should stay stock."""

from typing import Any

import torch

from ....decode.dense.check import check_page_packing
from ....errors import Unsupported
from ....planner.dense.layers import index_list_bytes
from ....settings import Settings
from ...dense import build_decoder, require_half
from ...extend import extended
from ...report import PlanLog
from ..modes import require_dense_mode, require_room_for_lists
from ..takeover import Takeover
from .backend import WavefillBackend
from .impl import Shared, WavefillGqa, WavefillMla
from .layers import TRITON, decode_layers, kind_of
from .steps import largest_graphed_batch


def take_over_dense(config: Any, device: torch.device, settings: Settings) -> Takeover:
    """No layer is changed until all have passed."""
    model = config.model_config
    _require_plain_mode(config)
    require_half(model.dtype)
    kinds = {layer: kind_of(layer, model.dtype) for layer in decode_layers(config)}
    if not kinds:
        raise Unsupported("the model has no attention layer that decodes")
    longest = max(kind.layer.keys_at(model.max_model_len) for kind in kinds.values())
    require_room_for_lists(config.scheduler_config.max_num_seqs, longest)

    stock = dict.fromkeys(layer.attn_backend.__name__ for layer in kinds)
    decoder, served = build_decoder(
        device, dict.fromkeys(kinds.values()), settings, " and ".join(stock),
        stock_is_triton=stock.keys() <= set(TRITON),
    )  # fmt: skip
    check_page_packing(device)
    shared = Shared(decoder, PlanLog(decoder.layers), settings)
    for layer, kind in kinds.items():
        impl = layer.impl
        impl.__class__ = extended(impl.__class__, WavefillMla if kind.layer.mla else WavefillGqa)
        impl.kind, impl.shared = kind, shared
        layer.attn_backend = extended(layer.attn_backend, WavefillBackend)
    list_bytes = index_list_bytes(
        decoder.layers, largest_graphed_batch(config), model.max_model_len
    )
    return Takeover(decoder, served, [layer.impl for layer in kinds], list_bytes)


def _require_plain_mode(config: Any) -> None:
    model = config.model_config
    masks = model.is_encoder_decoder, model.is_diffusion, model.is_mm_prefix_lm, model.rswa_window
    require_dense_mode(
        speculative=config.speculative_config is not None,
        fast_prefill=config.cache_config.kv_sharing_fast_prefill,
        special_mask=any(masks) or config.attention_config.use_non_causal,
    )
