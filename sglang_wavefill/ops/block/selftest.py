"""The fused block's start-up check: a piece beside the stock sequence, both against float64."""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.compile_cache import discard_damaged_entries
from sglang_wavefill.ops.common.selftest import require_match, running

from .launch import KERNEL_NAMES, run_piece
from .params import Weights
from .plan import PiecePlan
from .reference import piece_reference, random_inputs

MAX_ERROR_OVER_STOCK = 1.1
# Rounding the rows to FP8 costs stock about 0.03. Far past that, it computes something else.
STOCK_TOLERANCE = 0.1


def check_piece(plan: PiecePlan, weights: Weights, stock: Callable[..., Sequence[Tensor]]) -> float:
    """Check one launch on these weights and return its error, or raise `Unsupported`.

    `stock` takes the inputs of `run_piece`, which it may overwrite, and returns its outputs.
    """
    discard_damaged_entries(KERNEL_NAMES)
    name, inputs = f"{plan.label} at {plan.config}", random_inputs(plan.spec, weights, plan.batch)
    reference = piece_reference(plan.spec, weights, *inputs)
    with running(name):
        ours = [each.cpu() for each in run_piece(plan, weights, *inputs)]
    with running(f"stock's {plan.label}"):
        theirs = [each.cpu() for each in stock(*inputs)]

    worst = max(require_match(name, *pair) for pair in zip(ours, reference, strict=True))
    error, stock_error = rms_error(ours, reference), rms_error(theirs, reference)
    if not stock_error <= STOCK_TOLERANCE:
        raise Unsupported(f"stock's {plan.label} differs from ours by {stock_error:.2g}")
    if error > MAX_ERROR_OVER_STOCK * stock_error:
        raise Unsupported(f"{name} has an RMS error of {error:.3g}, and stock {stock_error:.3g}")
    return worst


def rms_error(results: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    """Return the root mean square of each output's relative L2 error, or NaN if one has a NaN."""
    tiny = torch.finfo(torch.float64).tiny  # Dummy weights can make a whole output zero.
    errors = (
        (result.double().view_as(exact) - exact).norm() / exact.norm().clamp(min=tiny)
        for result, exact in zip(results, reference, strict=True)
    )
    return float(statistics.fmean(error**2 for error in errors) ** 0.5)
