"""The interface by which `wavefill check` predicts a server, and the steps that engines share.

A prediction makes the same planner calls as the server would, but needs no torch and no engine.
"""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Protocol

from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.models.checkpoint import Checkpoint
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.sparse import SparseModel
from sglang_wavefill.ops.dense import plan as dense
from sglang_wavefill.ops.dense.plan import require_dense_route
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.plan import choose_route, cost_of_overrides, require_some_route
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import overrides_warning
from sglang_wavefill.planner.plan import SCRATCH_BYTES, Route, is_measured, unmeasured_warning
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables, installed_triton, load_tables

from .check_report import CheckReport, LayerReport

V4_CACHE = "V4's packed FP8 cache"


@dataclass(frozen=True)
class ServerConfig:
    """Everything about a server that decides what it would run."""

    checkpoint: Checkpoint
    server_args: argparse.Namespace
    """The engine's arguments, from `ServeCommand.parse`."""
    environment: Mapping[str, str]
    gpu: Gpu
    settings: Settings


class Predictor(Protocol):
    """Predicts what one engine's server would run.

    Its methods raise `Unsupported` where the whole server would keep stock attention.
    """

    plugin_group: str
    """The entry-point group in which the engine looks for our plugin."""
    plugins_variable: str
    """The environment variable that limits which plugins the engine loads."""

    @property
    def tested_releases(self) -> Sequence[str]:
        """The engine's releases that our tests run against, oldest first."""

    def loads_plugin(self, listed: str) -> bool:
        """Return whether our plugin loads when `plugins_variable` has the value `listed`."""

    def is_flagged(self, server_args: argparse.Namespace) -> bool:
        """Return whether the arguments ask for wavefill."""

    def add_flag(self, server_args: argparse.Namespace) -> None:
        """Change the arguments in place to what they would be with our flag."""

    def why_idle(self, server_args: argparse.Namespace) -> str | None:
        """Return why such a server never decodes, or `None` if it does."""

    def require_flag_to_arrive(self, server_args: argparse.Namespace) -> None:
        """Raise if another argument would keep our flag from the processes that decode."""

    def require_mode(self, server_args: argparse.Namespace, environment: Mapping[str, str]) -> None:
        """Raise for a server mode in which we serve no model."""

    def predict_dense(self, model: DenseModel, server: ServerConfig, report: CheckReport) -> None:
        """Add a dense model's routes, memory and warnings to `report`."""

    def predict_sparse(self, model: SparseModel, server: ServerConfig, report: CheckReport) -> None:
        """Add a sparse model's routes, memory and warnings to `report`."""


class IndexerRoutes(NamedTuple):
    """Which kernel a sparse model's indexer would use."""

    routes: Mapping[int, Route]
    """The route at each captured batch size."""
    ours: Sequence[IndexerSpec] = ()
    """The shapes that our indexer would be built for. There are none if it stays stock."""
    alone: str | None = None
    """What the server logs if it keeps our indexer beside stock attention, where it can."""


@contextmanager
def bad_shapes_as_unsupported() -> Iterator[None]:
    """Raise `Unsupported` in place of `BadInput`.

    A shape that is a mistake to `wavefill plan` is, to a server, a reason to keep stock.
    """
    try:
        yield
    except BadInput as error:
        raise Unsupported(str(error).removeprefix("--model: ")) from None


def adaptive_warning(drafts: int) -> str:
    """Return the warning that only one of adaptive speculation's draft counts is checked."""
    return (
        f"adaptive speculation is checked at {drafts} draft tokens. "
        "Each other number has its own route, scratch and index lists"
    )


def require_dense_dtype(server: ServerConfig) -> None:
    """Raise `Unsupported` for a dense model whose dtype no engine's backend serves."""
    if server.server_args.dtype in ("float", "float32"):
        raise Unsupported("the model runs in float32, not bfloat16 or float16")


def dense_specs(
    model: DenseModel, server: ServerConfig, report: CheckReport, *, tp_size: int, fp8: bool,
    tokens: int = 1,
) -> list[DenseSpec]:  # fmt: skip
    """Return the shapes on one rank of the layers that our kernels take, and note them in `report`.

    The other kinds are noted as stock. `fp8` is whether the command asks for an FP8 cache, which
    the checkpoint may do too.
    """
    by_checkpoint = server.server_args.kv_cache_dtype == "auto" and server.checkpoint.fp8_cache
    with bad_shapes_as_unsupported():
        specs, lacking = model.kinds(tp_size, by_checkpoint or fp8, tokens)
    for kind, reason in lacking.items():
        keep_stock(kind, reason, report)
    report.facts["attention"] = f"{' and '.join(map(str, specs))} on each rank"
    report.facts["attention"] += "; the checkpoint asks for its FP8 cache" * by_checkpoint
    return specs


def keep_stock(kind: str, reason: str, report: CheckReport) -> None:
    """Note that one kind of dense layer stays stock. `route_dense` then fills in its batches."""
    report.layers.append(LayerReport(layer=kind, batches=(1, 1), route="stock", reason=reason))


def route_dense(
    specs: Sequence[DenseSpec], server: ServerConfig, report: CheckReport, *, max_requests: int,
    stock_is_triton: bool,
) -> list[DenseSpec]:  # fmt: skip
    """Add each spec's route to `report`, and return those that are ours.

    Like `choose_layers` in the server, it raises `Unsupported` if there are none.
    """
    gpu, overrides, ours = server.gpu, server.settings.overrides, {}
    for spec in specs:
        try:
            ours[spec] = require_dense_route(gpu, spec, overrides.force_ours, stock_is_triton)
        except Unsupported as error:
            keep_stock(spec.kind, str(error), report)
    stock = report.layers
    if not ours:
        raise Unsupported("; ".join(dict.fromkeys(each.reason for each in stock)))
    specs, batches = [*ours], (1, max_requests)
    report.layers = [
        LayerReport(layer=spec.kind, batches=batches, route="ours", reason=route.reason)
        for spec, route in ours.items()
    ] + [each.model_copy(update={"batches": batches}) for each in stock]
    report.warnings += [f"the {each.layer} layers stay stock: {each.reason}" for each in stock]
    report.scratch_bytes = max(dense.scratch_bound(spec, overrides) for spec in specs)
    if not is_measured(gpu):
        report.warnings.append(unmeasured_warning(gpu, tunable=False))
    if str(overrides):
        report.warnings.append(overrides_warning(overrides, gpu, specs, dense.cost_of_overrides))
    return specs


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
