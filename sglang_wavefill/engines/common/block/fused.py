"""`FusedBlock`: checks a model's pieces, and then runs them in each CUDA graph that it captures."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import wraps
from itertools import groupby, starmap
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import logger, warn_once
from sglang_wavefill.ops.block.plan import MAX_ROWS, BlockPlan, plan_block
from sglang_wavefill.ops.block.selftest import check_piece
from sglang_wavefill.ops.block.spec import ProjectionSpec
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.race.block import BlockRace
from sglang_wavefill.tables.lookup import TunedTables

from .layers import Layers, Swaps

EngineLayers = TypeVar("EngineLayers", bound=Layers)
OUTVOTED = "another rank does not run it, or would launch it differently"


class FusedBlock(ABC, Generic[EngineLayers]):
    """The fused block of one rank's model. Building one raises `Unsupported` if it cannot run."""

    _switches: Sequence[str] = ()

    def __init__(
        self, model: Any, layers: EngineLayers, gpu: Gpu, setting: bool | None,
        races: Sequence[BlockRace], tuned_tables: TunedTables | None,
    ) -> None:  # fmt: skip
        self._model, self._layers, self._gpu, self._setting = model, layers, gpu, setting
        self._races, self._refused = races, dict[str, str]()
        self._agreed: Collection[tuple[str, int]] | None = None
        # Each row count is planned many times over, so only the block's entries are searched.
        self._raced = TunedTables()
        for choice in tuned_tables.in_use(race.spec for race in races) if tuned_tables else ():
            self._raced.add([choice.entry], choice.file)
        self.problems: dict[str, str] = {}
        """The reason for each part that stays stock though its plan would run it."""
        self.checked_error = 0.0

    @abstractmethod
    def _captures_decode(self, *args: Any, **options: Any) -> bool:
        """Return whether a step that decodes or verifies is going into a CUDA graph.

        The arguments are those of the model's `forward`, after the tokens and their positions.
        """

    @abstractmethod
    def _swaps(self, plan: BlockPlan) -> Swaps:
        """Yield the changes to the engine that make it follow `plan`."""

    def races(self) -> list[BlockRace]:
        return [race for race in self._races if race.spec.kind not in self._refused]

    def plan(self, rows: int) -> BlockPlan:
        specs, refused, switches = self._layers.specs, self._refused, self._switches
        if self._agreed is not None:  # Even a switch that would take an outvoted piece's place.
            parts = (*(spec.kind for spec in specs), *switches)
            refused = {part: OUTVOTED for part in parts if (part, rows) not in self._agreed}
        return plan_block(self._gpu, specs, rows, self._setting, refused, switches, self._raced)

    def launches(self) -> dict[str, dict[int, str]]:
        """Return each piece that is ours, with its tile at each number of rows where it is."""
        launches: dict[str, dict[int, str]] = {}
        for rows in range(1, MAX_ROWS + 1):
            for kind, tile in self.plan(rows).launches.items():
                launches.setdefault(kind, {})[rows] = tile
        return launches

    def describe(self) -> str:
        """Return each part that is ours with its row counts, for the log."""
        return ", ".join(starmap(_at_rows, self.launches().items()))

    @torch.no_grad()
    def check(self) -> None:
        """Compile and check every launch that a plan has, and refuse the pieces that fail.

        Each runs on its first layer's weights, at the most rows that it is planned for.
        """
        planned = (self.plan(rows).ours.values() for rows in range(1, MAX_ROWS + 1))
        for plan in {(p.spec, p.config): p for pieces in planned for p in pieces}.values():
            instance = next(self._layers.instances(plan.spec), None)  # A stage may have none.
            if plan.label in self._refused or not instance:
                continue
            try:
                self.checked_error = max(self.checked_error, check_piece(plan, *instance))
            except Unsupported as failure:
                self._refuse(plan.label, str(failure))

    def keep_only(self, agreed: Collection[tuple[str, int]]) -> None:
        """Run a part only at the row counts with which it is paired in `agreed`."""
        for kind, tiles in self.launches().items():
            if lost := [rows for rows in tiles if (kind, rows) not in agreed]:
                self._report(kind if len(lost) == len(tiles) else _at_rows(kind, lost), OUTVOTED)
        self._agreed = agreed

    def install(self) -> None:
        """Wrap the model's `forward`. This is the block's only lasting change to the engine."""
        stock: Callable[..., Any] = self._model.forward

        @wraps(stock)  # SGLang reads its signature.
        def forward(input_ids: Tensor, positions: Tensor, *args: Any, **options: Any) -> Any:
            # Pieces are timed in CUDA graphs, so they run only there.
            graphed = len(positions) and self._captures_decode(*args, **options)
            with ExitStack() as swapped:
                if graphed and (plan := self._logged_plan(len(positions))).launches:
                    for swap in self._swaps(plan):
                        swapped.enter_context(swap)
                return stock(input_ids, positions, *args, **options)

        self._model.forward = forward

    def _logged_plan(self, rows: int) -> BlockPlan:
        plan = self.plan(rows)
        if rows not in publisher.status.fused_block:
            summaries = [*(piece.summary() for piece in plan.ours.values()), *plan.switches]
            logger.info(f"wavefill block, {rows} rows: {'; '.join(summaries) or 'all stock'}")
            publisher.set_fused_block(rows, plan.launches)
        return plan

    def _refuse(self, kind: str, reason: str) -> None:
        if kind in self.launches():
            self._report(kind, reason)
        self._refused[kind] = reason

    def _refuse_to_race_fp8(self, kernel: str) -> None:
        """Leave stock the FP8 products that await a race, since we have no call of `kernel`."""
        if self._setting is not None:
            return
        for spec in (race.spec for race in self._races):
            if isinstance(spec, ProjectionSpec) and spec.linears[0].fp8:
                self._refused[spec.kind] = reason = f"they cannot be raced against {kernel}"
                warn_once(f"keeping the stock FP8 projections: {reason}")

    def _report(self, part: str, reason: str) -> None:
        self.problems[part] = reason
        warn_once(f"keeping the stock {part}: {reason}")


def _at_rows(kind: str, row_counts: Iterable[int]) -> str:
    """Return a phrase for the log, such as `wo_b at 1-8 and 32 rows`."""
    runs = groupby(enumerate(row_counts), lambda each: each[1] - each[0])
    spans = ([rows for _, rows in run] for _, run in runs)
    ranges = (f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
    return f"{kind} at {' and '.join(ranges)} rows"
