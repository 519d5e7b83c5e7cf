"""This process's status, and who is told when it changes."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from sglang_wavefill import __version__
from sglang_wavefill.log import one_line, warn_once
from sglang_wavefill.planner.plan import Plan
from sglang_wavefill.settings import Settings
from sglang_wavefill.status import LayerStatus, RankStatus, SharingStatus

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
            self.status.plans[batch] = [_layer_status(plan) for plan in plans]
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

    def _notify(self) -> None:
        for subscriber in self.subscribers:
            with never_fatal():
                subscriber(self.status)


def _layer_status(plan: Plan) -> LayerStatus:
    return LayerStatus(
        layer=plan.label, route=plan.route.name, nsplit=plan.nsplit, target_ctas=plan.target_ctas,
        waves=plan.waves.count, utilization=round(plan.waves.utilization, 4),
        summary=plan.summary(),
    )  # fmt: skip


publisher = StatusPublisher()
