"""This process's status, and who is told when it changes."""

import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from sglang_wavefill import __version__
from sglang_wavefill.log import one_line, warn_once
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.plan import Plan, TunedLookup, tuned_route
from sglang_wavefill.race.base import Race
from sglang_wavefill.settings import Settings
from sglang_wavefill.status import (
    LayerStatus,
    RaceResult,
    RaceStatus,
    RankStatus,
    SharingStatus,
    StepCount,
)

# SGLang captures about 50 sizes. Without graphs each size gets a plan, and so a metric's label.
MAX_BATCH_SIZES = 128


@contextmanager
def never_fatal() -> Iterator[None]:
    """Turn an error in publishing the status into a warning.

    Publishing runs in the engine's own loop, and a status is not worth stopping a server for.
    """
    try:
        yield
    except (AttributeError, OSError, RuntimeError, ValueError) as error:
        warn_once(f"the status could not be published: {one_line(error)}")


class StatusPublisher:
    """Holds this rank's status, and calls each of its `subscribers` when that changes."""

    def __init__(self) -> None:
        self.status = RankStatus(host=socket.gethostname(), pid=os.getpid(), version=__version__)
        self.subscribers: list[Callable[[RankStatus], None]] = []
        self._detail_before_idle = ""
        self._notifying = threading.Lock()  # The counts of steps may come from another thread.

    def set_started(self, detail: str, gpu: str, settings: Settings) -> None:
        self.status.gpu, self.status.settings = gpu, settings.model_dump(mode="json")
        self.set_state("active", detail)

    def set_state(self, state: Literal["active", "stock", "idle"], detail: str) -> None:
        """Change the state, unless it is `stock`.

        A process may build several backends, and is `stock` for good once one of them is.
        """
        if self.status.state != "stock":
            self.status.state, self.status.detail = state, detail
            self._notify()

    def set_idle(self, reason: str) -> None:
        self._detail_before_idle = self.status.detail
        self.set_state("idle", reason)

    def set_resumed(self) -> None:
        """Return from `idle` to `active`, with the detail that it had before."""
        self.set_state("active", self._detail_before_idle)

    def amend(self, remark: str) -> None:
        """Append a remark to the detail, once."""
        if remark not in self.status.detail:
            self.status.detail += f"; {remark}"
            self._notify()

    def set_plans(self, batch: int, plans: Sequence[Plan]) -> None:
        if len(self.status.plans) < MAX_BATCH_SIZES:
            # The other thread may be walking through the old dict.
            self.status.plans = self.status.plans | {batch: [*map(_layer_status, plans)]}
            self._notify()

    def set_stock_layers(self, count: int, reason: str) -> None:
        self.status.stock_layers[reason] = count
        self._notify()

    def set_fused_block(self, rows: int, pieces: Iterable[str]) -> None:
        self.status.fused_block[rows] = [*pieces]
        self._notify()

    def set_sharing(self, keys_listed: int, reads_saved: int) -> None:
        self.status.sharing = SharingStatus(keys_listed=keys_listed, reads_saved=reads_saved)
        self._notify()

    def set_races(self, tuned_tables: TunedLookup, races: Iterable[Race]) -> None:
        """Add what the tables say of each race. A process may build several backends."""
        for each in (_race_status(race, tuned_tables) for race in races):
            if each not in self.status.races:
                self.status.races.append(each)
        self._notify()

    def set_steps(self, steps: list[StepCount]) -> None:
        if steps != self.status.steps:
            self.status.steps = steps
            self._notify()

    def _notify(self) -> None:
        for subscriber in self.subscribers:
            with self._notifying, never_fatal():
                subscriber(self.status)


def _layer_status(plan: Plan) -> LayerStatus:
    return LayerStatus(
        layer=plan.label, route=plan.route.name, nsplit=plan.nsplit, target_ctas=plan.target_ctas,
        waves=plan.waves.count, utilization=round(plan.waves.utilization, 4),
        summary=plan.summary(),
    )  # fmt: skip


def _race_status(race: Race, tuned_tables: TunedLookup) -> RaceStatus:
    results: dict[int, RaceResult | None] = dict.fromkeys(race.batches)
    sources = []
    for batch in race.batches:
        choice = tuned_tables.find(race.spec, batch)
        if not (choice and (route := tuned_route(choice, batch))):
            continue
        # The entry that gives the launch may have been timed against another stock kernel.
        listed = tuned_tables.by_batch.get(batch, ())
        timed = next((e for e in listed if e.entry.stock and e.entry.serves(race.spec)), None)
        speedup = timed.entry.speedup if timed else None
        results[batch] = RaceResult(route=route.name, speedup=speedup and round(speedup, 3))
        sources.append((timed or choice).file)
    return RaceStatus(
        layer=race.spec.kind, stock=race.stock, sources=[*dict.fromkeys(sources)], results=results,
        attention=isinstance(race.spec, SparseSpec | DenseSpec),
    )  # fmt: skip


publisher = StatusPublisher()
