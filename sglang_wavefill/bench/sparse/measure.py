"""Measures sparse decode: our kernels as planned, the stock ones, and the read floor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ...decode.sparse.decoder import SparseDecoder
from ...planner.candidates import candidate_grids
from ...planner.grid import Grid
from ...planner.layers import DSA_RATIO, LAYER_KINDS, Layer
from ...planner.pins import Pins
from ...planner.plan import cheapest_grid
from ...planner.tables.shelf import Shelf
from ...planner.variants import variants_for
from ...settings import Settings
from .. import stand_ins
from ..contest import FIXED_TARGETS, Contest
from ..results import OURS
from ..timing import LAYERS, Call
from .results import SparseRow, Trial
from .rivals import rival_for
from .workload import PAGE_SIZES, Case, Workload


class SparseBench(Contest):
    """Our kernels run through the same decoder as in a server, start-up check included."""

    def __init__(
        self, settings: Settings, rivals: Sequence[str], confine: int | None = None,
        as_sm120: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(settings, rivals, confine)
        self.gpu = stand_ins.as_sm120(self.gpu) if as_sm120 else self.gpu
        self.shelf, self._as_sm120 = Shelf(), as_sm120
        self._decoder = cache(self._build_decoder)

    def decoder(self, layer: Layer) -> SparseDecoder:
        return self._decoder(layer.heads, layer.layout)

    def measure(self, case: Case, sweep: bool) -> SparseRow:
        layer, rows = case.layer, case.rows
        decoder, workload = self.decoder(layer), Workload(case, self.device)
        plan = decoder.plan(layer, rows)

        def entrant(name: str) -> tuple[Callable[[], float], list[Call]]:
            rival = None if name == OURS else rival_for(name, layer)
            attend = rival(workload.problem) if rival else workload.ours(decoder, plan.grid)
            return partial(workload.error_of, attend), workload.calls(attend)

        def time(grid: Grid) -> float:
            return self.time(workload.calls(workload.ours(decoder, grid)))

        timed = self.race(entrant, case.key_bytes, case)
        row = SparseRow(
            layer=layer.kind, heads=layer.heads, batch=case.batch,
            window=layer.window, capacity=layer.capacity,
            context=case.contexts.most, longest_context=case.contexts.longest,
            route=plan.route.name, **dict(timed), **_form(case), **_described(plan.grid),
            sms=self.gpu.sms, tuned=plan.table is not None,
            schedule_us=self.schedule_us(workload, plan.grid),
        )  # fmt: skip
        if sweep:
            for target in FIXED_TARGETS:
                row.fixed_target_us[target] = time(self._at_target(case, target))
            grids = candidate_grids(self.gpu, layer, rows, decoder.variants)
            row.sweep = [Trial(**_described(grid), us=time(grid)) for grid in grids]
        return row

    def schedule_us(self, workload: Workload, grid: Grid) -> float:
        """Paid once a step, by all layers of a kind together."""
        call = partial(self.decoder(grid.layer).schedule, grid, workload.problem.caches)
        return self.time([call] * LAYERS) if grid.cut.parts else 0.0

    def _build_decoder(self, heads: int, layout: str) -> SparseDecoder:
        variants = variants_for(self.gpu.architecture, heads, self.pins.block_h, layout)
        page_sizes = [PAGE_SIZES[r] for r in (LAYER_KINDS if layout == "v4" else [DSA_RATIO])]
        return SparseDecoder(
            self.gpu, self.device, heads, page_sizes, self.pins, self.shelf,
            stand_ins.one_to_an_sm(variants) if self._as_sm120 else variants, layout,
        )  # fmt: skip

    def _at_target(self, case: Case, target: int) -> Grid:
        """A fixed target at its best: the planner picks its variant and its merge."""
        layer, variants = case.layer, self.decoder(case.layer).variants
        filled = replace(layer, capacity=layer.keys_at(case.contexts.longest)[1])
        return cheapest_grid(self.gpu, filled, case.rows, Pins(target_ctas=target), variants)


def _form(case: Case) -> dict[str, Any]:
    """V4's plain decode leaves both out."""
    layout = None if case.layer.layout == "v4" else case.layer.layout
    return {"layout": layout, "tokens": case.tokens if case.tokens > 1 else None}


def _described(grid: Grid) -> dict[str, Any]:
    launch = {"variant": grid.variant.name, "block_h": grid.variant.block_h}
    return vars(grid.cut) | launch | {"nsplit": grid.nsplit, "ctas_per_sm": grid.ctas_per_sm}
