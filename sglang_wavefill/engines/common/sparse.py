"""What a sparse adapter needs in any engine: tuned tables, and each layer's plan and launch."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import warn_once
from sglang_wavefill.ops.sparse.api import SparseDecoder
from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.plan import SparsePlan
from sglang_wavefill.ops.sparse.spec import LAYER_KINDS, MAX_HEADS, SparseSpec
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables, load_tables

from .report import PlanLog, Shape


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
    tuned_tables = load_tables(gpu, triton.__version__, settings.tuned_dir)
    for problem in tuned_tables.refused:
        warn_once(f"a tuned table is refused: {problem}")
    return tuned_tables


class Attention:
    def __init__(self, decoder: SparseDecoder, specs: Sequence[SparseSpec], log: PlanLog) -> None:
        self.decoder, self.specs, self._log = decoder, specs, log
        self._capacities = {spec.ratio: spec.capacity for spec in specs}
        self._last_calls: dict[str, tuple[int, Any]] = {}

    def v4_spec(self, heads: int, ratio: int, caches: Sequence[SparseCache]) -> SparseSpec:
        """Engines pad their lists past the context limit, to widths that no tuned table has."""
        return SparseSpec(
            heads, caches[0].width, min(caches[-1].width, self._capacities[ratio]), ratio
        )

    def plan(self, spec: SparseSpec, shape: Shape) -> SparsePlan:
        plan = self.decoder.plan(spec, shape.batch * shape.tokens)
        self._log.note(shape, spec.kind, plan)
        return plan

    def run(
        self, plan: SparsePlan, layer_id: int, metadata: Any, q: Tensor,
        caches: Sequence[SparseCache], sinks: Tensor | None, sm_scale: float,
        q_rope: Tensor | None = None, out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """`metadata` is the engine's record of the step, from which the lengths came."""
        # A step's layers come in order and share its lengths, so only the first makes a schedule.
        kind = plan.launch.spec.kind
        last_layer, last_metadata = self._last_calls.pop(kind, (layer_id, None))
        same_step = last_layer < layer_id and last_metadata is metadata
        out = self.decoder.decode(plan.launch, q, caches, sinks, sm_scale, same_step, q_rope, out)
        self._last_calls[kind] = layer_id, metadata
        return out
