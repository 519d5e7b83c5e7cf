"""Derives an A/B's verdicts from its results: speed ratios, cautions, and the gate's failures."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import BaseModel
from scipy import special

from .arms import Arm
from .logprobs import AnswersVerdict, judge_answers
from .results import Results, Run

CONFIDENCE = 0.95
# These are shares: of the median run's throughput, and of one CPU core.
STALLED_BELOW, CLIENT_BOUND_ABOVE = 0.75, 0.9
MIN_FALL = 0.02  # A saturated server's throughput wanders by less.
MEDIANS = ("request_tokens_per_s", "latency_p50_s", "itl_p50_ms", "itl_p99_ms")
Verdict = Literal["faster", "slower", "inconclusive"]


class Ratio(BaseModel):
    """An arm's throughput over the baseline's. It has an interval if each has two runs or more."""

    ratio: float
    low: float | None = None
    high: float | None = None
    verdict: Verdict = "inconclusive"


class Row(BaseModel):
    """One arm at one concurrency, over all of its runs.

    `tokens_per_s` is the runs' geometric mean. The other rates and times are their medians.
    """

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
    """Whether throughput is lower than at the concurrency before."""


class ArmSummary(BaseModel):
    name: str
    rows: list[Row]
    overall: Ratio | None
    """The ratio of the runs' geometric means over all concurrencies. The baseline has none."""
    answers: AnswersVerdict


class Summary(BaseModel):
    arms: list[ArmSummary]
    cautions: list[str]


def summarise(results: Results) -> Summary:
    arms = [_summarise_arm(results, arm) for arm in results.arms]
    return Summary(arms=arms, cautions=list(dict.fromkeys(_cautions(results))))


def answer_failures(summary: Summary, must_agree: bool) -> Iterator[str]:
    """Yield a reason for each arm whose answers differ, or are untested but `must_agree`."""
    for arm in summary.arms:
        if arm.answers.verdict == "differ":
            yield f"{arm.name}'s answers differ"
        elif arm.answers.verdict == "untested" and must_agree and arm is not summary.arms[0]:
            yield f"{arm.name}'s answers are untested (--no-answers gates on speed alone)"


def speed_failures(results: Results, summary: Summary, min_ratio: float) -> Iterator[str]:
    """Yield the reasons for which the speed gate fails.

    Each arm but the baseline and its control must be shown to reach `min_ratio` times the
    baseline's speed.
    """
    if results.stopped:
        yield "it did not finish"
    for arm, found in zip(results.arms, summary.arms, strict=True):
        if errors := sum(row.errors for row in found.rows):
            yield f"{arm.name} had {errors} failed requests"
        if arm.is_same_as(results.arms[0]):
            continue
        if not (found.overall and found.overall.low and found.overall.low >= min_ratio):
            yield f"{arm.name} is not shown to reach {min_ratio:g}x overall"
        for row in found.rows:
            if row.speed and row.speed.high and row.speed.high < min_ratio:
                yield f"{arm.name} is under {min_ratio:g}x at concurrency {row.concurrency}"


def compare(baseline: Sequence[float], arm: Sequence[float], family: int = 1) -> Ratio:
    """Return the ratio of two sets of throughputs, with Welch's interval on their logarithms.

    Each run is one sample. Its requests share its start and its batches, so they are no evidence of
    the next run. The interval is widened so that `family` of them all hold at once, with
    `CONFIDENCE`.

    >>> ratio = compare([100, 101, 99], [110, 112, 111])
    >>> f"{ratio.ratio:.3f} ({ratio.low:.3f} to {ratio.high:.3f}), {ratio.verdict}"
    '1.110 (1.086 to 1.134), faster'
    """
    samples = [[math.log(value) for value in values] for values in (baseline, arm)]
    centre = statistics.fmean(samples[1]) - statistics.fmean(samples[0])
    if min(map(len, samples)) < 2:
        return Ratio(ratio=math.exp(centre))
    # The floor stands for the clock's resolution, and keeps equal samples from dividing by zero.
    variances = [max(statistics.variance(logs), 1e-12) / len(logs) for logs in samples]
    freedom = sum(variances) ** 2 / sum(
        variance**2 / (len(logs) - 1) for variance, logs in zip(variances, samples, strict=True)
    )
    quantile = special.stdtrit(freedom, 1 - (1 - CONFIDENCE) / (2 * family))
    half_width = min(quantile * math.sqrt(sum(variances)), 100)
    low, high = math.exp(centre - half_width), math.exp(centre + half_width)
    verdict: Verdict = "faster" if low > 1 else "slower" if high < 1 else "inconclusive"
    return Ratio(ratio=math.exp(centre), low=low, high=high, verdict=verdict)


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
        row.falls = bool(rows) and row.tokens_per_s < (1 - MIN_FALL) * rows[-1].tokens_per_s
        rows.append(row)
    overall = _speed(results, arm, levels)
    answers = judge_answers(results.runs_of(results.arms[0]), results.runs_of(arm))
    return ArmSummary(name=arm.name, rows=rows, overall=overall, answers=answers)


def _speed(results: Results, arm: Arm, levels: list[int]) -> Ratio | None:
    """Compare an arm with the baseline over `levels`, from the runs that have all of them."""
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


def _cautions(results: Results) -> Iterator[str]:
    """Yield the reasons to doubt the figures."""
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
            if layers := _stock_layers(results.runs_of(arm)[-1], level):
                yield f"{where} routes its {' and '.join(layers)} layers to stock."


def _stock_layers(run: Run, concurrency: int) -> list[str]:
    plans = run.plans_at(concurrency)
    return [layer.layer for layer in plans if layer.route == "stock"]
