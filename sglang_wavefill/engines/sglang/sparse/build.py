"""Checks and compiles a sparse model's attention and indexer, each of which may stay stock."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_parallel

from ....decode.device import describe_gpu
from ....decode.indexer.scorer import Scorer
from ....decode.sparse.decoder import SparseDecoder
from ....errors import Unsupported
from ....log import warn_once
from ....planner.devices import Gpu
from ....planner.indexer import Indexer
from ....planner.layers import Layer
from ....planner.pins import indexer_pins_warning
from ....planner.plan import cost_of_pins
from ....planner.routing import require_some_route
from ....planner.tables.shelf import Shelf
from ....settings import Settings
from ... import missing_hook
from ...fallback import note_stock_indexer
from ...report import Served, Tables
from ...sparse import Attention, open_shelf, require_bf16, require_served_heads
from ..modes import INDEXER_ALONE
from .indexers import StockForm, require_indexer_route
from .scoring import CallSite, Scoring
from .steps import Steps


class Parts(NamedTuple):
    attention: Attention
    steps: Steps
    scoring: Scoring | None
    settings: Settings


def require_plain_backend(stock: Any, runner: Any, extended: type | None) -> None:
    require_bf16(runner.dtype)
    if type(stock) is not extended:
        raise Unsupported(f"SGLang chose {type(stock).__name__}, which we do not extend")


def decoded_heads(runner: Any) -> int:
    """As the config describes them, and so as `wavefill plan` and `tune` do."""
    parallel = get_parallel()
    heads: int = runner.model_config.num_attention_heads // parallel.attn_tp_size
    if parallel.enable_cp_decode_attn_tp:  # Context-parallel ranks then share decode's heads too.
        heads //= parallel.attn_cp_size
    require_served_heads(heads)
    return heads


def build_parts(
    stock: Any, runner: Any, settings: Settings, description: str, layers: Sequence[Layer],
    page_sizes: Sequence[int], find_indexer: Callable[[], CallSite] | None,
) -> tuple[Parts, Served]:  # fmt: skip
    """Raises `Unsupported` if attention fails its check, or if neither part would be ours.

    STRICT is a promise about attention, which an indexer of ours does not keep.
    """
    device = torch.device(runner.device, runner.gpu_id)
    gpu, pins = describe_gpu(device, settings.sm_count), settings.pins
    shelf = open_shelf(gpu, settings)

    steps, scoring, obstacle = Steps(stock, layers), None, None
    try:
        if find_indexer:
            scoring = _build_scoring(find_indexer(), gpu, device, shelf, steps, settings)
    except (Unsupported, ImportError, AttributeError) as error:
        if settings.strict and not isinstance(error, StockForm):
            raise
        obstacle = str(error) if isinstance(error, Unsupported) else missing_hook("SGLang", error)
    try:
        require_some_route(gpu, layers, pins.force_ours, shelf)
    except Unsupported as error:
        if settings.strict or not scoring:
            raise
        warn_once(f"{INDEXER_ALONE}: {error}")
        description += " (routed to stock)"

    heads, layout = layers[0].heads, layers[0].layout
    decoder = SparseDecoder(gpu, device, heads, page_sizes, pins, shelf, layout=layout)
    if obstacle:
        note_stock_indexer(obstacle)
    indexer = scoring.describe() if scoring else obstacle and f"stock indexer ({obstacle})"
    tunable: list[Layer | Indexer] = [*layers, *(scoring.indexers if scoring else ())]
    tables = Tables(shelf.describe(tunable, pins), found=bool(shelf.in_use(layers)))
    served = Served(description, layers, cost_of_pins, tables, indexer)
    return Parts(Attention(decoder, layers, steps.log), steps, scoring, settings), served


def _build_scoring(
    site: CallSite, gpu: Gpu, device: torch.device, shelf: Shelf, steps: Steps, settings: Settings
) -> Scoring:
    getattr(site.module, site.name)  # A release without it is refused now, not at its first step.
    indexers = site.indexers(steps)
    require_indexer_route(gpu, indexers, settings.pins.force_ours, shelf)
    if settings.pins.of_indexer:
        warn_once(indexer_pins_warning(settings.pins))
    return Scoring(Scorer(gpu, device, indexers, settings.pins, shelf), site, steps, settings)
