"""What a sparse backend needs in any engine: tuned tables, and each layer's plan and launch."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import warn_once
from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.config import MAX_BALANCED_BATCH
from sglang_wavefill.ops.sparse.decoder import SparseDecoder, SparseMetadata
from sglang_wavefill.ops.sparse.kernels.scheduler import schedule_size
from sglang_wavefill.ops.sparse.plan import SparsePlan
from sglang_wavefill.ops.sparse.spec import LAYER_KINDS, MAX_HEADS, SparseSpec
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables, load_tables

from .report import PlanLog, StepShape


def require_bf16(dtype: torch.dtype) -> None:
    if dtype != torch.bfloat16:
        raise Unsupported(f"the model runs in {dtype}, not bfloat16")


def require_served_heads(heads: int) -> None:
    if heads > MAX_HEADS:
        raise Unsupported(f"{heads} heads per rank is past the limit of {MAX_HEADS}")


def require_served_ratios(ratios: set[int]) -> None:
    if others := ratios - set(LAYER_KINDS):
        raise Unsupported(f"layers with compress ratio {sorted(others)} are not served")


def open_tables(gpu: Gpu, settings: Settings) -> TunedTables:
    """Load the tuned tables for this GPU, and warn once of each that is refused."""
    tuned_tables = load_tables(gpu, triton.__version__, settings.tuned_dir)
    for problem in tuned_tables.refused:
        warn_once(f"a tuned table is refused: {problem}")
    return tuned_tables


class SparseLayerRunner:
    """Runs a model's sparse layers on a checked decoder, and prepares each step as it meets it.

    Raises `Unsupported` if the kernels fail the start-up check.
    """

    def __init__(
        self, specs: Sequence[SparseSpec], device: torch.device, gpu: Gpu, overrides: Overrides,
        tuned_tables: TunedTables, page_sizes: Sequence[int], log: PlanLog,
    ) -> None:  # fmt: skip
        self.decoder = SparseDecoder(
            specs, device, gpu=gpu, overrides=overrides, tuned_tables=tuned_tables,
            page_sizes=page_sizes,
        )  # fmt: skip
        self.decoder.check([self.decoder.usual_key])
        self.specs, self._log = specs, log
        self._capacities = {spec.ratio: spec.capacity for spec in specs}
        # The kinds of layer alternate within a step, so each keeps a schedule of its own.
        self._schedules = {
            spec.ratio: torch.zeros(
                schedule_size(MAX_BALANCED_BATCH), dtype=torch.int32, device=device
            )
            for spec in specs
        }
        self._last_calls: dict[int, tuple[int, Any, SparseMetadata]] = {}

    def v4_spec(self, heads: int, ratio: int, caches: Sequence[SparseCache]) -> SparseSpec:
        """Return the spec of a V4 call, with its list's width capped at the model's capacity.

        Engines pad their lists past the context limit, to widths that no tuned table has.
        """
        return SparseSpec(
            heads, caches[0].width, min(caches[-1].width, self._capacities[ratio]), ratio
        )

    def plan(self, spec: SparseSpec, shape: StepShape) -> SparsePlan:
        """Return the plan for a step of this shape, and log it the first time."""
        plan = self.decoder.plan(shape.batch * shape.tokens, spec)
        self._log.note(shape, spec.kind, plan)
        return plan

    def run(
        self, plan: SparsePlan, layer_id: int, step: Any, q: Tensor,
        caches: Sequence[SparseCache], sinks: Tensor | None, sm_scale: float,
        q_rope: Tensor | None = None, out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Attend one layer. `step` is the engine's record of the step, which gave the lengths."""
        meta = self._prepare_at_first_layer(plan, layer_id, step, caches)
        out = self.decoder.run(
            meta, q, caches, sm_scale=sm_scale, sinks=sinks, q_rope=q_rope, out=out
        )
        self._last_calls[plan.spec.ratio] = layer_id, step, meta
        return out

    def _prepare_at_first_layer(
        self, plan: SparsePlan, layer_id: int, step: Any, caches: Sequence[SparseCache]
    ) -> SparseMetadata:
        """Return the step's metadata for this kind of layer.

        The lengths may not be ready before the first such layer. Layers come in order, so a later
        one with the same record of the engine's is in the same step.
        """
        if last_call := self._last_calls.pop(plan.spec.ratio, None):
            last_layer, last_step, meta = last_call
            if last_layer < layer_id and last_step is step and meta.plan is plan:
                return meta
        return self.decoder.prepare(plan, caches, buffer=self._schedules[plan.spec.ratio])
