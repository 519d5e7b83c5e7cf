"""The verdicts: on speed at each concurrency and overall, on the answers, and on the gate."""

import statistics
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from .arms import Arm
from .cautions import cautions
from .intervals import Ratio, compare
from .results import Results

# Two correct kernels round differently, so they differ by more than one does from itself. The
# allowance is for a baseline that repeats itself almost exactly.
MOST_GAP_OVER_OWN, GAP_ALLOWANCE = 2.5, 0.02
# Most of a list lies near its last token, so two lists that share nothing are only so far apart.
UNRELATED_GAP_OVER_SPREAD = 0.25
LEAST_STEPS = 16
LEAST_FALL = 0.02  # A saturated server's throughput wanders by less.
MEDIANS = ("request_tokens_per_s", "latency_p50_s", "itl_p50_ms", "itl_p99_ms")


class Row(BaseModel):
    """Tokens/s is the geometric mean of the runs. The other figures are their medians."""

    concurrency: int
    runs: int
    tokens_per_s: float
    request_tokens_per_s: float
    latency_p50_s: float
    itl_p50_ms: float
    itl_p99_ms: float
    errors: int
    speed: Ratio | None
    falls: bool = False
    """Throughput is lower than at the concurrency before."""


class Answers(BaseModel):
    verdict: Literal["agree", "differ", "untested"]
    reason: str
    mean_gap: float | None = None


class ArmSummary(BaseModel):
    name: str
    rows: list[Row]
    overall: Ratio | None
    """Of each run's geometric mean over the concurrencies. The baseline has no ratios."""
    answers: Answers


class Summary(BaseModel):
    arms: list[ArmSummary]
    cautions: list[str]


def summarise(results: Results) -> Summary:
    arms = [_summarise_arm(results, arm) for arm in results.arms]
    return Summary(arms=arms, cautions=list(dict.fromkeys(cautions(results))))


def gate_failures(results: Results, summary: Summary, least: float) -> Iterator[str]:
    """Each arm but the baseline and its control must be shown to reach `least` times its speed."""
    if results.stopped:
        yield "it did not finish"
    for arm, found in zip(results.arms, summary.arms, strict=True):
        if errors := sum(row.errors for row in found.rows):
            yield f"{arm.name} had {errors} failed requests"
        if found.answers.verdict == "differ":
            yield f"{arm.name}'s answers differ"
        if arm.is_like(results.arms[0]):
            continue
        if not (found.overall and found.overall.low and found.overall.low >= least):
            yield f"{arm.name} is not shown to reach {least:g}x overall"
        for row in found.rows:
            if row.speed and row.speed.high and row.speed.high < least:
                yield f"{arm.name} is under {least:g}x at concurrency {row.concurrency}"


def _summarise_arm(results: Results, arm: Arm) -> ArmSummary:
    levels = results.workload.concurrency
    rows: list[Row] = []
    for level in levels:
        if not (points := results.points_of(arm, level)):
            continue
        row = Row(
            concurrency=level,
            runs=len(points),
            tokens_per_s=statistics.geometric_mean(point.tokens_per_s for point in points),
            errors=sum(point.errors for point in points),
            speed=_speed(results, arm, [level]),
            **{name: statistics.median(getattr(p, name) for p in points) for name in MEDIANS},
        )
        row.falls = bool(rows) and row.tokens_per_s < (1 - LEAST_FALL) * rows[-1].tokens_per_s
        rows.append(row)
    overall = _speed(results, arm, levels)
    return ArmSummary(name=arm.name, rows=rows, overall=overall, answers=_answers(results, arm))


def _speed(results: Results, arm: Arm, levels: list[int]) -> Ratio | None:
    """From the runs that have all of `levels`."""
    samples: list[list[float]] = [[], []]
    errors = 0
    for each, values in zip((results.arms[0], arm), samples, strict=True):
        for run in results.runs_of(each):
            points = [point for point in run.points if point.concurrency in levels]
            if len(points) == len(levels):
                values.append(statistics.geometric_mean(point.tokens_per_s for point in points))
                errors += sum(point.errors for point in points)
    if arm is results.arms[0] or not all(samples):
        return None
    count = len(results.workload.concurrency)
    speed = compare(samples[0], samples[1], family=count + (count > 1))
    return speed.model_copy(update={"verdict": "inconclusive"}) if errors else speed


def _answers(results: Results, arm: Arm) -> Answers:
    own, found = (
        [run.agreement for run in results.runs_of(each) if run.agreement]
        for each in (results.arms[0], arm)
    )
    if broken := sum(each.broken_steps for each in found):
        return Answers(verdict="differ", reason=f"{broken} steps had a NaN or an infinity")
    if not (own and found):
        return Answers(verdict="untested", reason="they were not compared")
    if (own_steps := min(each.steps for each in own)) < LEAST_STEPS:
        return Answers(verdict="untested", reason="the baseline does not repeat its own tokens")
    if min(each.steps for each in found) < min(LEAST_STEPS, own_steps / 4):
        return Answers(verdict="differ", reason="its first tokens are not the baseline's")
    # The worst run counts, since corruption under load may come and go.
    gap, noise = max(e.mean_gap for e in found), statistics.median(e.mean_gap for e in own)
    limit = MOST_GAP_OVER_OWN * noise + GAP_ALLOWANCE
    reason = f"log-probability gap {gap:.3g}; the baseline's own is {noise:.3g}, limit {limit:.3g}"
    if gap > limit:
        return Answers(verdict="differ", reason=reason, mean_gap=gap)
    unrelated = UNRELATED_GAP_OVER_SPREAD * statistics.median(each.spread for each in own)
    # A corrupt request leaves the comparison after one step, so it hardly moves the mean.
    worst, own_worst = (max(e.worst_gap for e in each) for each in (found, own))
    if worst > max(MOST_GAP_OVER_OWN * own_worst, unrelated / 2) + GAP_ALLOWANCE:
        reason = f"its worst step's gap is {worst:.3g}, and the baseline's own is {own_worst:.3g}"
        return Answers(verdict="differ", reason=reason, mean_gap=gap)
    if limit > unrelated:
        reason = f"even unrelated ones would pass, as is usual with dummy weights ({reason})"
        return Answers(verdict="untested", reason=reason, mean_gap=gap)
    return Answers(verdict="agree", reason=reason, mean_gap=gap)
