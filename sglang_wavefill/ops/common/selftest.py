"""What every start-up check shares: its poison, its tolerance, and how it reports a failure."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import one_line, warn_once
from sglang_wavefill.planner.overrides import Overrides

from .triton_utils import INTERPRETED

# As FP8 and as half of a bf16 this byte is NaN, and as an exponent it is infinite.
POISON = 0xFF


TOLERANCE = 6.7e-3
# Absolute, in a natural log. DSA's keys are rounded to bf16, which moves a logit nearly so far.
LSE_TOLERANCE = 1e-2
Checked = TypeVar("Checked")


class DoesNotRun(Unsupported):
    """A kernel that fails to compile or to launch, as opposed to one that is wrong."""


def relative_error(result: Tensor, reference: Tensor) -> float:
    """The worst request's. A NaN, or a row that should be zeros and is not, gives infinity."""
    misses = (result.double() - reference).flatten(1).norm(dim=1)
    errors = torch.where(misses == 0, 0.0, misses / reference.flatten(1).norm(dim=1))
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).max().item()


def require_match(kernel: object, result: Tensor, reference: Tensor) -> float:
    if (error := relative_error(result, reference)) > TOLERANCE:
        raise Unsupported(
            f"{kernel} failed the start-up check: relative error {error:.2g}, limit {TOLERANCE}"
        )
    return error


def require_lse_match(kernel: object, lse: Tensor, reference: Tensor) -> None:
    if not torch.allclose(lse.double(), reference, rtol=0, atol=LSE_TOLERANCE):
        raise Unsupported(f"{kernel} failed the start-up check: its log-sum-exp is wrong")


@contextmanager
def running(kernel: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Triton's failures share no narrower base.
        raise DoesNotRun(f"{kernel} does not compile or launch: {one_line(error)}") from error


def warn_of_plain_kernel(reason: str) -> None:
    warn_once(f"using the slower plain kernel, because {reason}")


def gluon_unless(obstacle: str | None) -> bool:
    """Return whether a public function uses the Gluon kernel, and warn once if it cannot."""
    if obstacle:
        warn_of_plain_kernel(f"the tuned one {obstacle}")
    return not obstacle


def gluon_or_portable(
    check: Callable[[bool], Checked], overrides: Overrides
) -> tuple[bool, Checked]:
    """Whether the tuned kernel is to serve, and what `check` gave for the one that is."""
    try:
        return not INTERPRETED, check(not INTERPRETED)
    except DoesNotRun as failure:
        # The plain kernel is slower than stock, so it serves only those who insist.
        if INTERPRETED or not overrides.force_ours:
            raise
        warn_of_plain_kernel(str(failure))
        return False, check(False)
