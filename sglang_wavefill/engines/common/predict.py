"""Predicts for `wavefill check` what a server would run, by the planner calls that it makes."""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import BaseModel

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
from sglang_wavefill.printing import format_table
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables, installed_triton, load_tables


class LayerReport(BaseModel):
    layer: str
    batches: tuple[int, int]
    """The first and the last of a run of captured batch sizes that share a route."""
    route: Literal["ours", "stock"]
    reason: str


class CheckReport(BaseModel):
    format_version: Literal[1] = 1
    ok: bool = True
    engine: str
    facts: dict[str, str] = {}
    settings: dict[str, Any] | None = None
    layers: list[LayerReport] = []
    scratch_bytes: int | None = None
    index_list_bytes: int | None = None
    warnings: list[str] = []
    problems: list[str] = []

    def as_text(self) -> str:
        facts = dict(self.facts)
        if self.scratch_bytes is not None:
            facts["scratch"] = f"{self.scratch_bytes / 2**20:.3g} MiB on each rank"
        if self.index_list_bytes:
            facts["index lists"] = f"up to {self.index_list_bytes / 2**20:,.1f} MiB on each rank"
        lines = [f"{name:12}{fact}" for name, fact in facts.items()]
        if self.layers:
            rows = [
                {"layer": each.layer, "batches": _span(*each.batches), "runs on": each.route}
                for each in self.layers
            ]
            reasons = ["why", *(each.reason for each in self.layers)]
            lines += map("  ".join, zip(format_table(rows).splitlines(), reasons, strict=True))
        lines += [f"warning: {warning}" for warning in self.warnings]
        passed = "The check passed." if self.layers else "The settings passed."
        return "\n".join([*lines, passed if self.ok else "The check failed."])


def adaptive_warning(drafts: int) -> str:
    return (
        f"adaptive speculation is checked at {drafts} draft tokens. "
        "Each other number has its own route, scratch and index lists"
    )


def _span(first: int, last: int) -> str:
    return f"{first} to {last}" if last > first else str(first)


@dataclass(frozen=True)
class ServerConfig:
    checkpoint: Checkpoint
    server_args: argparse.Namespace
    """The engine's arguments."""
    environment: Mapping[str, str]
    gpu: Gpu
    settings: Settings


@contextmanager
def shapes_may_be_unserved() -> Iterator[None]:
    """What is a mistake to `wavefill plan` is, to a server, a reason to keep stock."""
    try:
        yield
    except BadInput as error:
        raise Unsupported(str(error).removeprefix("--model: ")) from None


class Predictor(Protocol):
    """Its methods raise `Unsupported` where the whole server would keep stock attention."""

    @property
    def tested_releases(self) -> Sequence[str]: ...

    plugin_group: str
    plugins_variable: str

    def loads_plugin(self, listed: str) -> bool:
        """Given the value of `plugins_variable`."""

    def is_flagged(self, server_args: argparse.Namespace) -> bool: ...

    def add_flag(self, server_args: argparse.Namespace) -> None: ...

    def why_idle(self, server_args: argparse.Namespace) -> str | None: ...

    def require_flag_to_arrive(self, server_args: argparse.Namespace) -> None: ...

    def require_mode(
        self, server_args: argparse.Namespace, environment: Mapping[str, str]
    ) -> None: ...

    def dense(self, model: DenseModel, server: ServerConfig, report: CheckReport) -> None: ...

    def sparse(self, model: SparseModel, server: ServerConfig, report: CheckReport) -> None: ...


def require_plain_layers(model: DenseModel, server: ServerConfig) -> None:
    if server.checkpoint.config.attention_chunk_size and model.model_type.startswith("llama4"):
        raise Unsupported("the model has layers with chunked local attention")
    if server.server_args.dtype in ("float", "float32"):
        raise Unsupported("the model runs in float32, not bfloat16 or float16")


def dense_layers(
    model: DenseModel, server: ServerConfig, report: CheckReport, *, sharers: int, fp8: bool,
    tokens: int = 1,
) -> list[DenseSpec]:  # fmt: skip
    """`fp8` is whether the command asks for such a cache."""
    by_checkpoint = server.server_args.kv_cache_dtype == "auto" and server.checkpoint.fp8_cache
    with shapes_may_be_unserved():
        layers = model.specs(sharers, by_checkpoint or fp8)
    layers = [replace(layer, tokens=tokens) for layer in layers]
    report.facts["attention"] = f"{' and '.join(map(str, layers))} on each rank"
    report.facts["attention"] += "; the checkpoint asks for its FP8 cache" * by_checkpoint
    return layers


def route_dense(
    layers: Sequence[DenseSpec], server: ServerConfig, report: CheckReport, *, most_requests: int,
    stock_is_triton: bool,
) -> None:  # fmt: skip
    gpu, overrides = server.gpu, server.settings.overrides
    route = require_dense_route(
        gpu, layers, overrides.force_ours, default_is_triton=stock_is_triton
    )
    batches = 1, most_requests
    report.layers = [
        LayerReport(layer=layer.kind, batches=batches, route="ours", reason=route.reason)
        for layer in layers
    ]
    report.scratch_bytes = max(dense.scratch_bound(layer, overrides) for layer in layers)
    if not is_measured(gpu):
        report.warnings.append(unmeasured_warning(gpu, tunable=False))
    if str(overrides):
        report.warnings.append(overrides_warning(overrides, gpu, layers, dense.cost_of_overrides))


V4_CACHE = "V4's packed FP8 cache"


class IndexerRoutes(NamedTuple):
    """What becomes of the indexer."""

    routes: Mapping[int, Route]
    """By batch size."""
    ours: Sequence[IndexerSpec] = ()
    alone: str | None = None
    """What the server says if it keeps our indexer beside stock attention."""


def require_bfloat16(dtype: str) -> None:
    if dtype != "bfloat16":
        raise Unsupported(f"the model runs in {dtype}, not bfloat16")


def require_v4_cache(kv_cache_dtype: str, packed: Sequence[str]) -> None:
    if kv_cache_dtype not in packed:
        raise Unsupported(f"the KV cache is {kv_cache_dtype}, not V4's packed FP8")


def route_sparse(
    layers: list[SparseSpec], server: ServerConfig, report: CheckReport, *, cache: str,
    batches: Sequence[int], tokens: int, score: Callable[[TunedTables], IndexerRoutes],
) -> IndexerRoutes:  # fmt: skip
    """Each of a request's `tokens` is a row."""
    gpu, settings, overrides = server.gpu, server.settings, server.settings.overrides
    report.facts["attention"] = f"{layers[0].heads} heads on each rank, on {cache}"
    report.facts["attention"] += f"; verify {tokens}" * (tokens > 1)
    tuned_tables = load_tables(gpu, installed_triton(), settings.tuned_dir)
    report.problems += [
        f"a tuned table would be refused: {problem}" for problem in tuned_tables.refused
    ]

    indexer_routes = score(tuned_tables)
    report.facts["tables"] = tuned_tables.describe([*layers, *indexer_routes.ours], overrides)
    indexer_alone = None
    try:
        require_some_route(gpu, layers, overrides.force_ours, tuned_tables)
    except Unsupported as error:
        if not indexer_routes.alone:
            raise
        indexer_alone = f"{indexer_routes.alone}: {error}"

    for layer in layers:
        rows = {batch: batch * tokens for batch in batches}
        routes = {
            batch: choose_route(
                gpu, layer, count, overrides.force_ours, tuned_tables.find(layer, count)
            )
            for batch, count in rows.items()
        }
        report.layers += _runs(layer.kind, routes)
    if all(each.route == "stock" for each in report.layers):
        report.problems.append(
            indexer_alone or "every layer is routed to stock, at each batch size that is captured"
        )
    report.layers += _runs(IndexerSpec.kind, indexer_routes.routes)
    report.scratch_bytes = SCRATCH_BYTES
    if not is_measured(gpu) and not tuned_tables.in_use(layers):
        report.warnings.append(unmeasured_warning(gpu, tunable=True))
    if str(overrides):
        report.warnings.append(overrides_warning(overrides, gpu, layers, cost_of_overrides))
    return indexer_routes


def _runs(kind: str, routes: Mapping[int, Route]) -> Iterator[LayerReport]:
    for _, run in groupby(routes.items(), key=lambda each: each[1].ours):
        (first, route), *rest = run
        last = rest[-1][0] if rest else first
        yield LayerReport(layer=kind, batches=(first, last), route=route.name, reason=route.reason)
