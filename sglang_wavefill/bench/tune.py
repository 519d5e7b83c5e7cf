"""What both tuners do to set their winner against the stock kernel."""

import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from sglang_wavefill.ops.sparse.spec import Contexts

from .runner import BASELINE_TOLERANCE, BenchmarkRunner, Inputs

Times = dict[str, float]  # By the name of the contexts.
Work = TypeVar("Work", bound=Inputs)


def mean_us(mix: Mapping[Contexts, float], times: Times, extra_us: float = 0.0) -> float:
    return math.prod((times[c.name] + extra_us) ** weight for c, weight in mix.items())


def time_stock(
    bench: BenchmarkRunner, name: str, workloads: Mapping[str, Work], bind: Callable[[Work], object]
) -> Times:
    """Empty if it fails on any of them."""
    try:
        return {
            contexts: bench.time_if_right(each, bind(each), "it", BASELINE_TOLERANCE)
            for contexts, each in workloads.items()
        }
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Whatever another library raises, the rest goes on.
        bench.skip(name, failure)
        return {}
