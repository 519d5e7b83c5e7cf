"""Checks on the arguments of public calls. Each error names its argument."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from sglang_wavefill.errors import InvalidArgument, Unsupported
from sglang_wavefill.planner.devices import Gpu

from .device import describe_gpu

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# The kernels hold a slot in 32 bits.
MAX_SLOTS = (1 << 31) - 1


def expect_tensor(
    name: str,
    tensor: object,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str],
    device: torch.device | None,
    *,
    any_strides: bool = False,
) -> Tensor:
    """Check a tensor's shape, dtype, device and last stride. A named axis may have any size."""
    if not isinstance(tensor, Tensor):
        raise InvalidArgument(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if tensor.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != size
        for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        raise InvalidArgument(
            f"{name} must be [{', '.join(map(str, shape))}], not {list(tensor.shape)}"
        )
    if tensor.dtype not in dtypes:
        raise InvalidArgument(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise InvalidArgument(f"{name} is on {tensor.device}, not on {device}")
    if not any_strides and tensor.numel() > 1 and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
        raise InvalidArgument(f"{name} must be contiguous along its last axis")
    return tensor


def expect_out(out: Tensor, shape: Sequence[int], q: Tensor) -> None:
    expect_tensor("out", out, (q.dtype,), shape, q.device)
    if not out.is_contiguous() and _rows_overlap(out):
        raise InvalidArgument("out has rows that overlap")


def expect_lse(lse: Tensor | None, q: Tensor) -> None:
    if lse is not None:
        expect_tensor("lse", lse, (torch.float32,), q.shape[:2], q.device)
        if not lse.is_contiguous():
            raise InvalidArgument("lse must be contiguous")


def _rows_overlap(out: Tensor) -> bool:
    """Return whether two heads of `out` share memory.

    Requests' rows may interleave, so each distance between heads meets its nearest request.
    """
    (batch, heads, dim), (stride_request, stride_head, _) = out.shape, out.stride()
    offsets = (apart * stride_head for apart in range(1, heads))
    return (batch > 1 and stride_request < dim) or any(
        abs(offset - stride_request * min(round(offset / (stride_request or 1)), batch - 1)) < dim
        for offset in offsets
    )


def expect_number(name: str, value: object) -> float:
    if not isinstance(value, (float, Real)) or not math.isfinite(value):
        raise InvalidArgument(f"{name} must be a finite number, not {value!r}")
    return float(value)


def expect_int(name: str, value: int, low: int, high: int = MAX_SLOTS) -> None:
    if not isinstance(value, int) or not low <= value <= high:
        raise InvalidArgument(f"{name} must be an int from {low} to {high}, not {value!r}")


def expect_instance(name: str, value: object, wanted: type) -> None:
    if not isinstance(value, wanted):
        raise InvalidArgument(f"{name} must be a {wanted.__name__}, not a {type(value).__name__}")


def expect_nsplit(nsplit: int | None) -> int | None:
    if nsplit is not None and not (isinstance(nsplit, Integral) and nsplit >= 1):
        raise InvalidArgument(f"nsplit must be None or a whole number from 1, not {nsplit!r}")
    return nsplit and int(nsplit)


def expect_gpu(name: str, device: torch.device) -> Gpu:
    try:
        return describe_gpu(device)
    except Unsupported as error:
        raise InvalidArgument(f"{name} is not supported: {error}") from None
