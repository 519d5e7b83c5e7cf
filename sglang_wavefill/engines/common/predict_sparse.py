"""The steps that both engines share in predicting a V4 or DSA model's server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.plan import choose_route, cost_of_overrides
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.overrides import overrides_warning
from sglang_wavefill.planner.plan import SCRATCH_BYTES, Route
from sglang_wavefill.race.base import Race
from sglang_wavefill.race.sparse import SparseRace
from sglang_wavefill.tables.lookup import TunedTables, forecast_tables

from .check_report import CheckReport
from .predict import ServerConfig, layer_reports

V4_CACHE = "V4's packed FP8 cache"


class Attention(NamedTuple):
    """A sparse model's attention on one rank."""

    specs: list[SparseSpec]
    cache: str
    """The KV cache, in words."""
    stock: str
    """The kernel that the engine would run."""


class IndexerRoutes(NamedTuple):
    """Which kernel a sparse model's indexer would use."""

    routes: Mapping[int, Route]
    """The route at each captured batch size."""
    ours: Sequence[IndexerSpec] = ()
    """The shapes that our indexer would be built for. There are none if it stays stock."""


def require_bfloat16(dtype: str) -> None:
    if dtype != "bfloat16":
        raise Unsupported(f"the model runs in {dtype}, not bfloat16")


def require_v4_cache(kv_cache_dtype: str, packed: Sequence[str]) -> None:
    """Raise `Unsupported` unless the dtype is one of the engine's names for V4's `packed` cache."""
    if kv_cache_dtype not in packed:
        raise Unsupported(f"the KV cache is {kv_cache_dtype}, not V4's packed FP8")


def cannot_race(race: Race) -> str:
    """Return the warning for a race that has no batches."""
    return f"{race} cannot be raced, because we cannot call that kernel outside a server"


def forecast_for(race: Race, batch: int, tuned_tables: TunedTables) -> TunedTables:
    """Return the tables, which await no race at a batch past those that the server would race."""
    is_raced = batch <= max(race.batches, default=0)
    return tuned_tables if is_raced else replace(tuned_tables, awaits_race=False)


def route_sparse(
    specs: list[SparseSpec], races: Sequence[SparseRace], server: ServerConfig,
    report: CheckReport, *, cache: str, batches: Sequence[int], tokens: int,
    route_indexer: Callable[[TunedTables], IndexerRoutes],
) -> IndexerRoutes:  # fmt: skip
    """Add the routes of a sparse model's layers to `report`, and return its indexer's.

    Each of a request's `tokens` is a row of attention. `cache` describes the KV cache in words.
    """
    gpu, settings, overrides = server.gpu, server.settings, server.settings.overrides
    report.facts["attention"] = f"{specs[0].heads} heads on each rank, on {cache}"
    report.facts["attention"] += f"; verify {tokens}" * (tokens > 1)
    tuned_tables = forecast_tables(gpu, settings)
    for race in races:
        tuned_tables.keep_routes_against(race.spec, race.stock)
    report.problems += [
        f"a tuned table would be refused: {problem}" for problem in tuned_tables.refused
    ]

    indexer_routes = route_indexer(tuned_tables)
    report.facts["tables"] = tuned_tables.describe([*specs, *indexer_routes.ours], overrides)

    for spec in specs:
        rows = {batch: batch * tokens for batch in batches}
        routes = {
            batch: choose_route(
                gpu, spec, count, overrides.force_ours, forecast_for(races[0], count, tuned_tables)
            )
            for batch, count in rows.items()
        }
        report.layers += layer_reports(spec.kind, routes)
    if all(each.route == "stock" and not each.awaits_race for each in report.layers):
        # What a race has decided is no fault in the server's settings.
        is_raced = any(each.entry.stock for each in tuned_tables.in_use(specs))
        (report.warnings if is_raced else report.problems).append(
            f"every layer is routed to stock, at each batch size that is captured: "
            f"{report.layers[0].reason}"
        )
    report.layers += layer_reports(IndexerSpec.kind, indexer_routes.routes)
    report.scratch_bytes = SCRATCH_BYTES
    if not races[0].batches and not overrides.force_ours:
        report.warnings.append(cannot_race(races[0]))
    if str(overrides):
        report.warnings.append(overrides_warning(overrides, gpu, specs, cost_of_overrides))
    if settings.fused_block and specs[0].layout == "v4":
        report.warnings.append(
            "SGLANG_WAVEFILL_FUSED_BLOCK=on runs pieces that may be slower than stock. Only the "
            "server can tell whether they fit its layers, and under STRICT it stops if they do not"
        )
    return indexer_routes
