"""Finds the fastest launch of a layer kind and batch on the card at hand, stock included.

A heat times the cost model's favourites on typical lengths. The best of them go on to a final,
on every context of the planner's mix.
"""

from collections.abc import Iterable

from ...decode.verdict import TOLERANCE
from ...planner.candidates import candidate_grids
from ...planner.cost import expected_us, price
from ...planner.grid import Grid
from ...planner.layers import TYPICAL, Layer
from ...planner.tables.entries import Entry
from ..tuner import mean_us, time_stock
from .measure import SparseBench
from .rivals import rival_for
from .workload import Case, Workload

IN_HEAT, IN_FINAL = 16, 4


def tune_sparse(bench: SparseBench, layer: Layer, batch: int, stock: str) -> Entry:
    mix = layer.context_mix()
    workloads = {c.name: Workload(Case(layer, batch, c), bench.device) for c in mix}
    typical = workloads[TYPICAL.name]

    def promise(grid: Grid) -> float:
        """The model's figure for the mix, corrected by its error in the heat."""
        predicted_us = price(bench.gpu, grid, layer.lengths_at(TYPICAL)).total_us
        return expected_us(bench.gpu, grid) * heat[grid] / predicted_us

    heat = {grid: _time_ours(bench, typical, grid) for grid in _favourites(bench, layer, batch)}
    final = {
        grid: {name: _time_ours(bench, workload, grid) for name, workload in workloads.items()}
        for grid in sorted(heat, key=promise)[:IN_FINAL]
    }
    balanced = next((grid for grid in final if grid.cut.parts), None)
    schedule_us = bench.schedule_us(typical, balanced) / layer.alike if balanced else 0.0
    scores = {g: mean_us(mix, us, schedule_us if g.cut.parts else 0) for g, us in final.items()}
    winner = min(scores, key=scores.__getitem__)

    stock_us = time_stock(
        bench, stock, workloads, lambda each: rival_for(stock, layer)(each.problem)
    )
    return Entry(
        **vars(layer), batch=batch, variant=winner.variant.name, cut=winner.cut,
        use_stock=bool(stock_us) and mean_us(mix, stock_us) < scores[winner],
        stock=stock if stock_us else None, us=final[winner], stock_us=stock_us,
    )  # fmt: skip


def _favourites(bench: SparseBench, layer: Layer, batch: int) -> Iterable[Grid]:
    """The model may misjudge another card, so each variant's best of each family comes first."""
    grids = candidate_grids(bench.gpu, layer, batch, bench.decoder(layer).variants)
    ranked = sorted(grids, key=lambda grid: expected_us(bench.gpu, grid))
    leaders: dict[object, Grid] = {}
    for grid in ranked:
        leaders.setdefault((grid.variant, grid.cut.family), grid)
    return list(dict.fromkeys([*ranked[: IN_HEAT // 2], *leaders.values(), *ranked]))[:IN_HEAT]


def _time_ours(bench: SparseBench, workload: Workload, grid: Grid) -> float:
    attend = workload.ours(bench.decoder(grid.layer), grid)
    return bench.time_if_right(workload, attend, f"our kernel ({grid})", TOLERANCE)
