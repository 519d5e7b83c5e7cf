"""Counts the decode and verify steps whose attention ran ours and that ran stock, on the host.

As a step is run or captured, each kind of layer notes its route. A replay runs none of that code,
so an engine's hooks keep each graph's routes, and put them back when it is replayed. A step for
which nothing was noted is stock's, so a missing hook can never claim one for us.
"""

import threading
from collections.abc import Hashable
from typing import Literal, NamedTuple

from sglang_wavefill.planner.plan import Route
from sglang_wavefill.status import Reason, StepCount

from .status import publisher

# A route's reason may name its batch size, and without graphs there are hundreds of those.
MAX_DETAILED_OUTCOMES = 32
Routes = dict[Hashable, Route]
"""The route of each kind of attention layer in one step."""


class Outcome(NamedTuple):
    """How a step's attention ran. Its fields are those of `StepCount`."""

    route: Literal["ours", "partly", "stock"]
    reason: Reason = ""
    detail: str = ""


OURS = Outcome("ours")


class StepCounter:
    """Holds the routes of the step in progress, and the totals of those that have ended."""

    def __init__(self) -> None:
        self.routes: Routes = {}
        self._kinds = 0
        self._totals: dict[Outcome, tuple[int, int]] = {}
        self._publishing = threading.Lock()  # Older totals must not replace newer ones.

    def note(self, kind: Hashable, route: Route, kinds: int) -> None:
        """Record the route of one of the model's `kinds` of layer. One stock call decides it."""
        self._kinds = kinds
        if not route.ours or kind not in self.routes:
            self.routes[kind] = route

    def end_step(self, tokens: int, if_unrouted: Reason) -> None:
        """Count the step in progress, unless it decoded no tokens, and forget its routes.

        `if_unrouted` is the engine's explanation, should no layer have come to us.
        """
        if tokens:
            outcome = self._outcome(if_unrouted)
            if len(self._totals) >= MAX_DETAILED_OUTCOMES and outcome not in self._totals:
                outcome = outcome._replace(detail="")
            steps, earlier = self._totals.get(outcome, (0, 0))
            self._totals[outcome] = steps + 1, earlier + tokens
        self.routes = {}

    def publish(self) -> None:
        """Copy the totals into the status. Any thread may call it."""
        with self._publishing:
            totals = self._totals.copy().items()
            counts = [StepCount(**how._asdict(), steps=n, tokens=t) for how, (n, t) in totals]
            publisher.set_steps(counts)

    def _outcome(self, if_unrouted: Reason) -> Outcome:
        status, routes = publisher.status, self.routes
        if status.state == "stock":  # A call may fail after its route was noted.
            return Outcome("stock", "fallback")
        if not routes:
            # Where every layer lost the race, none is hooked.
            unhooked = if_unrouted == "other" and status.stock_layers
            return Outcome("stock", "stock_layers" if unhooked else if_unrouted)
        if stock := [route for route in routes.values() if not route.ours]:
            share: Literal["partly", "stock"] = "partly" if len(stock) < len(routes) else "stock"
            return Outcome(share, "routed", stock[0].reason)
        if len(routes) < self._kinds:
            return Outcome("partly", "other")
        return Outcome("partly", "stock_layers") if status.stock_layers else OURS


step_counter = StepCounter()
