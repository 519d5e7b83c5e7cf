"""Judges whether an arm's log-probabilities differ from the reference's by more than rounding."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import BaseModel

from sglang_wavefill.engines.common.http import TokenLogprobs

from .results import Agreement, Run

NEW_TOKENS, TOP_TOKENS = 24, 20
# The reference is decoded at the light load and each run at the heavy one. So the baseline's gap
# from itself holds the rounding that batching causes, which an operator accepts already.
LIGHT_SLOTS, MIN_HEAVY_SLOTS = 4, 16

# Two correct kernels round differently, so they differ by more than one does from itself.
MAX_GAP_OVER_OWN, GAP_ALLOWANCE = 2.5, 0.02
# A baseline may repeat itself exactly, yet bf16 moves a trained model by 1% of its spread.
ROUNDING_GAP_OVER_SPREAD = 0.02
# Most of a list lies near its last token, so two lists that share nothing are only so far apart.
UNRELATED_GAP_OVER_SPREAD = 0.25
MIN_STEPS, MIN_STEPS_OVER_OWN = 16, 0.25

Answer = list[TokenLogprobs]
"""The tokens generated for one prompt. The first comes from the prefill."""


class AnswersVerdict(BaseModel):
    """The verdict on an arm's answers, over all of its runs."""

    verdict: Literal["agree", "differ", "untested"]
    reason: str
    mean_gap: float | None = None


def agreement(reference: list[Answer], answers: list[Answer]) -> Agreement:
    """Measure the gaps between one run's answers and the reference's, prompt by prompt.

    Each request has the same weight, since a corrupt one leaves the comparison at once.
    """
    request_gaps, worst, spreads, cut_short = [], 0.0, [], 0
    for expected, found in zip(reference, answers, strict=True):
        pairs = list(_steps_with_same_context(expected, found))
        diverged = any(a.token != b.token for a, b in pairs)
        cut_short += not diverged and len(found) < len(expected[:NEW_TOKENS])
        gaps = [_step_gap(a, b) for a, b in pairs if _is_finite(a) and _is_finite(b)]
        decoded = [a for a, b in pairs[1:] if _is_finite(a) and _is_finite(b)]
        spreads += [max(step.top.values()) - min(step.top.values()) for step in decoded]
        if gaps:
            # The prefill is usually stock in both, so it counts only where no decode step does.
            request_gaps.append(statistics.fmean(gaps[-len(decoded) :] if decoded else gaps))
            worst = max(worst, *gaps)
    return Agreement(
        steps=len(spreads),
        mean_gap=statistics.fmean(request_gaps or [0]),
        worst_gap=worst,
        broken_steps=broken_steps(answers),
        cut_short=cut_short,
        spread=statistics.fmean(spreads or [0]),
    )


def broken_steps(answers: list[Answer]) -> int:
    """Count the steps whose log-probabilities are missing, NaN or infinite.

    A disaggregated server need not list any for the prefill, which another server ran.
    """
    steps = (step for answer in answers for n, step in enumerate(answer) if n or step.top)
    return sum(not _is_finite(step) for step in steps)


def judge_answers(baseline: Sequence[Run], runs: Sequence[Run]) -> AnswersVerdict:
    """Return the verdict on an arm's `runs`, given how far the baseline differs from itself."""
    own, found = ([run.agreement for run in each if run.agreement] for each in (baseline, runs))
    if broken := sum(each.broken_steps for each in found):
        return AnswersVerdict(verdict="differ", reason=f"{broken} steps had a NaN or an infinity")
    if cut_short := sum(each.cut_short for each in found):
        return AnswersVerdict(verdict="differ", reason=f"{cut_short} of them ended early")
    if not (own and found):
        return AnswersVerdict(verdict="untested", reason="they were not compared")
    if min(each.steps for each in own) < MIN_STEPS:
        return AnswersVerdict(
            verdict="untested", reason="the baseline does not repeat its own tokens"
        )
    answers = _judge_gaps(own, found)
    if answers.verdict == "agree" and len(found) < len(runs):
        reason = f"they were compared in only {len(found)} of {len(runs)} runs"
        return AnswersVerdict(verdict="untested", reason=reason)
    return answers


def _judge_gaps(own: Sequence[Agreement], found: Sequence[Agreement]) -> AnswersVerdict:
    """Compare an arm's gaps from the reference, `found`, with the baseline's `own`."""
    # The worst run counts, since corruption under load may come and go.
    gap, noise = max(e.mean_gap for e in found), statistics.median(e.mean_gap for e in own)
    spread = statistics.median(each.spread for each in own)
    limit = max(MAX_GAP_OVER_OWN * noise + GAP_ALLOWANCE, ROUNDING_GAP_OVER_SPREAD * spread)
    reason = f"log-probability gap {gap:.3g}; the baseline's own is {noise:.3g}, limit {limit:.3g}"
    if gap > limit:
        return AnswersVerdict(verdict="differ", reason=reason, mean_gap=gap)
    unrelated = UNRELATED_GAP_OVER_SPREAD * spread
    # One corrupt request among many hardly moves the mean.
    worst, own_worst = (max(e.worst_gap for e in each) for each in (found, own))
    if worst > max(MAX_GAP_OVER_OWN * own_worst, unrelated / 2) + GAP_ALLOWANCE:
        reason = f"its worst step's gap is {worst:.3g}, and the baseline's own is {own_worst:.3g}"
        return AnswersVerdict(verdict="differ", reason=reason, mean_gap=gap)
    if limit > unrelated:
        reason = f"even unrelated ones would pass, as is usual with dummy weights ({reason})"
        return AnswersVerdict(verdict="untested", reason=reason, mean_gap=gap)
    steps, own_steps = (min(e.steps for e in each) for each in (found, own))
    if steps < MIN_STEPS_OVER_OWN * own_steps:
        reason = f"only {steps} steps could be compared, against the baseline's {own_steps}"
        return AnswersVerdict(verdict="untested", reason=reason, mean_gap=gap)
    return AnswersVerdict(verdict="agree", reason=reason, mean_gap=gap)


def _steps_with_same_context(
    expected: Answer, found: Answer
) -> Iterator[tuple[TokenLogprobs, TokenLogprobs]]:
    """Yield the pairs of steps that follow the same tokens. The last may choose different ones."""
    for a, b in zip(expected, found, strict=False):
        yield a, b
        if a.token != b.token:
            return


def _is_finite(step: TokenLogprobs) -> bool:
    return bool(step.top) and all(map(math.isfinite, step.top.values()))


def _step_gap(a: TokenLogprobs, b: TokenLogprobs) -> float:
    """Return the distance between two steps' log-probabilities, in nats.

    It is the mean difference of their lists, or how far the chosen tokens are from a tie, if that
    is more.

    >>> _step_gap(TokenLogprobs(1, {1: -1.0, 2: -2.0}), TokenLogprobs(1, {1: -1.5, 3: -4.0}))
    1.5
    >>> _step_gap(TokenLogprobs(1, {1: -1.0, 2: -4.0}), TokenLogprobs(2, {1: -1.0, 2: -4.0}))
    3.0
    """
    listed = a.top.keys() | b.top.keys()
    difference = statistics.fmean(abs(_log_prob(a, t) - _log_prob(b, t)) for t in listed)
    leads = (abs(_log_prob(step, a.token) - _log_prob(step, b.token)) for step in (a, b))
    return max(difference, statistics.fmean(leads))


def _log_prob(step: TokenLogprobs, token: int) -> float:
    """Return a token's log-probability, or for an unlisted one its bound: the lowest listed."""
    return step.top[token] if token in step.top else min(step.top.values())
