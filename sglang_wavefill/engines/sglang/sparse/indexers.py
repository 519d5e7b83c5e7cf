"""Which indexers we score, and in what shapes. `wavefill check` asks here too, so no torch."""

from collections.abc import Sequence
from dataclasses import replace

from ....errors import Unsupported
from ....planner.devices import Gpu
from ....planner.indexer import Indexer
from ....planner.indexer_plan import choose_indexer_route
from ....planner.layers import MAX_TOKENS
from ....planner.pins import SAMPLE_BATCHES
from ....planner.tables.shelf import Shelf


class StockForm(Unsupported):
    """An indexer that stays stock by design, and not by a fault, so that STRICT allows it."""


def indexer_of(heads: int, ratio: int) -> Indexer:
    try:
        return Indexer(heads, ratio=ratio)
    except ValueError as error:
        raise StockForm(str(error)) from None


def require_plain_indexer(*, fp4: bool, pytorch: bool = False) -> None:
    if fp4:
        raise StockForm("its keys are FP4")
    if pytorch:
        raise StockForm("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH asks for the PyTorch one")


def sharing(indexer: Indexer, tokens: int) -> Indexer:
    """A request's `tokens` share its keys, in the largest equal groups that the kernel takes."""
    together = max(count for count in range(1, MAX_TOKENS + 1) if tokens % count == 0)
    return replace(indexer, tokens=together)


def shapes_of(indexer: Indexer, verified_tokens: int) -> list[Indexer]:
    """A speculating server may also meet steps whose rows must be scored one by one."""
    return [*dict.fromkeys([indexer, sharing(indexer, verified_tokens)])]


def require_indexer_route(
    gpu: Gpu, indexers: Sequence[Indexer], force_ours: bool, shelf: Shelf
) -> None:
    routes = [
        choose_indexer_route(gpu, indexer, batch, force_ours, shelf)
        for indexer in indexers
        for batch in (*SAMPLE_BATCHES, *shelf.by_batch)
    ]
    if not any(route.ours for route in routes):
        raise StockForm(f"every batch is routed to it: {routes[0].reason}")
