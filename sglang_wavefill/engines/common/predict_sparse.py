"""The steps that both engines share in predicting a V4 or DSA model's server."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.plan import choose_route, cost_of_overrides, require_some_route
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.overrides import overrides_warning
from sglang_wavefill.planner.plan import SCRATCH_BYTES, Route, is_measured, unmeasured_warning
from sglang_wavefill.tables.lookup import TunedTables, installed_triton, load_tables

from .check_report import CheckReport, LayerReport
from .predict import ServerConfig

V4_CACHE = "V4's packed FP8 cache"


class IndexerRoutes(NamedTuple):
    """Which kernel a sparse model's indexer would use."""

    routes: Mapping[int, Route]
    """The route at each captured batch size."""
    ours: Sequence[IndexerSpec] = ()
    """The shapes that our indexer would be built for. There are none if it stays stock."""
    alone: str | None = None
    """What the server logs if it keeps our indexer beside stock attention, where it can."""


def require_bfloat16(dtype: str) -> None:
    if dtype != "bfloat16":
        raise Unsupported(f"the model runs in {dtype}, not bfloat16")


def require_v4_cache(kv_cache_dtype: str, packed: Sequence[str]) -> None:
    """Raise `Unsupported` unless the dtype is one of the engine's names for V4's `packed` cache."""
    if kv_cache_dtype not in packed:
        raise Unsupported(f"the KV cache is {kv_cache_dtype}, not V4's packed FP8")


def route_sparse(
    specs: list[SparseSpec], server: ServerConfig, report: CheckReport, *, cache: str,
    batches: Sequence[int], tokens: int, route_indexer: Callable[[TunedTables], IndexerRoutes],
) -> IndexerRoutes:  # fmt: skip
    """Add the routes of a sparse model's layers to `report`, and return its indexer's.

    Each of a request's `tokens` is a row of attention. `cache` describes the KV cache in words.
    """
    gpu, settings, overrides = server.gpu, server.settings, server.settings.overrides
    report.facts["attention"] = f"{specs[0].heads} heads on each rank, on {cache}"
    report.facts["attention"] += f"; verify {tokens}" * (tokens > 1)
    tuned_tables = load_tables(gpu, installed_triton(), settings.tuned_dir)
    report.problems += [
        f"a tuned table would be refused: {problem}" for problem in tuned_tables.refused
    ]

    indexer_routes = route_indexer(tuned_tables)
    report.facts["tables"] = tuned_tables.describe([*specs, *indexer_routes.ours], overrides)
    indexer_alone = None
    try:
        require_some_route(gpu, specs, overrides.force_ours, tuned_tables)
    except Unsupported as error:
        if not indexer_routes.alone:
            raise
        indexer_alone = f"{indexer_routes.alone}: {error}"

    for spec in specs:
        rows = {batch: batch * tokens for batch in batches}
        routes = {
            batch: choose_route(
                gpu, spec, count, overrides.force_ours, tuned_tables.find(spec, count)
            )
            for batch, count in rows.items()
        }
        report.layers += _layer_reports(spec.kind, routes)
    if all(each.route == "stock" for each in report.layers):
        report.problems.append(
            indexer_alone or "every layer is routed to stock, at each batch size that is captured"
        )
    report.layers += _layer_reports(IndexerSpec.kind, indexer_routes.routes)
    report.scratch_bytes = SCRATCH_BYTES
    if not is_measured(gpu) and not tuned_tables.in_use(specs):
        report.warnings.append(unmeasured_warning(gpu, tunable=True))
    if str(overrides):
        report.warnings.append(overrides_warning(overrides, gpu, specs, cost_of_overrides))
    if settings.fused_block and specs[0].layout == "v4":
        report.warnings.append(
            "SGLANG_WAVEFILL_FUSED_BLOCK=on runs pieces that may be slower than stock. Only the "
            "server can tell whether they fit its layers, and under STRICT it stops if they do not"
        )
    return indexer_routes


def _layer_reports(kind: str, routes: Mapping[int, Route]) -> Iterator[LayerReport]:
    """Yield one report for each run of batch sizes that share a route."""
    for _, run in groupby(routes.items(), key=lambda each: each[1].ours):
        (first, route), *rest = run
        last = rest[-1][0] if rest else first
        yield LayerReport(layer=kind, batches=(first, last), route=route.name, reason=route.reason)
