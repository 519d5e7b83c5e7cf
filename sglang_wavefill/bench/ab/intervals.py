"""The ratio of two arms' throughputs, and how far to trust it."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel
from scipy import special

CONFIDENCE = 0.95
Verdict = Literal["faster", "slower", "inconclusive"]


class Ratio(BaseModel):
    ratio: float
    low: float | None = None
    high: float | None = None
    verdict: Verdict = "inconclusive"


def compare(baseline: Sequence[float], arm: Sequence[float], family: int = 1) -> Ratio:
    """Welch's interval on logarithms, with one sample for each run.

    A run's requests share its start and its batches, so they are no evidence of the next run.
    The interval is widened so that `family` of them all hold at once, with `CONFIDENCE`.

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
    reach = min(quantile * math.sqrt(sum(variances)), 100)
    low, high = math.exp(centre - reach), math.exp(centre + reach)
    verdict: Verdict = "faster" if low > 1 else "slower" if high < 1 else "inconclusive"
    return Ratio(ratio=math.exp(centre), low=low, high=high, verdict=verdict)
