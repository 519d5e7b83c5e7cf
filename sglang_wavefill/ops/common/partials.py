"""The format in which a segment of a split request leaves its partial result for the merge.

Rounded to the output's dtype, partial results would add a fifth to the error. In float32 they would
double the merge's traffic. So each head's row is scaled to fill a 16-bit format that is eight times
finer than the output's, and its *statistics* are kept beside it: its base-2 log-sum-exp, and the
factor that turns the stored row into the normalised result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_wavefill.planner.plan import STATISTICS_BYTES

from .triton_utils import EMPTY_ROW_MAX

# The dtype of partial results, for each dtype of the output.
PARTIAL_DTYPES = {
    torch.bfloat16: torch.float16,
    torch.float16: torch.int16,
    torch.float32: torch.float32,
}
# The largest number that both 16-bit formats hold exactly.
FULL_SCALE = tl.constexpr(32_752.0)
# The statistics of an absent segment: a log-sum-exp of minus infinity, and a factor of zero.
NO_SEGMENT = tl.constexpr(0xFF80_0000)


def partials_in(scratch: Tensor, segments: int, out: Tensor) -> tuple[Tensor, Tensor]:
    """Return flat views of the bytes `scratch`: a row, and a word of statistics, for each head.

    There are `segments * heads` of each. A row is as long as one of `out`, `[rows, heads, dim]`.
    """
    _, heads, dim = out.shape
    middle = segments * heads * dim * out.element_size()
    end = middle + segments * heads * STATISTICS_BYTES
    if len(scratch) < end:
        raise ValueError(f"scratch is too small for {segments} pieces of {heads} heads")
    return scratch[:middle].view(PARTIAL_DTYPES[out.dtype]), scratch[middle:end].view(torch.int64)


@triton.jit
def bound_of(values: tl.tensor, axis: tl.constexpr, PARTIAL: tl.constexpr) -> tl.tensor:
    """Return an upper bound on the magnitudes along an axis, which keeps a size of 1.

    An integer format needs the true maximum. A float loses no precision to a sum, which is quicker.
    """
    if PARTIAL.is_int():
        return tl.max(_magnitude_bits(values), axis, keep_dims=True).to(tl.float32, bitcast=True)
    else:
        return tl.sum(tl.abs(values), axis, keep_dims=True)


@triton.jit
def joint_bound(a: tl.tensor, b: tl.tensor, PARTIAL: tl.constexpr) -> tl.tensor:
    """Return an elementwise upper bound on the magnitudes of `a` and `b`, as `bound_of` would."""
    if PARTIAL.is_int():
        return tl.maximum(_magnitude_bits(a), _magnitude_bits(b)).to(tl.float32, bitcast=True)
    else:
        return tl.abs(a) + tl.abs(b)


@triton.jit
def _magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Return the int32 bits of `abs(values)`. A NaN is then largest, and so reaches the result."""
    return values.to(tl.int32, bitcast=True) & 0x7FFF_FFFF


@triton.jit
def scale_for(bound: tl.tensor) -> tl.tensor:
    """Return the value that a stored 1 stands for. It is never zero, so a row can divide by it."""
    return (bound + 1e-33) * (1 / FULL_SCALE)


@triton.jit
def pack_statistics(lse: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Pack two float32 values into one int64, because a merge's time follows its count of loads."""
    low, high = lse.to(tl.uint32, bitcast=True), factor.to(tl.uint32, bitcast=True)
    return low.to(tl.int64) | (high.to(tl.int64) << 32)


@triton.jit
def unpack_statistics(word: tl.tensor) -> tuple[tl.tensor, ...]:
    low, high = word.to(tl.int32), (word >> 32).to(tl.int32)
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def saw_keys(lse: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Return whether these statistics cover any key. NaN logits show in the factor alone."""
    return (lse > EMPTY_ROW_MAX) | (factor != 0)
