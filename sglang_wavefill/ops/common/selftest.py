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
# This limits the relative error of any one request.
TOLERANCE = 6.7e-3
# This is absolute, in a natural log. Rounding DSA's keys to bf16 moves a logit nearly so far.
LSE_TOLERANCE = 1e-2
Checked = TypeVar("Checked")


class DoesNotRun(Unsupported):
    """Raised for a kernel that fails to compile or to launch, as opposed to one that is wrong."""


def relative_error(result: Tensor, reference: Tensor) -> float:
    """Return the largest relative L2 error of any row.

    A NaN, or a row that should be zeros and is not, gives infinity.
    """
    misses = (result.double() - reference).flatten(1).norm(dim=1)
    errors = torch.where(misses == 0, 0.0, misses / reference.flatten(1).norm(dim=1))
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).max().item()


def require_match(kernel: object, result: Tensor, reference: Tensor) -> float:
    """Return the relative error, or raise `Unsupported` if it is above `TOLERANCE`."""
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
    """Turn any exception in the block into a `DoesNotRun` that names `kernel`."""
    try:
        yield
    except Exception as error:  # Triton's failures share no narrower base.
        raise DoesNotRun(f"{kernel} does not compile or launch: {one_line(error)}") from error


def warn_of_portable_kernel(reason: str) -> None:
    warn_once(f"using the slower plain kernel, because {reason}")


def gluon_unless(obstacle: str | None) -> bool:
    """Return whether a public function uses the Gluon kernel, and warn once if it cannot."""
    if obstacle:
        warn_of_portable_kernel(f"the tuned one {obstacle}")
    return not obstacle


def gluon_or_portable(
    check: Callable[[bool], Checked], overrides: Overrides
) -> tuple[bool, Checked]:
    """Run `check(use_gluon)`, and return whether the Gluon kernel serves, with the result."""
    try:
        return not INTERPRETED, check(not INTERPRETED)
    except DoesNotRun as failure:
        # The portable kernel is slower than stock, so it serves only those who insist.
        if INTERPRETED or not overrides.force_ours:
            raise
        warn_of_portable_kernel(str(failure))
        return False, check(False)
