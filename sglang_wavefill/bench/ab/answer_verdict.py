"""Whether an arm's answers lie as near to the reference as rounding explains."""

import statistics
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from .results import Agreement, Run

# Two correct kernels round differently, so they differ by more than one does from itself.
MOST_GAP_OVER_OWN, GAP_ALLOWANCE = 2.5, 0.02
# A baseline may repeat itself exactly, yet bf16 moves a trained model by 1% of its spread.
ROUNDING_GAP_OVER_SPREAD = 0.02
# Most of a list lies near its last token, so two lists that share nothing are only so far apart.
UNRELATED_GAP_OVER_SPREAD = 0.25
LEAST_STEPS, LEAST_STEPS_OVER_OWN = 16, 0.25


class Answers(BaseModel):
    verdict: Literal["agree", "differ", "untested"]
    reason: str
    mean_gap: float | None = None


def judge_answers(baseline: Sequence[Run], runs: Sequence[Run]) -> Answers:
    own, found = ([run.agreement for run in each if run.agreement] for each in (baseline, runs))
    if broken := sum(each.broken_steps for each in found):
        return Answers(verdict="differ", reason=f"{broken} steps had a NaN or an infinity")
    if cut_short := sum(each.cut_short for each in found):
        return Answers(verdict="differ", reason=f"{cut_short} of them ended early")
    if not (own and found):
        return Answers(verdict="untested", reason="they were not compared")
    if min(each.steps for each in own) < LEAST_STEPS:
        return Answers(verdict="untested", reason="the baseline does not repeat its own tokens")
    answers = _judge_gaps(own, found)
    if answers.verdict == "agree" and len(found) < len(runs):
        reason = f"they were compared in only {len(found)} of {len(runs)} runs"
        return Answers(verdict="untested", reason=reason)
    return answers


def _judge_gaps(own: Sequence[Agreement], found: Sequence[Agreement]) -> Answers:
    # The worst run counts, since corruption under load may come and go.
    gap, noise = max(e.mean_gap for e in found), statistics.median(e.mean_gap for e in own)
    spread = statistics.median(each.spread for each in own)
    limit = max(MOST_GAP_OVER_OWN * noise + GAP_ALLOWANCE, ROUNDING_GAP_OVER_SPREAD * spread)
    reason = f"log-probability gap {gap:.3g}; the baseline's own is {noise:.3g}, limit {limit:.3g}"
    if gap > limit:
        return Answers(verdict="differ", reason=reason, mean_gap=gap)
    unrelated = UNRELATED_GAP_OVER_SPREAD * spread
    # One corrupt request among many hardly moves the mean.
    worst, own_worst = (max(e.worst_gap for e in each) for each in (found, own))
    if worst > max(MOST_GAP_OVER_OWN * own_worst, unrelated / 2) + GAP_ALLOWANCE:
        reason = f"its worst step's gap is {worst:.3g}, and the baseline's own is {own_worst:.3g}"
        return Answers(verdict="differ", reason=reason, mean_gap=gap)
    if limit > unrelated:
        reason = f"even unrelated ones would pass, as is usual with dummy weights ({reason})"
        return Answers(verdict="untested", reason=reason, mean_gap=gap)
    steps, own_steps = (min(e.steps for e in each) for each in (found, own))
    if steps < LEAST_STEPS_OVER_OWN * own_steps:
        reason = f"only {steps} steps could be compared, against the baseline's {own_steps}"
        return Answers(verdict="untested", reason=reason, mean_gap=gap)
    return Answers(verdict="agree", reason=reason, mean_gap=gap)
