"""Plans a sparse layer's call, and launches it unless the plan prefers stock."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....decode.decoder import SparseDecoder
from ....kernels.sparse.cache import SparseCache
from ....planner.layers import Layer
from ....planner.plan import Plan
from .steps import Steps


class Attention:
    def __init__(self, decoder: SparseDecoder, layers: Sequence[Layer], steps: Steps) -> None:
        self.decoder, self.layers, self._steps = decoder, layers, steps
        self._last_calls: dict[str, tuple[int, Any]] = {}

    def plan(self, layer: Layer, rows: int, forward_batch: Any) -> Plan:
        plan = self.decoder.plan(layer, rows)
        self._steps.report(self._steps.shape(forward_batch, rows), layer.kind, plan)
        return plan

    def run(
        self, plan: Plan, layer_id: int, metadata: Any, q: Tensor, caches: Sequence[SparseCache],
        sinks: Tensor | None, sm_scale: float, q_rope: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """`metadata` is the engine's record of the step, from which the lengths came."""
        # A step's layers come in order and share its lengths, so only the first makes a schedule.
        kind = plan.grid.layer.kind
        last_layer, last_metadata = self._last_calls.pop(kind, (layer_id, None))
        same_step = last_layer < layer_id and last_metadata is metadata
        out = self.decoder.decode(plan.grid, q, caches, sinks, sm_scale, same_step, q_rope)
        self._last_calls[kind] = layer_id, metadata
        return out


def with_rows(metadata: Tensor, rows: int) -> Tensor:
    """Data-parallel padding can leave q with other rows than its metadata. Added ones are empty."""
    if len(metadata) >= rows:
        return metadata[:rows]
    return torch.cat([metadata, metadata.new_zeros(rows - len(metadata), *metadata.shape[1:])])
