"""The lines that each rank logs as it starts. Operators' scripts look for "wavefill active"."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from .. import __version__
from ..decode.decoder import SparseDecoder
from ..decode.dense.decoder import DenseDecoder
from ..log import logger, warn_once
from ..planner.dense.layers import DenseLayer
from ..planner.dense.plan import DensePlan
from ..planner.devices import Gpu
from ..planner.layers import Layer
from ..planner.pins import Pins
from ..planner.plan import Plan
from ..planner.routing import is_measured
from ..settings import Settings

SAMPLE_BATCHES = (1, 8, 16, 32, 48, 64, 80, 96, 128, 192, 256)


class Tables(NamedTuple):
    description: str
    found: bool


@dataclass(frozen=True)
class Served:
    """What a backend decodes: in words, as layer kinds, and the planner's price for pins on one."""

    description: str
    layers: Sequence[Layer] | Sequence[DenseLayer]
    cost_of_pins: Callable[[Gpu, Any, int, Pins], float]
    tables: Tables | None = None
    """Only V4 has tuned tables."""


def report_start(
    engine: str, decoder: SparseDecoder | DenseDecoder, served: Served, settings: Settings,
    seconds: float,
) -> None:  # fmt: skip
    tables = served.tables
    logger.info(
        f"wavefill active: version {__version__}, {engine}, torch {torch.__version__}, "
        f"Triton {triton.__version__}, on {decoder.gpu}; "
        f"{'tuned' if decoder.tuned else 'plain'} kernel for {served.description}, "
        f"checked to {decoder.checked_error:.1e}; "
        f"scratch {decoder.scratch.nbytes / 2**20:.3g} MiB; ready in {seconds:.1f} s"
        + (f"; {tables.description}" if tables else "")
    )
    if not is_measured(decoder.gpu) and not (tables and tables.found):
        advice = "Measure it with `wavefill tune`" if tables else "Compare by `wavefill bench`"
        warn_once(f"{decoder.gpu} is unmeasured, so plans are estimates. {advice}")
    if str(decoder.pins):
        ratios = {
            (layer.kind, batch): served.cost_of_pins(decoder.gpu, layer, batch, decoder.pins)
            for layer in served.layers
            for batch in SAMPLE_BATCHES
        }
        mean = statistics.geometric_mean(ratios.values())
        (kind, batch), worst = max(ratios.items(), key=lambda item: item[1])
        warn_once(
            f"pinned {decoder.pins} overrides the planner; predicted attention time is "
            f"{mean - 1:+.0%} on average, and {worst - 1:+.0%} at worst ({kind}, batch {batch})"
        )
    if settings.tuned_dir and not tables:
        warn_once(f"SGLANG_WAVEFILL_TUNED_DIR={settings.tuned_dir} is not read for a dense model")


def report_batch(plans: Sequence[Plan] | Sequence[DensePlan]) -> None:
    logger.info(f"wavefill plan, batch {plans[0].batch}: {'; '.join(p.summary() for p in plans)}")
