"""The form in which a piece of a request leaves its result for the merge.

Rounded to the output's dtype, partial results would add a fifth to the error. In float32 they would
double the merge's traffic. So each head's row is scaled to fill a 16-bit format that is eight times
finer than the output's, and its *statistics* are kept beside it: its log-sum-exp, and the factor
that turns the stored row into the normalised result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_wavefill.planner.plan import STATISTICS_BYTES

from .triton_utils import NO_PEAK

# By the output's dtype.
PARTIAL_DTYPES = {
    torch.bfloat16: torch.float16,
    torch.float16: torch.int16,
    torch.float32: torch.float32,
}
# The largest number that both 16-bit formats hold exactly.
FULL_SCALE = tl.constexpr(32_752.0)
# A log-sum-exp of minus infinity, and a factor of zero.
NO_PIECE = tl.constexpr(0xFF80_0000)


def partials_in(scratch: Tensor, pieces: int, out: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and the statistics of each piece's heads. `scratch` is bytes."""
    _, heads, dim = out.shape
    middle = pieces * heads * dim * out.element_size()
    end = middle + pieces * heads * STATISTICS_BYTES
    if len(scratch) < end:
        raise ValueError(f"scratch is too small for {pieces} pieces of {heads} heads")
    return scratch[:middle].view(PARTIAL_DTYPES[out.dtype]), scratch[middle:end].view(torch.int64)


@triton.jit
def bound_of(values: tl.tensor, axis: tl.constexpr, PARTIAL: tl.constexpr) -> tl.tensor:
    """At least the largest magnitude along an axis.

    Integers need the true maximum. A float loses no precision to a sum, which is quicker.
    """
    if PARTIAL.is_int():
        return tl.max(_magnitude_bits(values), axis, keep_dims=True).to(tl.float32, bitcast=True)
    else:
        return tl.sum(tl.abs(values), axis, keep_dims=True)


@triton.jit
def joint_bound(a: tl.tensor, b: tl.tensor, PARTIAL: tl.constexpr) -> tl.tensor:
    """The same, of two tensors' elements in pairs."""
    if PARTIAL.is_int():
        return tl.maximum(_magnitude_bits(a), _magnitude_bits(b)).to(tl.float32, bitcast=True)
    else:
        return tl.abs(a) + tl.abs(b)


@triton.jit
def _magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Compared as integers a NaN wins, and so reaches the result through the factor."""
    return values.to(tl.int32, bitcast=True) & 0x7FFF_FFFF


@triton.jit
def scale_for(bound: tl.tensor) -> tl.tensor:
    """What a stored 1 stands for. It is never zero, so that a row can be divided by it."""
    return (bound + 1e-33) * (1 / FULL_SCALE)


@triton.jit
def pack_statistics(lse: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """In one word, because a merge's time goes by its number of loads."""
    low, high = lse.to(tl.uint32, bitcast=True), factor.to(tl.uint32, bitcast=True)
    return low.to(tl.int64) | (high.to(tl.int64) << 32)


@triton.jit
def unpack_statistics(word: tl.tensor) -> tuple[tl.tensor, ...]:
    low, high = word.to(tl.int32), (word >> 32).to(tl.int32)
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def saw_keys(lse: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Return whether these statistics cover any key. NaN logits show in the factor alone."""
    return (lse > NO_PEAK) | (factor != 0)
