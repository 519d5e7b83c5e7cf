"""A V4 or DSA model's attention and indexer in SGLang."""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial

from ....engines.sglang.modes import INDEXER_ALONE
from ....engines.sglang.sparse.indexers import (
    StockForm,
    require_indexer_route,
    require_plain_indexer,
    shapes_of,
)
from ....errors import BadInput
from ....planner.devices import SM90, Gpu
from ....planner.indexer import Indexer, default_tiling
from ....planner.indexer_plan import choose_indexer_route
from ....planner.models import SparseModel, V4Model
from ....planner.pins import Pins, indexer_pins_warning
from ....planner.routing import Route
from ....planner.tables.shelf import Shelf
from ....serving.engine import installed_release
from ....serving.sglang.ranks import (
    captured_batches,
    with_draft_defaults,
    with_sparse_context_parallelism,
)
from ....serving.sglang.variables import is_on
from ..findings import Findings, adaptive_warning
from ..prospect import Prospect
from ..sparse import Scoring, route_sparse
from .sparse_layers import sparse_layers

OVERLAP = "SGLANG_OPT_USE_MULTI_STREAM_OVERLAP"


def foresee_sparse(model: SparseModel, prospect: Prospect, found: Findings) -> None:
    gpu, environment, is_v4 = prospect.gpu, prospect.environment, isinstance(model, V4Model)
    if is_v4 and gpu.architecture != SM90 and is_on(environment, OVERLAP, default=True):
        found.warnings.append(
            f"on sm120, operators have cured V4's corrupt output under load with {OVERLAP}=0. "
            "That is SGLang's setting, and is the same with stock attention"
        )
    served = with_sparse_context_parallelism(with_draft_defaults(prospect.served, architecture=""))
    layers, cache = sparse_layers(model, prospect.checkpoint, served, gpu, environment)
    tokens, batches = _verified_tokens(served, found), captured_batches(served, is_v4)
    scoring = route_sparse(
        layers, prospect, found, cache=cache, batches=batches, tokens=tokens,
        score=partial(_scoring, model, prospect, batches, tokens),
    )  # fmt: skip
    if scoring.ours and (pins := prospect.settings.pins).of_indexer:
        _check_indexer_pins(scoring.ours, gpu, pins, found)


def _scoring(
    model: SparseModel, prospect: Prospect, batches: Sequence[int], tokens: int, shelf: Shelf
) -> Scoring:
    gpu, forced = prospect.gpu, prospect.settings.pins.force_ours
    try:
        if not (shapes := _indexers(model, prospect.served, tokens, gpu, prospect.environment)):
            return Scoring({})
        require_indexer_route(gpu, shapes, forced, shelf)
    except StockForm as error:
        return Scoring(dict.fromkeys(batches, Route(False, str(error))))
    own = shapes[-1]
    routes = {
        batch: choose_indexer_route(gpu, own, batch * tokens // own.tokens, forced, shelf)
        for batch in batches
    }
    return Scoring(routes, shapes, INDEXER_ALONE)


def _check_indexer_pins(indexers: Sequence[Indexer], gpu: Gpu, pins: Pins, found: Findings) -> None:
    found.warnings.append(indexer_pins_warning(pins))
    try:
        for indexer in indexers:
            default_tiling(indexer, gpu.architecture, pins)
    except BadInput as error:
        found.problems.append(f"the indexer would not be ours: {error}")


def _verified_tokens(served: argparse.Namespace, found: Findings) -> int:
    """Each is a row of attention, whichever algorithm drafted it."""
    if not (algorithm := served.speculative_algorithm):
        return 1
    if not (drafts := served.speculative_num_draft_tokens):
        found.warnings.append(
            f"{algorithm} is checked at one token to a request. "
            "For its own routes, give --speculative-num-draft-tokens"
        )
    elif served.speculative_adaptive:
        found.warnings.append(adaptive_warning(drafts))
    return int(drafts or 1)


def _indexers(
    model: SparseModel, served: argparse.Namespace, tokens: int, gpu: Gpu,
    environment: Mapping[str, str],
) -> list[Indexer]:  # fmt: skip
    """The last is the one that captured graphs run. Raises `StockForm` as the server does."""
    if isinstance(model, V4Model):
        if model.index_ratio not in model.compress_ratios:
            return []
        pytorch = _scores_in_pytorch(gpu, environment)
        require_plain_indexer(fp4=served.enable_deepseek_v4_fp4_indexer, pytorch=pytorch)
    ragged = environment.get("SGLANG_RAGGED_VERIFY_MODE") == "compact"
    try:
        return shapes_of(model.indexer(), 1 if ragged else tokens)
    except BadInput as error:
        raise StockForm(str(error).removeprefix("--model: ")) from None


def _scores_in_pytorch(gpu: Gpu, environment: Mapping[str, str]) -> bool:
    """On sm120 both variables are on by default. SGLang 0.5.17 insists on that."""
    on_sm120 = gpu.architecture != SM90
    tilelang = is_on(environment, "SGLANG_OPT_USE_TILELANG_INDEXER", default=on_sm120)
    pytorch = is_on(environment, "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", default=on_sm120)
    insists = on_sm120 and installed_release("sglang") == "0.5.17"
    return pytorch and not tilelang and not insists
