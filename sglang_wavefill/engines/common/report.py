"""The lines that each rank logs as it starts. Operators' scripts look for "wavefill active"."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton

from sglang_wavefill import __version__
from sglang_wavefill.log import logger, warn_once
from sglang_wavefill.ops.dense.decoder import DenseDecoder
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.ops.sparse.decoder import SparseDecoder
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides, overrides_warning
from sglang_wavefill.planner.plan import Plan
from sglang_wavefill.settings import Settings

from .counter import step_counter
from .fallback import note_stock_layers
from .status import publisher


@dataclass(frozen=True)
class BackendInfo:
    """What a backend tells `report_start` about itself."""

    description: str
    """What it decodes, in words."""
    layers: Sequence[SparseSpec] | Sequence[DenseSpec]
    cost_of_overrides: Callable[[Gpu, Any, int, Overrides], float]
    """Predicts a layer's time with the operator's overrides, as a multiple of that without."""
    tables: str
    """The tuned tables in use, in words."""
    indexer: str | None = None
    """What scores a sparse model's keys, in words."""
    block: str | None = None
    """What runs around V4's attention, in words."""
    stock_layers: Mapping[str, int] = field(default_factory=dict)
    """The number of attention layers that stay stock beside ours, for each reason."""


class StepShape(NamedTuple):
    """The size of a step: its requests, and the rows that each has.

    Where requests bring unequal numbers of tokens, each row counts as a request.
    """

    batch: int
    tokens: int = 1


def report_start(
    engine: str, decoder: SparseDecoder | DenseDecoder, backend_info: BackendInfo,
    settings: Settings, seconds: float, *, tested: bool,
) -> None:  # fmt: skip
    """Log the "wavefill active" line and any warnings, and mark this rank active.

    `engine` is the engine's name and release, and `seconds` is how long our start-up took.
    """
    if not tested:
        warn_once(f"{engine} is untested, but has the hooks that we need")
    detail = (
        f"version {__version__}, {engine}, torch {torch.__version__}, "
        f"Triton {triton.__version__}, on {decoder.gpu}; "
        f"{'tuned' if decoder.use_gluon else 'plain'} kernel for {backend_info.description}, "
        f"checked to {decoder.checked_error:.1e}; "
        f"scratch {decoder.scratch.nbytes / 2**20:.3g} MiB; ready in {seconds:.1f} s"
        + f"; {backend_info.tables}"
        + (f"; {backend_info.indexer}" if backend_info.indexer else "")
        + (f"; {backend_info.block}" if backend_info.block else "")
    )
    logger.info(f"wavefill active: {detail}")
    publisher.set_started(detail, str(decoder.gpu), settings)
    for reason, count in backend_info.stock_layers.items():
        note_stock_layers(count, reason)
    if str(decoder.overrides):
        warn_once(
            overrides_warning(
                decoder.overrides, decoder.gpu, backend_info.layers, backend_info.cost_of_overrides
            )
        )
    if settings.fused_block and not backend_info.block:
        warn_once("SGLANG_WAVEFILL_FUSED_BLOCK=on changes only DeepSeek-V4")


class PlanLog:
    """Logs and publishes the plans for each size of step, once each of `kinds` has one."""

    def __init__(self, kinds: Iterable[Hashable]) -> None:
        self._kinds = dict.fromkeys(kinds)
        self._plans: dict[StepShape, dict[Hashable, Plan]] = {}

    def note(self, shape: StepShape, kind: Hashable, plan: Plan) -> None:
        """Record the plan of one kind of layer, in the step that is being run or captured.

        The indexer is not among the kinds that are waited for. It runs sooner, and is listed last.
        """
        if kind in self._kinds:
            step_counter.note(kind, plan.route, len(self._kinds))
        plans = self._plans.setdefault(shape, {})
        if kind not in plans:
            plans[kind] = plan
            if plans.keys() >= self._kinds.keys():
                _report_batch(shape, [plans[each] for each in self._kinds | plans])


def _report_batch(shape: StepShape, plans: Sequence[Plan]) -> None:
    summaries = [plan.summary() for plan in plans]
    summaries += [f"{shape.tokens} rows to a request"] * (shape.tokens > 1)
    logger.info(f"wavefill plan, batch {shape.batch}: {'; '.join(summaries)}")
    publisher.set_plans(shape.batch, plans)
