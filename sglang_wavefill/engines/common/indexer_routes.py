"""Which of a sparse model's indexers are ours, in any engine.

The server and `wavefill check` both ask here, so this module does not import torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.ops.indexer.config import default_config
from sglang_wavefill.ops.indexer.plan import choose_indexer_route
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import SAMPLE_BATCHES, indexer_overrides_warning
from sglang_wavefill.planner.plan import MAX_TOKENS, Route
from sglang_wavefill.race.indexer import TOGETHER, IndexerRace
from sglang_wavefill.tables.lookup import TunedTables

from .check_report import CheckReport
from .predict import ServerConfig
from .predict_sparse import IndexerRoutes, forecast_for


class KeepStockIndexer(Unsupported):
    """Raised for an indexer that stays stock by design and not by a fault, so STRICT allows it."""


def indexer_of(heads: int, ratio: int) -> IndexerSpec:
    """Return an indexer's spec, or raise `KeepStockIndexer` if our kernel lacks it."""
    try:
        return IndexerSpec(heads, ratio=ratio)
    except ValueError as error:
        raise KeepStockIndexer(str(error)) from None


def spec_for_tokens(indexer: IndexerSpec, tokens: int) -> IndexerSpec:
    """Return the indexer's spec for a step in which each request has `tokens` tokens.

    They share the request's keys, in the largest equal groups that the kernel takes.
    """
    group_size = max(count for count in range(1, MAX_TOKENS + 1) if tokens % count == 0)
    return replace(indexer, tokens=group_size)


def indexer_specs(indexer: IndexerSpec, verified_tokens: int) -> list[IndexerSpec]:
    """Return every spec that the indexer needs, with that of a verify step last.

    A speculating server may also meet steps whose rows must be scored one by one.
    """
    return [*dict.fromkeys([indexer, spec_for_tokens(indexer, verified_tokens)])]


def require_indexer_route(
    gpu: Gpu, races: Sequence[IndexerRace], force_ours: bool, tuned_tables: TunedTables
) -> None:
    """Raise `KeepStockIndexer` if no batch size is ours, and no race can make it so."""
    if force_ours or tuned_tables.awaits_race:
        return
    for race in (each for each in races if each.stock == TOGETHER):
        # Our own measurements are of tokens scored apart, so they cannot stand in for this race.
        if not any(each.entry.stock for each in tuned_tables.in_use([race.spec])):
            raise KeepStockIndexer(
                f"DeepGEMM scores a request's {race.spec.tokens} tokens together, and ours has "
                "not been raced against that"
            )
    routes = [
        choose_indexer_route(gpu, race.spec, batch, force_ours, tuned_tables)
        for race in races
        for batch in (*SAMPLE_BATCHES, *tuned_tables.by_batch)
    ]
    if not any(route.ours for route in routes):
        raise KeepStockIndexer(f"every batch is routed to it: {routes[0].reason}")


def predict_indexer(
    find_races: Callable[[], Sequence[IndexerRace]], server: ServerConfig, batches: Sequence[int],
    tokens: int, tuned_tables: TunedTables,
) -> IndexerRoutes:  # fmt: skip
    """Return the indexer's route at each of `batches`, whose requests have `tokens` tokens.

    `find_races` gives a race for each of its shapes, of which captured graphs run the last. It
    raises `KeepStockIndexer` where the server does, or `BadInput` for a shape that we lack.
    """
    gpu, forced = server.gpu, server.settings.overrides.force_ours
    try:
        if not (races := find_races()):
            return IndexerRoutes({})
        for race in races:
            tuned_tables.keep_routes_against(race.spec, race.stock)
        require_indexer_route(gpu, races, forced, tuned_tables)
    except (BadInput, KeepStockIndexer) as error:
        reason = str(error).removeprefix("--model: ")
        return IndexerRoutes(dict.fromkeys(batches, Route(False, reason)))
    captured = races[-1]

    def route_at(batch: int) -> Route:
        groups = batch * tokens // captured.spec.tokens
        forecast = forecast_for(captured, groups, tuned_tables)
        return choose_indexer_route(gpu, captured.spec, groups, forced, forecast)

    return IndexerRoutes({batch: route_at(batch) for batch in batches}, [r.spec for r in races])


def check_indexer_overrides(
    indexers: Sequence[IndexerSpec], server: ServerConfig, report: CheckReport
) -> None:
    """Warn of any override of our indexer's config, and fail the check if it cannot be launched."""
    overrides = server.settings.overrides
    if not (indexers and overrides.of_indexer):
        return
    report.warnings.append(indexer_overrides_warning(overrides))
    try:
        for indexer in indexers:
            default_config(indexer, server.gpu.architecture, overrides)
    except BadInput as error:
        report.problems.append(f"the indexer would not be ours: {error}")
