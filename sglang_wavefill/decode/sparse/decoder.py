"""What an engine's sparse backend holds: checked kernels, scratch, and a plan for each batch."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...errors import Unsupported
from ...kernels.dispatch import CachingBinder, layout_of
from ...kernels.sparse.cache import SparseCache
from ...kernels.sparse.launch import Scratch, launch_balance, launch_sparse, suits_tuned_kernel
from ...kernels.sparse.schedule import table_size
from ...kernels.sparse.v4_layout import DIM
from ...planner.devices import Gpu
from ...planner.grid import MOST_BALANCED_BATCH, PIECE_BYTES, SCRATCH_BYTES, Grid
from ...planner.layers import DSA_RATIO, LAYER_KINDS, Layer
from ...planner.pins import Pins
from ...planner.plan import Plan, plan_sparse
from ...planner.tables.shelf import Shelf
from ...planner.variants import Variant, variants_for
from ..verdict import tuned_or_plain
from .arguments import validate_sparse
from .check import check_variants
from .launches import launch_of


class SparseDecoder:
    """Once built, it compiles nothing and allocates only results. Use each on one stream.

    Raises `Unsupported` if the kernels fail the start-up check.
    """

    def __init__(
        self, gpu: Gpu, device: torch.device, heads: int, page_sizes: Sequence[int], pins: Pins,
        shelf: Shelf | None = None, variants: Sequence[Variant] = (), layout: str = "v4",
    ) -> None:  # fmt: skip
        self.gpu, self.pins, self.shelf = gpu, pins, shelf or Shelf()
        variants = variants or variants_for(gpu.architecture, heads, pins.block_h, layout)
        check = partial(check_variants, variants, heads=heads, page_sizes=page_sizes, device=device)
        self.tuned, checked = tuned_or_plain(lambda tuned: check(tuned=tuned), pins)
        self.variants, self.checked_error = checked

        self.scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device=device)
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        self.counters = zeros(SCRATCH_BYTES // PIECE_BYTES)
        # The kinds alternate within a step, so each keeps a schedule of its own.
        ratios = LAYER_KINDS if layout == "v4" else [DSA_RATIO]
        self._tables = {ratio: zeros(table_size(MOST_BALANCED_BATCH)) for ratio in ratios}
        self._binders: dict[int, CachingBinder] = defaultdict(CachingBinder)
        self._scheduled: dict[int, Grid] = {}
        self._plans: dict[tuple[Layer, int], Plan] = {}

    def plan(self, layer: Layer, batch: int) -> Plan:
        if (plan := self._plans.get((layer, batch))) is None:
            tuned = self.shelf.find(layer, batch)
            plan = plan_sparse(self.gpu, layer, batch, self.pins, self.variants, tuned)
            self._plans[layer, batch] = plan
        return plan

    def decode(
        self, grid: Grid, q: Tensor, caches: Sequence[SparseCache], sinks: Tensor | None,
        sm_scale: float, same_lengths: bool = False, q_rope: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Raises `Unsupported`, before any launch, for tensors that the check did not cover.

        `same_lengths` promises those of the last call on this layer kind, whose schedule is reused.
        """
        if out is None:
            out = q.new_empty(*q.shape[:2], DIM.value)
        ratio, binder = grid.layer.ratio, self._binders[grid.layer.ratio]
        layout = grid, layout_of(q, q_rope, sinks, out), *map(_layout_of_cache, caches)
        if binder.layout != layout:
            _require_servable(grid, q, caches, sinks, out, q_rope)
            binder.expect(layout)
        if not same_lengths or self._scheduled.get(ratio) is not grid:
            self.schedule(grid, caches)
        scratch = Scratch(self.scratch, self._tables[ratio], self.counters)
        launch = launch_of(self.tuned, grid.variant, grid.cut)
        launch_sparse(
            q, caches, sinks, out, scratch, sm_scale, launch, q_rope=q_rope, binder=binder
        )
        return out

    def schedule(self, grid: Grid, caches: Sequence[SparseCache]) -> None:
        """A uniform cut needs none."""
        self._scheduled[grid.layer.ratio] = grid
        if grid.cut.parts:
            launch = launch_of(self.tuned, grid.variant, grid.cut)
            launch_balance(caches, self._tables[grid.layer.ratio], launch)


def _layout_of_cache(cache: SparseCache) -> object:
    return cache.layout, cache.page_size, layout_of(cache.pages, cache.indices, cache.lengths)


def _require_servable(
    grid: Grid, q: Tensor, caches: Sequence[SparseCache], sinks: Tensor | None, out: Tensor,
    q_rope: Tensor | None,
) -> None:  # fmt: skip
    try:
        validate_sparse(q, caches, sinks, out, q_rope)
    except ValueError as error:
        raise Unsupported(str(error)) from None
    if (rows := caches[0].stored_as) != grid.variant.layout:
        raise Unsupported(f"the cache's rows are {rows}, not {grid.variant.layout}")
    usual_sinks = getattr(sinks, "dtype", None) == (torch.float32 if rows == "v4" else None)
    if not (usual_sinks and suits_tuned_kernel(q, caches, out, q_rope)):
        raise Unsupported("q must be bf16, sinks float32, and q and the pages 16-byte aligned")
