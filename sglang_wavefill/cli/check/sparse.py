"""Foresees the routes of a V4 or DSA model's attention and indexer."""

import argparse
from collections.abc import Iterator, Mapping
from importlib import metadata
from itertools import groupby

from ...engines.sglang.modes import INDEXER_ALONE
from ...engines.sglang.sparse.indexers import (
    StockForm,
    require_indexer_route,
    require_plain_indexer,
    shapes_of,
)
from ...errors import BadInput, Unsupported
from ...planner.devices import SM90, Gpu
from ...planner.grid import SCRATCH_BYTES
from ...planner.indexer import Indexer, choose_indexer_route, default_tiling
from ...planner.models import Model, SparseModel
from ...planner.pins import Pins, indexer_pins_warning, pins_warning
from ...planner.plan import cost_of_pins
from ...planner.routing import (
    Route,
    choose_route,
    is_measured,
    require_some_route,
    unmeasured_warning,
)
from ...planner.tables.shelf import load_shelf
from ...serving.checkpoint import Checkpoint
from ...serving.engine import installed_release
from ...serving.sglang.ranks import (
    captured_batches,
    with_draft_defaults,
    with_sparse_context_parallelism,
)
from ...serving.sglang.variables import is_on
from ...settings import Settings
from .findings import Findings, LayerFinding, adaptive_warning
from .sparse_layers import sparse_layers

OVERLAP = "SGLANG_OPT_USE_MULTI_STREAM_OVERLAP"


def foresee_sparse(
    model: SparseModel, checkpoint: Checkpoint, served: argparse.Namespace, gpu: Gpu,
    settings: Settings, environment: Mapping[str, str], found: Findings,
) -> None:  # fmt: skip
    is_v4, pins = isinstance(model, Model), settings.pins
    if is_v4 and gpu.architecture != SM90 and is_on(environment, OVERLAP, default=True):
        found.warnings.append(
            f"on sm120, operators have cured V4's corrupt output under load with {OVERLAP}=0. "
            "That is SGLang's setting, and is the same with stock attention"
        )
    served = with_sparse_context_parallelism(with_draft_defaults(served, architecture=""))
    layers, cache = sparse_layers(model, checkpoint, served, gpu, environment)
    tokens, batches = _verified_tokens(served, found), captured_batches(served, is_v4)
    found.facts["attention"] = f"{layers[0].heads} heads on each rank, on {cache}"
    found.facts["attention"] += f"; verify {tokens}" * (tokens > 1)
    shelf = load_shelf(gpu, metadata.version("triton").partition("+")[0], settings.tuned_dir)
    found.problems += [f"a tuned table would be refused: {problem}" for problem in shelf.refused]

    indexers: list[Indexer] = []
    scored: dict[int, Route] = {}
    try:
        if shapes := _indexers(model, served, tokens, gpu, environment):
            require_indexer_route(gpu, shapes, pins.force_ours, shelf)
            indexers, own = shapes, shapes[-1]
            for batch in batches:
                groups = batch * tokens // own.tokens
                scored[batch] = choose_indexer_route(gpu, own, groups, pins.force_ours, shelf)
    except StockForm as error:
        scored = dict.fromkeys(batches, Route(False, str(error)))
    found.facts["tables"] = shelf.describe([*layers, *indexers], pins)
    indexer_alone = None
    try:
        require_some_route(gpu, layers, pins.force_ours, shelf)
    except Unsupported as error:
        if not indexers:
            raise
        indexer_alone = f"{INDEXER_ALONE}: {error}"

    for layer in layers:
        rows = {batch: batch * tokens for batch in batches}
        routes = {
            batch: choose_route(gpu, layer, count, pins.force_ours, shelf.find(layer, count))
            for batch, count in rows.items()
        }
        found.layers += _runs(layer.kind, routes)
    if all(each.route == "stock" for each in found.layers):
        found.problems.append(
            indexer_alone or "every layer is routed to stock, at each batch size that is captured"
        )
    found.layers += _runs(Indexer.kind, scored)
    found.scratch_bytes = SCRATCH_BYTES
    if not is_measured(gpu) and not shelf.in_use(layers):
        found.warnings.append(unmeasured_warning(gpu, tunable=True))
    if str(pins):
        found.warnings.append(pins_warning(pins, gpu, layers, cost_of_pins))
    if indexers and pins.of_indexer:
        _check_indexer_pins(indexers, gpu, pins, found)


def _check_indexer_pins(indexers: list[Indexer], gpu: Gpu, pins: Pins, found: Findings) -> None:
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
    if isinstance(model, Model):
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


def _runs(kind: str, routes: Mapping[int, Route]) -> Iterator[LayerFinding]:
    for _, run in groupby(routes.items(), key=lambda each: each[1].ours):
        (first, route), *rest = run
        last = rest[-1][0] if rest else first
        yield LayerFinding(layer=kind, batches=(first, last), route=route.name, reason=route.reason)
