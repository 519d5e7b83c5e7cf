"""Compares servers' answers by log-probability. Rounding alone makes greedy text diverge."""

import math
import statistics
from collections.abc import Iterator

from ...serving.protocol import Step
from .results import Agreement

NEW_TOKENS, TOP_TOKENS = 24, 20
# The reference is decoded at the light load and each run at the heavy one. So the baseline's gap
# from itself holds the rounding that batching causes, which an operator accepts already.
LIGHT_SLOTS, LEAST_HEAVY_SLOTS = 4, 16

Answer = list[Step]
"""Its first step is the prefill's."""


def agreement(reference: list[Answer], answers: list[Answer]) -> Agreement:
    """Each request has the same weight, since a corrupt one leaves the comparison at once."""
    request_gaps, worst, spreads, cut_short = [], 0.0, [], 0
    for expected, found in zip(reference, answers, strict=True):
        pairs = list(_with_one_context(expected, found))
        parted = any(a.token != b.token for a, b in pairs)
        cut_short += not parted and len(found) < len(expected[:NEW_TOKENS])
        gaps = [_step_gap(a, b) for a, b in pairs if _is_sound(a) and _is_sound(b)]
        decoded = [a for a, b in pairs[1:] if _is_sound(a) and _is_sound(b)]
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
    """A disaggregated server need not list tokens for the prefill, which another server ran."""
    steps = (step for answer in answers for n, step in enumerate(answer) if n or step.top)
    return sum(not _is_sound(step) for step in steps)


def _with_one_context(expected: Answer, found: Answer) -> Iterator[tuple[Step, Step]]:
    """The pairs of steps that follow the same tokens. The last may choose different ones."""
    for a, b in zip(expected, found, strict=False):
        yield a, b
        if a.token != b.token:
            return


def _is_sound(step: Step) -> bool:
    return bool(step.top) and all(map(math.isfinite, step.top.values()))


def _step_gap(a: Step, b: Step) -> float:
    """The mean difference of the lists, or how far the chosen tokens are from a tie, if more.

    >>> _step_gap(Step(1, {1: -1.0, 2: -2.0}), Step(1, {1: -1.5, 3: -4.0}))
    1.5
    >>> _step_gap(Step(1, {1: -1.0, 2: -4.0}), Step(2, {1: -1.0, 2: -4.0}))
    3.0
    """
    listed = a.top.keys() | b.top.keys()
    difference = statistics.fmean(abs(_log_prob(a, t) - _log_prob(b, t)) for t in listed)
    leads = (abs(_log_prob(step, a.token) - _log_prob(step, b.token)) for step in (a, b))
    return max(difference, statistics.fmean(leads))


def _log_prob(step: Step, token: int) -> float:
    """A token that the list lacks is at most as likely as the list's last."""
    return step.top[token] if token in step.top else min(step.top.values())
