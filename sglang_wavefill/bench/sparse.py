"""Measures sparse decode: our kernels as planned, the stock ones, and the read floor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..decode.check import TOLERANCE, relative_error
from ..decode.decoder import SparseDecoder
from ..decode.device import describe_gpu
from ..decode.synthetic import SM_SCALE, ListShape, Problem, random_problem
from ..errors import Unsupported
from ..kernels.sparse.v4_layout import TOKEN_BYTES
from ..log import one_line
from ..planner.cost import splits_that_fit
from ..planner.layers import Layer
from ..planner.occupancy import ceil_div
from ..planner.plan import NSPLITS, PINNED_SCRATCH_BYTES, Pins, Plan, plan_sparse
from ..settings import Settings
from .read_floor import read_all
from .results import OURS, READ_FLOOR, Row, Trial
from .rivals import RIVALS, Attend
from .timing import LAYERS, Timer

# SGLang's page sizes, by compress ratio.
PAGE_SIZES = {0: 256, 4: 64, 128: 2}
FIXED_TARGETS = (256, 512)
RESERVES = (2, 4, 8, 16)
CHECKED_REQUESTS = 4
# Looser than ours, because FlashInfer rounds q to FP8. It catches a rival that is called wrongly.
RIVAL_TOLERANCE = 0.1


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


class SparseBench:
    """Our kernels run through the same decoder as in a server, start-up check included."""

    def __init__(self, settings: Settings, rivals: Sequence[str]) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.gpu, self.pins = describe_gpu(self.device, settings.sm_count), settings.pins
        self.rivals = list(rivals)
        self.skipped: dict[str, str] = {}
        self._decoders: dict[int, SparseDecoder] = {}
        self._timer = Timer()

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

        def time(attend: Attend) -> float:
            return round(self._timer.microseconds([partial(attend, c) for c in layers]), 2)

        plan = self._decoder(layer.heads).plan(layer, batch)
        ours = self._ours(problem, plan)
        errors = {OURS: error_of(ours)}
        if errors[OURS] > TOLERANCE:
            raise Unsupported(f"our kernel is wrong by {errors[OURS]:.2g} on {case}")
        us = {OURS: time(ours)}
        for name in self.rivals:
            try:
                rival = RIVALS[name](problem)
                if (error := error_of(rival)) > RIVAL_TOLERANCE:
                    raise Unsupported(f"it is wrong by {error:.2g} on {case}")
                errors[name], us[name] = error, time(rival)
            except Exception as failure:  # Whatever another library raises, the rest goes on.
                self.skipped.setdefault(name, one_line(failure))
        us[READ_FLOOR] = self._read_floor(case.key_bytes)

        row = Row(
            layer=layer.kind, heads=layer.heads, batch=batch,
            window=layer.window, capacity=layer.capacity,
            context=case.context, longest_context=case.longest_context,
            block_h=plan.block_h, nsplit=plan.nsplit, route=plan.route.name,
            us=us, relative_error={name: round(error, 5) for name, error in errors.items()},
        )  # fmt: skip
        if sweep:
            for target in FIXED_TARGETS:
                pinned = self._at_target(case, target)
                row.fixed_target_us[target] = time(self._ours(problem, pinned))
            for launch in self._sweep(case, plan):
                row.sweep.append(
                    Trial(**launch, us=time(self._ours(problem, replace(plan, **launch))))
                )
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

    def _read_floor(self, size: int) -> float:
        words = torch.zeros(LAYERS, ceil_div(size, 64) * 16, dtype=torch.int32, device=self.device)
        return round(self._timer.microseconds([partial(read_all, row) for row in words]), 2)
