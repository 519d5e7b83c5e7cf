"""What an engine's backend holds: checked kernels, its own scratch, and a plan for each batch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..errors import Unsupported
from ..kernels.sparse.cache import SparseCache
from ..kernels.sparse.launch import Launch, launch_sparse, suits_tuned_kernel
from ..planner.devices import Gpu
from ..planner.layers import Layer
from ..planner.plan import Pins, Plan, plan_sparse
from ..planner.variants import variants_for
from .arguments import validate_sparse
from .check import check_variants
from .verdict import tuned_or_plain


class SparseDecoder:
    """Once built, it compiles nothing and allocates only results. Use each on one stream.

    Raises `Unsupported` if the kernels fail the start-up check.
    """

    def __init__(
        self, gpu: Gpu, device: torch.device, heads: int, page_sizes: Sequence[int], pins: Pins
    ) -> None:
        self.gpu, self.pins = gpu, pins
        variants = variants_for(heads, pins.block_h)
        check = partial(check_variants, variants, heads=heads, page_sizes=page_sizes, device=device)
        self.tuned, checked = tuned_or_plain(lambda tuned: check(tuned=tuned), pins)
        self.variants, self.checked_error = checked
        self.scratch = torch.empty(pins.scratch_limit // 4, dtype=torch.float32, device=device)

    def plan(self, layer: Layer, batch: int) -> Plan:
        return plan_sparse(self.gpu, layer, batch, self.pins, self.variants)

    def decode(
        self, plan: Plan, q: Tensor, caches: Sequence[SparseCache], sinks: Tensor, sm_scale: float
    ) -> Tensor:
        """Raises `Unsupported`, before any launch, for tensors that the check did not cover."""
        try:
            validate_sparse(q, caches, sinks, None)
        except ValueError as error:
            raise Unsupported(str(error)) from None
        out = q.new_empty(q.shape)
        if sinks.dtype != torch.float32 or not suits_tuned_kernel(q, caches, out):
            raise Unsupported("q must be bf16, sinks float32, and q and the pages 16-byte aligned")
        launch = Launch(self.tuned, plan.block_h, plan.nsplit, plan.tiles_per_split)
        launch_sparse(q, caches, sinks, out, self.scratch, sm_scale, launch)
        return out
