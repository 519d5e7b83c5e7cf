"""What a reader must know before trusting an A/B's figures."""

import statistics
from collections.abc import Iterator

from .results import Results, Run

STALLED_BELOW, CLIENT_BOUND_ABOVE = 0.75, 0.9


def cautions(results: Results) -> Iterator[str]:
    if results.stopped:
        yield f"Stopped early: {results.stopped}"
    if not results.restarts:
        yield "The servers were not restarted, so the intervals leave out how starts differ."
    if results.rounds < 3:
        yield "Under three rounds seldom give a verdict."
    for what in ("model", "engine"):
        if len(found := dict.fromkeys(str(getattr(run, what)) for run in results.runs)) > 1:
            yield f"The servers differ in their {what}: {', '.join(found)}."
    for run in results.runs:
        yield from (f"{run.arm}: {warning}" for warning in run.warnings)
    for arm in results.arms:
        for level in results.workload.concurrency:
            if not (points := results.points_of(arm, level)):
                continue
            where, rates = f"{arm.name} at {level}", [point.tokens_per_s for point in points]
            if error := next((point.first_error for point in points if point.errors), None):
                yield f"{where} had failed requests, so it gets no verdict. The first: {error}"
            if min(rates) < STALLED_BELOW * statistics.median(rates):
                yield f"{where} had a very slow run, as from a compile stall or other traffic."
            if max(point.client_busy for point in points) > CLIENT_BOUND_ABOVE:
                yield f"{where} may be limited by the load generator, which filled a CPU core."
            if layers := _on_stock(results.runs_of(arm)[-1], level):
                yield f"{where} routes its {' and '.join(layers)} layers to stock."


def _on_stock(run: Run, concurrency: int) -> list[str]:
    plans = run.plans_at(concurrency)
    return [layer.layer for layer in plans if layer.route == "stock"]
