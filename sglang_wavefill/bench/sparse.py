"""Measures sparse decode: our kernels as planned, the stock ones, and the read floor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..decode.decoder import SparseDecoder
from ..decode.synthetic import SM_SCALE, ListShape, Problem, random_problem
from ..decode.verdict import relative_error
from ..kernels.sparse.v4_layout import TOKEN_BYTES
from ..planner.cost import splits_that_fit
from ..planner.layers import Layer
from ..planner.occupancy import ceil_div
from ..planner.plan import NSPLITS, PINNED_SCRATCH_BYTES, Pins, Plan, plan_sparse
from ..settings import Settings
from .contest import FIXED_TARGETS, Contest
from .results import Row, Trial
from .rivals import RIVALS, Attend
from .timing import LAYERS, Call

# SGLang's page sizes, by compress ratio.
PAGE_SIZES = {0: 256, 4: 64, 128: 2}
RESERVES = (2, 4, 8, 16)
CHECKED_REQUESTS = 4


@dataclass(frozen=True)
class Case:
    layer: Layer
    batch: int
    context: int
    longest_context: int
    """Of the first request. The others have `context` tokens."""

    def lists(self) -> list[ListShape]:
        contexts = [self.longest_context] + [self.context] * (self.batch - 1)
        window, extra = zip(*map(self.layer.keys_at, contexts), strict=True)
        lists = [ListShape(PAGE_SIZES[0], self.layer.window, window)]
        if self.layer.ratio:
            lists.append(ListShape(PAGE_SIZES[self.layer.ratio], self.layer.capacity, extra))
        return lists

    @property
    def key_bytes(self) -> int:
        return sum(sum(shape.lengths) for shape in self.lists()) * TOKEN_BYTES


class SparseBench(Contest):
    """Our kernels run through the same decoder as in a server, start-up check included."""

    def __init__(self, settings: Settings, rivals: Sequence[str]) -> None:
        super().__init__(settings, rivals)
        self._decoders: dict[int, SparseDecoder] = {}

    def measure(self, case: Case, sweep: bool) -> Row:
        layer, batch = case.layer, case.batch
        problem = random_problem(layer.heads, case.lists(), self.device)
        layers = [
            [replace(cache, pages=cache.pages.clone()) for cache in problem.caches]
            for _ in range(LAYERS)
        ]
        checked = replace(problem, q=problem.q[:CHECKED_REQUESTS]).reference()

        def error_of(attend: Attend) -> float:
            return relative_error(attend(problem.caches)[:CHECKED_REQUESTS], checked)

        def calls(attend: Attend) -> list[Call]:
            return [partial(attend, caches) for caches in layers]

        def entrant(name: str) -> tuple[Callable[[], float], list[Call]]:
            attend = RIVALS[name](problem) if name in RIVALS else self._ours(problem, plan)
            return partial(error_of, attend), calls(attend)

        def time(launch: Plan) -> float:
            return self.time(calls(self._ours(problem, launch)))

        plan = self._decoder(layer.heads).plan(layer, batch)
        us, errors = self.race(entrant, case.key_bytes, case)
        row = Row(
            layer=layer.kind, heads=layer.heads, batch=batch,
            window=layer.window, capacity=layer.capacity,
            context=case.context, longest_context=case.longest_context,
            block_h=plan.block_h, nsplit=plan.nsplit, route=plan.route.name,
            us=us, relative_error=errors,
        )  # fmt: skip
        if sweep:
            for target in FIXED_TARGETS:
                row.fixed_target_us[target] = time(self._at_target(case, target))
            for launch in self._sweep(case, plan):
                row.sweep.append(Trial(**launch, us=time(replace(plan, **launch))))
        return row

    def _decoder(self, heads: int) -> SparseDecoder:
        if heads not in self._decoders:
            decoder = SparseDecoder(self.gpu, self.device, heads, [*PAGE_SIZES.values()], self.pins)
            # Sweeps and fixed targets are pins, with the larger scratch that pins may use.
            decoder.scratch = decoder.scratch.new_empty(PINNED_SCRATCH_BYTES // 4)
            self._decoders[heads] = decoder
        return self._decoders[heads]

    def _ours(self, problem: Problem, plan: Plan) -> Attend:
        decode = self._decoder(plan.heads).decode
        return lambda caches: decode(plan, problem.q, caches, problem.sinks, SM_SCALE)

    def _at_target(self, case: Case, target: int) -> Plan:
        """A fixed target at its best: the planner picks its head tile, and no split is empty."""
        layer = case.layer
        filled = replace(layer, capacity=layer.keys_at(case.longest_context)[1])
        variants = self._decoder(layer.heads).variants
        return plan_sparse(self.gpu, filled, case.batch, Pins(target_ctas=target), variants)

    def _sweep(self, case: Case, plan: Plan) -> Iterator[dict[str, Any]]:
        """The plan again, then every variant at every split that the keys and the scratch allow."""
        yield {
            "block_h": plan.block_h,
            "nsplit": plan.nsplit,
            "tiles_per_split": plan.tiles_per_split,
        }
        layer = case.layer
        fits = splits_that_fit(PINNED_SCRATCH_BYTES, case.batch, plan.heads)
        tiles, longest = layer.tiles_at(case.context), layer.tiles_at(case.longest_context)
        schedules = {(nsplit, 1) for nsplit in NSPLITS if nsplit <= longest}
        if layer.most_tiles > tiles:  # Splits held in reserve, which most requests drop.
            schedules |= {(n, ceil_div(tiles, used)) for n in RESERVES for used in (1, 2, 3)}
        for variant in self._decoder(plan.heads).variants:
            for nsplit, per_split in sorted(s for s in schedules if s[0] <= fits):
                yield {"block_h": variant.block_h, "nsplit": nsplit, "tiles_per_split": per_split}
