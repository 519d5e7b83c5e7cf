"""Builds the V4 backend, or says why the stock one should stay."""

from typing import Any

import torch
import triton
from sglang.srt.runtime_context import get_parallel

from ....decode.decoder import SparseDecoder
from ....decode.device import describe_gpu
from ....errors import Unsupported
from ....log import warn_once
from ....planner.layers import LAYER_KINDS, MAX_HEADS, Layer, v4_layers
from ....planner.plan import cost_of_pins
from ....planner.routing import require_some_route
from ....planner.tables.shelf import load_shelf
from ....settings import Settings
from ...report import Served, Tables
from . import releases
from .backend import WavefillV4Backend


def build_v4(stock: Any, runner: Any, settings: Settings) -> tuple[Any, Served]:
    if runner.dtype != torch.bfloat16:
        raise Unsupported(f"the model runs in {runner.dtype}, not bfloat16")
    if type(stock) is not WavefillV4Backend.__base__:
        raise Unsupported(f"SGLang chose {type(stock).__name__}, which we do not extend")
    releases.require_hooks(stock)
    pool = stock.token_to_kv_pool
    ratios = releases.layer_ratios(pool)
    if others := set(ratios.values()) - set(LAYER_KINDS):
        raise Unsupported(f"layers with compress ratio {sorted(others)} are not served")
    if others_named := releases.cache_layouts(pool) - {"v4"}:
        raise Unsupported(f"the KV cache layout is {', '.join(sorted(others_named))}, not v4")

    device = torch.device(runner.device, runner.gpu_id)
    gpu = describe_gpu(device, settings.sm_count)
    layers = _layers(runner, set(ratios.values()))
    shelf = load_shelf(gpu, triton.__version__, settings.tuned_dir)
    for problem in shelf.refused:
        warn_once(f"a tuned table is refused: {problem}")
    require_some_route(gpu, layers, settings.pins.force_ours, shelf)

    extra_pages = {pool.get_extra_key_page_size(i) for i, ratio in ratios.items() if ratio}
    page_sizes = (releases.window_page_size(pool), *sorted(extra_pages))
    decoder = SparseDecoder(gpu, device, layers[0].heads, page_sizes, settings.pins, shelf)
    tables = Tables(shelf.describe(layers, settings.pins), found=bool(shelf.in_use(layers)))
    served = Served(f"{layers[0].heads} heads", layers, cost_of_pins, tables)
    return WavefillV4Backend(runner, layers, decoder, settings), served


def _layers(runner: Any, ratios: set[int]) -> list[Layer]:
    """As the config describes them, and so as `wavefill plan` and `tune` do."""
    config, parallel = runner.model_config, get_parallel()
    heads = config.num_attention_heads // parallel.attn_tp_size
    if parallel.enable_cp_decode_attn_tp:  # Context-parallel ranks then share decode's heads too.
        heads //= parallel.attn_cp_size
    if heads > MAX_HEADS:
        raise Unsupported(f"{heads} heads per rank is past the limit of {MAX_HEADS}")
    return v4_layers(heads, ratios, config.hf_text_config.index_topk, config.context_len)
