"""Foresees the routes of a V4 or DSA model, by the planner calls that a server makes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from ...errors import Unsupported
from ...planner.grid import SCRATCH_BYTES
from ...planner.indexer import Indexer
from ...planner.layers import Layer
from ...planner.pins import pins_warning
from ...planner.plan import cost_of_pins
from ...planner.routing import (
    Route,
    choose_route,
    is_measured,
    require_some_route,
    unmeasured_warning,
)
from ...planner.tables.shelf import Shelf, installed_triton, load_shelf
from .findings import Findings, LayerFinding
from .prospect import Prospect

V4_CACHE = "V4's packed FP8 cache"


class Scoring(NamedTuple):
    """What becomes of the indexer."""

    routes: Mapping[int, Route]
    """By batch size."""
    ours: Sequence[Indexer] = ()
    alone: str | None = None
    """What the server says if it keeps our indexer beside stock attention."""


def require_bfloat16(dtype: str) -> None:
    if dtype != "bfloat16":
        raise Unsupported(f"the model runs in {dtype}, not bfloat16")


def require_v4_cache(kv_cache_dtype: str, packed: Sequence[str]) -> None:
    if kv_cache_dtype not in packed:
        raise Unsupported(f"the KV cache is {kv_cache_dtype}, not V4's packed FP8")


def route_sparse(
    layers: list[Layer], prospect: Prospect, found: Findings, *, cache: str,
    batches: Sequence[int], tokens: int, score: Callable[[Shelf], Scoring],
) -> Scoring:  # fmt: skip
    """Each of a request's `tokens` is a row."""
    gpu, settings, pins = prospect.gpu, prospect.settings, prospect.settings.pins
    found.facts["attention"] = f"{layers[0].heads} heads on each rank, on {cache}"
    found.facts["attention"] += f"; verify {tokens}" * (tokens > 1)
    shelf = load_shelf(gpu, installed_triton(), settings.tuned_dir)
    found.problems += [f"a tuned table would be refused: {problem}" for problem in shelf.refused]

    scoring = score(shelf)
    found.facts["tables"] = shelf.describe([*layers, *scoring.ours], pins)
    indexer_alone = None
    try:
        require_some_route(gpu, layers, pins.force_ours, shelf)
    except Unsupported as error:
        if not scoring.alone:
            raise
        indexer_alone = f"{scoring.alone}: {error}"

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
    found.layers += _runs(Indexer.kind, scoring.routes)
    found.scratch_bytes = SCRATCH_BYTES
    if not is_measured(gpu) and not shelf.in_use(layers):
        found.warnings.append(unmeasured_warning(gpu, tunable=True))
    if str(pins):
        found.warnings.append(pins_warning(pins, gpu, layers, cost_of_pins))
    return scoring


def _runs(kind: str, routes: Mapping[int, Route]) -> Iterator[LayerFinding]:
    for _, run in groupby(routes.items(), key=lambda each: each[1].ours):
        (first, route), *rest = run
        last = rest[-1][0] if rest else first
        yield LayerFinding(layer=kind, batches=(first, last), route=route.name, reason=route.reason)
