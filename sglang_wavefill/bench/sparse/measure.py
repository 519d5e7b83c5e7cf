"""Measures sparse decode: our kernels, the stock ones, and the read floor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from sglang_wavefill.bench import emulate
from sglang_wavefill.bench.results import OURS
from sglang_wavefill.bench.runner import FIXED_TARGETS, BenchmarkRunner
from sglang_wavefill.bench.timing import LAYERS, Call, copies_for
from sglang_wavefill.ops.common.selftest import relative_error
from sglang_wavefill.ops.sparse.config import LaunchConfig, configs_for
from sglang_wavefill.ops.sparse.decoder import SparseDecoder
from sglang_wavefill.ops.sparse.plan import candidate_launches, cheapest_launch
from sglang_wavefill.ops.sparse.reference import SM_SCALE, ListShape, Problem, random_problem
from sglang_wavefill.ops.sparse.spec import LAYER_KINDS, TOKEN_BYTES, Contexts, SparseSpec
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import DSA_RATIO
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables

from .baselines import baseline_for
from .operands import Attend
from .results import SparseRow, Trial

# These are SGLang's page sizes in tokens, by compress ratio.
PAGE_SIZES = {0: 256, 4: 64, 128: 2, DSA_RATIO: 64}


@dataclass(frozen=True)
class Case:
    """One layer kind, batch size and pair of context lengths to time."""

    spec: SparseSpec
    batch: int
    contexts: Contexts
    """The first request has the longest context, and the others the usual one."""
    tokens: int = 1
    """The tokens of each request. In a verify each has its own lists, here of the same keys."""
    window_page: int = PAGE_SIZES[0]

    @property
    def rows(self) -> int:
        return self.batch * self.tokens

    def lists(self) -> list[ListShape]:
        contexts = [self.contexts.longest] + [self.contexts.usual] * (self.batch - 1)
        window, extra = zip(*map(self.spec.keys_at, contexts), strict=True)
        lists = [ListShape(self.window_page, self.spec.window, window)] if self.spec.window else []
        if self.spec.ratio:
            lists.append(ListShape(PAGE_SIZES[self.spec.ratio], self.spec.capacity, extra))
        return lists

    @property
    def key_bytes(self) -> int:
        return sum(sum(shape.lengths) for shape in self.lists()) * TOKEN_BYTES[self.spec.layout]

    def __str__(self) -> str:
        spec, (usual, longest, _) = self.spec, self.contexts
        return f"{spec.kind} at {spec.heads} heads, batch {self.batch}, {usual} to {longest} tokens"


class Workload:
    """One step's index lists, with a copy of the pages for each layer that is timed."""

    def __init__(self, case: Case, problem: Problem) -> None:
        """`problem` has a row for each of the case's requests."""
        self.case = case
        self.problem = problem = _for_each_token(problem, case.tokens)
        copies = copies_for(sum(cache.pages.nbytes for cache in problem.caches))
        self._layers = [problem.caches] + [
            tuple(replace(cache, pages=cache.pages.clone()) for cache in problem.caches)
            for _ in range(copies - 1)
        ]
        self._checked = sorted({0, case.rows // 3, 2 * case.rows // 3, case.rows - 1})
        self._reference = problem.requests(self._checked).reference()

    def ours(self, decoder: SparseDecoder, launch: LaunchConfig) -> Attend:
        """Return a call that runs one layer. As in a server, all layers share one schedule."""
        problem = self.problem
        meta = decoder.prepare(decoder.plan_with(launch), problem.caches)
        return lambda caches: decoder.run(
            meta, problem.q, caches, sm_scale=SM_SCALE, sinks=problem.sinks
        )

    def error_of(self, attend: Attend) -> float:
        return relative_error(attend(self.problem.caches)[self._checked], self._reference)

    def calls(self, attend: Attend) -> list[Call]:
        return [partial(attend, self._layers[i % len(self._layers)]) for i in range(LAYERS)]


def _for_each_token(problem: Problem, tokens: int) -> Problem:
    """Repeat each request for its tokens, rotating q's columns so that their results differ."""
    repeated = problem.requests([row // tokens for row in range(len(problem.q) * tokens)])
    queries = torch.stack([problem.q.roll(token, -1) for token in range(tokens)], 1)
    return replace(repeated, q=queries.flatten(0, 1))


def build_decoder(
    bench: BenchmarkRunner, heads: int, layout: str, as_sm120: bool,
    tuned_tables: TunedTables | None = None,
) -> SparseDecoder:  # fmt: skip
    """Return a decoder like a server's for any of a layout's layers, after its start-up check."""
    configs = configs_for(bench.gpu.architecture, heads, bench.overrides.block_h, layout)
    ratios = LAYER_KINDS if layout == "v4" else [DSA_RATIO]
    decoder = SparseDecoder(
        [SparseSpec(heads, 0, 0, ratio, layout) for ratio in ratios], bench.device,
        gpu=bench.gpu, overrides=bench.overrides, tuned_tables=tuned_tables,
        page_sizes=[PAGE_SIZES[ratio] for ratio in ratios],
        configs=emulate.one_to_an_sm(configs) if as_sm120 else configs,
    )  # fmt: skip
    decoder.check([decoder.usual_key])
    return decoder


class SparseBench(BenchmarkRunner):
    """Times sparse attention through the same decoder as a server's, start-up check included."""

    def __init__(
        self, settings: Settings, baselines: Sequence[str], confine: int | None = None,
        as_sm120: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(settings, baselines, confine)
        self.gpu = emulate.as_sm120(self.gpu) if as_sm120 else self.gpu
        self.tuned_tables, self._as_sm120 = TunedTables(), as_sm120
        self._decoder = cache(self._build_decoder)

    def decoder(self, spec: SparseSpec) -> SparseDecoder:
        return self._decoder(spec.heads, spec.layout)

    def measure(self, case: Case, sweep: bool) -> SparseRow:
        spec, rows = case.spec, case.rows
        problem = random_problem(spec.heads, case.lists(), self.device, layout=spec.layout)
        decoder, workload = self.decoder(spec), Workload(case, problem)
        plan = decoder.plan(rows, spec)

        def provider(name: str) -> tuple[Callable[[], float], list[Call]]:
            baseline = None if name == OURS else baseline_for(name, spec)
            attend = baseline(workload.problem) if baseline else workload.ours(decoder, plan.launch)
            return partial(workload.error_of, attend), workload.calls(attend)

        def time(launch: LaunchConfig) -> float:
            return self.time(workload.calls(workload.ours(decoder, launch)))

        timed = self.run_case(provider, case.key_bytes, case)
        row = SparseRow(
            layer=spec.kind, heads=spec.heads, batch=case.batch,
            window=spec.window, capacity=spec.capacity,
            context=case.contexts.usual, longest_context=case.contexts.longest,
            route=plan.route.name, **dict(timed), **_form(case), **_described(plan.launch),
            sms=self.gpu.sms, tuned=plan.tuned_table is not None,
            schedule_us=self.schedule_us(workload, plan.launch),
        )  # fmt: skip
        if sweep:
            for target in FIXED_TARGETS:
                row.fixed_target_us[target] = time(self._at_target(case, target))
            launches = candidate_launches(self.gpu, spec, rows, decoder.configs)
            row.sweep = [Trial(**_described(launch), us=time(launch)) for launch in launches]
        return row

    def schedule_us(self, workload: Workload, launch: LaunchConfig) -> float:
        """Time the schedule, which all layers of a kind share and a step pays for once."""
        decoder = self.decoder(launch.spec)
        call = partial(decoder.prepare, decoder.plan_with(launch), workload.problem.caches)
        return self.time([call] * LAYERS) if launch.split.parts else 0.0

    def _build_decoder(self, heads: int, layout: str) -> SparseDecoder:
        return build_decoder(self, heads, layout, self._as_sm120, self.tuned_tables)

    def _at_target(self, case: Case, target: int) -> LaunchConfig:
        """Return the best launch at a fixed TARGET_CTAS: the planner picks its config and merge."""
        spec, configs = case.spec, self.decoder(case.spec).configs
        filled = replace(spec, capacity=spec.keys_at(case.contexts.longest)[1])
        return cheapest_launch(self.gpu, filled, case.rows, Overrides(target_ctas=target), configs)


def _form(case: Case) -> dict[str, Any]:
    """Return a row's `layout` and `tokens`, which a one-token V4 step leaves out."""
    layout = None if case.spec.layout == "v4" else case.spec.layout
    return {"layout": layout, "tokens": case.tokens if case.tokens > 1 else None}


def _described(launch: LaunchConfig) -> dict[str, Any]:
    kernel = {"variant": launch.config.name, "block_h": launch.config.block_h}
    return (
        vars(launch.split) | kernel | {"nsplit": launch.nsplit, "ctas_per_sm": launch.ctas_per_sm}
    )
