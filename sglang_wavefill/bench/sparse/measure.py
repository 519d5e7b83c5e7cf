"""Measures and tunes sparse decode: our kernels, the stock ones, and the read floor."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from sglang_wavefill.bench import emulate
from sglang_wavefill.bench.results import OURS
from sglang_wavefill.bench.runner import FIXED_TARGETS, BenchmarkRunner
from sglang_wavefill.bench.timing import LAYERS, Call, copies_for
from sglang_wavefill.bench.tune import mean_us, time_stock
from sglang_wavefill.ops.common.selftest import TOLERANCE, relative_error
from sglang_wavefill.ops.sparse.api import SparseDecoder
from sglang_wavefill.ops.sparse.config import LaunchConfig, variants_for
from sglang_wavefill.ops.sparse.cost import estimate_cost, expected_us
from sglang_wavefill.ops.sparse.plan import candidate_grids, cheapest_grid
from sglang_wavefill.ops.sparse.reference import SM_SCALE, ListShape, Problem, random_problem
from sglang_wavefill.ops.sparse.spec import LAYER_KINDS, TOKEN_BYTES, TYPICAL, Contexts, SparseSpec
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import DSA_RATIO
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.format import SparseEntry
from sglang_wavefill.tables.lookup import TunedTables

from .baselines import Attend, baseline_for
from .results import SparseRow, Trial

# SGLang's page sizes, by compress ratio.
PAGE_SIZES = {0: 256, 4: 64, 128: 2, DSA_RATIO: 64}


@dataclass(frozen=True)
class Case:
    layer: SparseSpec
    batch: int
    contexts: Contexts
    """The longest request is the first."""
    tokens: int = 1
    """Of each request. In a verify each has its own lists, which here name the same keys."""

    @property
    def rows(self) -> int:
        return self.batch * self.tokens

    def lists(self) -> list[ListShape]:
        contexts = [self.contexts.longest] + [self.contexts.most] * (self.batch - 1)
        window, extra = zip(*map(self.layer.keys_at, contexts), strict=True)
        lists = [ListShape(PAGE_SIZES[0], self.layer.window, window)] if self.layer.window else []
        if self.layer.ratio:
            lists.append(ListShape(PAGE_SIZES[self.layer.ratio], self.layer.capacity, extra))
        return lists

    @property
    def key_bytes(self) -> int:
        return sum(sum(shape.lengths) for shape in self.lists()) * TOKEN_BYTES[self.layer.layout]

    def __str__(self) -> str:
        layer, (most, longest, _) = self.layer, self.contexts
        return (
            f"{layer.kind} at {layer.heads} heads, batch {self.batch}, {most} to {longest} tokens"
        )


class Workload:
    """One step's lists, with pages of its own for each layer that is timed."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        problem = random_problem(case.layer.heads, case.lists(), device, layout=case.layer.layout)
        self.problem = problem = _for_each_token(problem, case.tokens)
        copies = copies_for(case.key_bytes)
        self._layers = [problem.caches] + [
            tuple(replace(cache, pages=cache.pages.clone()) for cache in problem.caches)
            for _ in range(copies - 1)
        ]
        self._checked = sorted({0, case.rows // 3, 2 * case.rows // 3, case.rows - 1})
        self._reference = problem.requests(self._checked).reference()

    def ours(self, decoder: SparseDecoder, grid: LaunchConfig) -> Attend:
        """As in a server, the schedule is made once and serves every layer."""
        problem = self.problem
        decoder.schedule(grid, problem.caches)
        return lambda caches: decoder.decode(grid, problem.q, caches, problem.sinks, SM_SCALE, True)

    def error_of(self, attend: Attend) -> float:
        return relative_error(attend(self.problem.caches)[self._checked], self._reference)

    def calls(self, attend: Attend) -> list[Call]:
        return [partial(attend, self._layers[i % len(self._layers)]) for i in range(LAYERS)]


def _for_each_token(problem: Problem, tokens: int) -> Problem:
    """A request's tokens have its query with the columns rotated, so that their results differ."""
    repeated = problem.requests([row // tokens for row in range(len(problem.q) * tokens)])
    queries = torch.stack([problem.q.roll(token, -1) for token in range(tokens)], 1)
    return replace(repeated, q=queries.flatten(0, 1))


class SparseBench(BenchmarkRunner):
    """Our kernels run through the same decoder as in a server, start-up check included."""

    def __init__(
        self, settings: Settings, baselines: Sequence[str], confine: int | None = None,
        as_sm120: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(settings, baselines, confine)
        self.gpu = emulate.as_sm120(self.gpu) if as_sm120 else self.gpu
        self.tuned_tables, self._as_sm120 = TunedTables(), as_sm120
        self._decoder = cache(self._build_decoder)

    def decoder(self, layer: SparseSpec) -> SparseDecoder:
        return self._decoder(layer.heads, layer.layout)

    def measure(self, case: Case, sweep: bool) -> SparseRow:
        layer, rows = case.layer, case.rows
        decoder, workload = self.decoder(layer), Workload(case, self.device)
        plan = decoder.plan(layer, rows)

        def provider(name: str) -> tuple[Callable[[], float], list[Call]]:
            baseline = None if name == OURS else baseline_for(name, layer)
            attend = baseline(workload.problem) if baseline else workload.ours(decoder, plan.grid)
            return partial(workload.error_of, attend), workload.calls(attend)

        def time(grid: LaunchConfig) -> float:
            return self.time(workload.calls(workload.ours(decoder, grid)))

        timed = self.run_case(provider, case.key_bytes, case)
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

    def schedule_us(self, workload: Workload, grid: LaunchConfig) -> float:
        """Paid once a step, by all layers of a kind together."""
        call = partial(self.decoder(grid.layer).schedule, grid, workload.problem.caches)
        return self.time([call] * LAYERS) if grid.cut.parts else 0.0

    def _build_decoder(self, heads: int, layout: str) -> SparseDecoder:
        variants = variants_for(self.gpu.architecture, heads, self.overrides.block_h, layout)
        page_sizes = [PAGE_SIZES[r] for r in (LAYER_KINDS if layout == "v4" else [DSA_RATIO])]
        return SparseDecoder(
            self.gpu, self.device, heads, page_sizes, self.overrides, self.tuned_tables,
            emulate.one_to_an_sm(variants) if self._as_sm120 else variants, layout,
        )  # fmt: skip

    def _at_target(self, case: Case, target: int) -> LaunchConfig:
        """A fixed target at its best: the planner picks its variant and its merge."""
        layer, variants = case.layer, self.decoder(case.layer).variants
        filled = replace(layer, capacity=layer.keys_at(case.contexts.longest)[1])
        return cheapest_grid(self.gpu, filled, case.rows, Overrides(target_ctas=target), variants)


def _form(case: Case) -> dict[str, Any]:
    """V4's plain decode leaves both out."""
    layout = None if case.layer.layout == "v4" else case.layer.layout
    return {"layout": layout, "tokens": case.tokens if case.tokens > 1 else None}


def _described(grid: LaunchConfig) -> dict[str, Any]:
    launch = {"variant": grid.variant.name, "block_h": grid.variant.block_h}
    return vars(grid.cut) | launch | {"nsplit": grid.nsplit, "ctas_per_sm": grid.ctas_per_sm}


# Finds the fastest launch of a layer kind and batch on the card at hand, stock included. A heat
# times the cost model's favourites on typical lengths. The best of them go on to a final, on every
# context of the planner's mix.

IN_HEAT, IN_FINAL = 16, 4


def tune_sparse(bench: SparseBench, layer: SparseSpec, batch: int, stock: str) -> SparseEntry:
    mix = layer.context_mix()
    workloads = {c.name: Workload(Case(layer, batch, c), bench.device) for c in mix}
    typical = workloads[TYPICAL.name]

    def promise(grid: LaunchConfig) -> float:
        """The model's figure for the mix, corrected by its error in the heat."""
        predicted_us = estimate_cost(bench.gpu, grid, layer.lengths_at(TYPICAL)).total_us
        return expected_us(bench.gpu, grid) * heat[grid] / predicted_us

    heat = {grid: _time_ours(bench, typical, grid) for grid in _favourites(bench, layer, batch)}
    final = {
        grid: {name: _time_ours(bench, workload, grid) for name, workload in workloads.items()}
        for grid in sorted(heat, key=promise)[:IN_FINAL]
    }
    balanced = next((grid for grid in final if grid.cut.parts), None)
    schedule_us = (
        bench.schedule_us(typical, balanced) / layer.layers_per_schedule if balanced else 0.0
    )
    scores = {g: mean_us(mix, us, schedule_us if g.cut.parts else 0) for g, us in final.items()}
    winner = min(scores, key=scores.__getitem__)

    stock_us = time_stock(
        bench, stock, workloads, lambda each: baseline_for(stock, layer)(each.problem)
    )
    return SparseEntry(
        **vars(layer), batch=batch, variant=winner.variant.name, cut=winner.cut,
        use_stock=bool(stock_us) and mean_us(mix, stock_us) < scores[winner],
        stock=stock if stock_us else None, us=final[winner], stock_us=stock_us,
    )  # fmt: skip


def _favourites(bench: SparseBench, layer: SparseSpec, batch: int) -> Iterable[LaunchConfig]:
    """The model may misjudge another card, so each variant's best of each family comes first."""
    grids = candidate_grids(bench.gpu, layer, batch, bench.decoder(layer).variants)
    ranked = sorted(grids, key=lambda grid: expected_us(bench.gpu, grid))
    leaders: dict[object, LaunchConfig] = {}
    for grid in ranked:
        leaders.setdefault((grid.variant, grid.cut.family), grid)
    return list(dict.fromkeys([*ranked[: IN_HEAT // 2], *leaders.values(), *ranked]))[:IN_HEAT]


def _time_ours(bench: SparseBench, workload: Workload, grid: LaunchConfig) -> float:
    attend = workload.ours(bench.decoder(grid.layer), grid)
    return bench.time_if_right(workload, attend, f"our kernel ({grid})", TOLERANCE)
