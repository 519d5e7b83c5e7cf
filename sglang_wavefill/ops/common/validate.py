"""Checks on a public function's arguments. Each raises a `ValueError` that names the argument."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.planner.devices import Gpu

from .device import describe_gpu

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# The kernels hold a slot in 32 bits.
MAX_SLOTS = (1 << 31) - 1


def expect_tensor(
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str],
    device: torch.device | None,
) -> None:
    """An axis given by name may have any size."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if tensor.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != size
        for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but q is on {device}")
    if tensor.numel() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
        raise ValueError(f"{name} must be contiguous along its last axis")


def expect_out(out: Tensor, shape: Sequence[int], q: Tensor) -> None:
    expect_tensor("out", out, (q.dtype,), shape, q.device)
    if not out.is_contiguous() and _rows_overlap(out):
        raise ValueError("out has rows that overlap")


def _rows_overlap(out: Tensor) -> bool:
    """Requests' rows may interleave, so each distance between heads meets its nearest request."""
    (batch, heads, dim), (stride_request, stride_head, _) = out.shape, out.stride()
    offsets = (apart * stride_head for apart in range(1, heads))
    return (batch > 1 and stride_request < dim) or any(
        abs(offset - stride_request * min(round(offset / (stride_request or 1)), batch - 1)) < dim
        for offset in offsets
    )


def expect_number(name: str, value: float) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def expect_nsplit(nsplit: int | None) -> int | None:
    if nsplit is not None and not (isinstance(nsplit, Integral) and nsplit >= 1):
        raise ValueError(f"nsplit must be None or a whole number from 1, not {nsplit!r}")
    return nsplit and int(nsplit)


def expect_gpu(q: Tensor) -> Gpu:
    try:
        return describe_gpu(q.device)
    except Unsupported as error:
        raise ValueError(f"q is on an unsupported device: {error}") from None
