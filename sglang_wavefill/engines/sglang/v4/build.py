"""Builds the V4 backend, or says why the stock one should stay."""

from functools import partial
from typing import Any

from ....errors import Unsupported
from ....planner.layers import V4_INDEX_RATIO, v4_layers
from ....settings import Settings
from ...report import Served
from ...sparse import require_served_ratios
from ..sparse.build import build_parts, decoded_heads, require_plain_backend
from . import releases
from .backend import WavefillV4Backend
from .indexer import find_indexer


def build_v4(stock: Any, runner: Any, settings: Settings) -> tuple[Any, Served]:
    require_plain_backend(stock, runner, WavefillV4Backend.__base__)
    releases.require_hooks(stock)
    pool = stock.token_to_kv_pool
    ratios = releases.layer_ratios(pool)
    kinds = set(ratios.values())
    require_served_ratios(kinds)
    if others_named := releases.cache_layouts(pool) - {"v4"}:
        raise Unsupported(f"the KV cache layout is {', '.join(sorted(others_named))}, not v4")

    config, heads = runner.model_config, decoded_heads(runner)
    layers = v4_layers(heads, kinds, config.hf_text_config.index_topk, config.context_len)
    extra_pages = {pool.get_extra_key_page_size(i) for i, ratio in ratios.items() if ratio}
    page_sizes = (releases.window_page_size(pool), *sorted(extra_pages))
    find = partial(find_indexer, stock, runner) if V4_INDEX_RATIO in kinds else None
    parts, served = build_parts(stock, runner, settings, f"{heads} heads", layers, page_sizes, find)
    return WavefillV4Backend(runner, parts), served
