"""The verdicts: on speed at each concurrency and overall, and on the gate."""

import statistics
from collections.abc import Iterator

from pydantic import BaseModel

from .answer_verdict import Answers, judge_answers
from .arms import Arm
from .cautions import cautions
from .intervals import Ratio, compare
from .results import Results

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


def answer_failures(summary: Summary, must_agree: bool) -> Iterator[str]:
    for arm in summary.arms:
        if arm.answers.verdict == "differ":
            yield f"{arm.name}'s answers differ"
        elif arm.answers.verdict == "untested" and must_agree and arm is not summary.arms[0]:
            yield f"{arm.name}'s answers are untested (--no-answers gates on speed alone)"


def speed_failures(results: Results, summary: Summary, least: float) -> Iterator[str]:
    """Each arm but the baseline and its control must be shown to reach `least` times its speed."""
    if results.stopped:
        yield "it did not finish"
    for arm, found in zip(results.arms, summary.arms, strict=True):
        if errors := sum(row.errors for row in found.rows):
            yield f"{arm.name} had {errors} failed requests"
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
    answers = judge_answers(results.runs_of(results.arms[0]), results.runs_of(arm))
    return ArmSummary(name=arm.name, rows=rows, overall=overall, answers=answers)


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
