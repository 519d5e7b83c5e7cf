"""Compares servers' answers by log-probability. Rounding alone makes greedy text diverge."""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from ...serving.client import Client, Prompt
from ...serving.protocol import Step
from .load import in_slots
from .results import Agreement

NEW_TOKENS, TOP_TOKENS = 24, 20
# The reference is decoded at the light load and each run at the heavy one. So the baseline's gap
# from itself holds the rounding that batching causes, which an operator accepts already.
LIGHT_SLOTS, LEAST_HEAVY_SLOTS = 4, 16


async def decode_steps(client: Client, prompts: Sequence[Prompt], slots: int) -> list[list[Step]]:
    return await in_slots(partial(client.steps, tokens=NEW_TOKENS, top=TOP_TOKENS), prompts, slots)


def agreement(reference: list[list[Step]], answers: list[list[Step]]) -> Agreement:
    """Over the decode steps whose earlier tokens match. A request's first step is prefill's."""
    gaps, spreads = [], []
    for expected, found in zip(reference, answers, strict=True):
        for (last_a, a), (last_b, b) in zip(pairwise(expected), pairwise(found), strict=False):
            if last_a.token != last_b.token:
                break
            if _is_sound(a) and _is_sound(b):
                gaps.append(_gap(a.top, b.top))
                spreads.append(max(a.top.values()) - min(a.top.values()))
    return Agreement(
        steps=len(gaps),
        mean_gap=statistics.fmean(gaps or [0]),
        worst_gap=max(gaps, default=0),
        broken_steps=sum(not _is_sound(step) for found in answers for step in found[1:]),
        spread=statistics.fmean(spreads or [0]),
    )


def _is_sound(step: Step) -> bool:
    return bool(step.top) and all(map(math.isfinite, step.top.values()))


def _gap(a: dict[int, float], b: dict[int, float]) -> float:
    """A token that one list lacks is at most as likely there as that list's last.

    >>> _gap({1: -1.0, 2: -2.0}, {1: -1.5, 3: -4.0})
    1.5
    """
    least_a, least_b = min(a.values()), min(b.values())
    return statistics.fmean(abs(a.get(t, least_a) - b.get(t, least_b)) for t in a.keys() | b.keys())
