"""The interface by which `wavefill check` predicts a server, and the steps that engines share.

A prediction makes the same planner calls as the server would, but needs no torch and no engine.
"""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.models.checkpoint import Checkpoint
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.sparse import SparseModel
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.plan import Route
from sglang_wavefill.settings import Settings

from .check_report import CheckReport, LayerReport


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


@contextmanager
def bad_shapes_as_unsupported() -> Iterator[None]:
    """Raise `Unsupported` in place of `BadInput`.

    A shape that is a mistake to `wavefill plan` is, to a server, a reason to keep stock.
    """
    try:
        yield
    except BadInput as error:
        raise Unsupported(str(error).removeprefix("--model: ")) from None


def layer_reports(kind: str, routes: Mapping[int, Route]) -> Iterator[LayerReport]:
    """Yield one report for each run of batch sizes that share a route."""
    for _, run in groupby(routes.items(), key=lambda each: (each[1].ours, each[1].awaits_race)):
        (first, route), *rest = run
        yield LayerReport(
            layer=kind, batches=(first, rest[-1][0] if rest else first), route=route.name,
            reason=route.reason, awaits_race=route.awaits_race,
        )  # fmt: skip


def adaptive_warning(drafts: int) -> str:
    """Return the warning that only one of adaptive speculation's draft counts is checked."""
    return (
        f"adaptive speculation is checked at {drafts} draft tokens. "
        "Each other number has its own route, scratch and index lists"
    )
