"""Constants and small Triton functions that the kernels of every operation share."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
# A softmax's row max before it has met a key. It is finite, because -inf - -inf is NaN.
EMPTY_ROW_MAX = tl.constexpr(-1e30)


def launch_options(compile_only: bool) -> dict[str, Any]:
    """Return the launch keywords for a kernel that calls `wait_for_previous_kernel`."""
    compiled = {} if INTERPRETED else {"launch_pdl": True, "enable_fp_fusion": True}
    return {"warmup": compile_only, **compiled}


@triton.jit
def wait_for_previous_kernel(START_NEXT: tl.constexpr = True) -> None:
    """Wait for the previous kernel's writes, then let the next kernel begin its prologue.

    This is programmatic dependent launch. At least one CTA must call it, even with no work: the
    next kernel waits only for those just before it, and relies on them to have waited for the rest.
    Without `START_NEXT`, the next kernel begins when this one ends.
    """
    START: tl.constexpr = " griddepcontrol.launch_dependents;" if START_NEXT else ""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait;" + START + " // $0", "=r", [], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def reciprocal_or_zero(row_sum: tl.tensor) -> tl.tensor:
    """Return the factor that normalises a softmax: `1 / row_sum`, or 0 for a row without keys."""
    return tl.where(row_sum > 0, 1 / tl.maximum(row_sum, 1e-30), 0.0)


@triton.jit
def sink_weight(sink: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Return what a natural-log sink adds to a base-2 softmax's sum, capped short of overflow."""
    return tl.exp2(tl.minimum(sink.to(tl.float32) * LOG2E - row_max, 120.0))


@triton.jit
def log_sum_exp(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """Return the base-2 log-sum-exp, which for a segment without keys is `EMPTY_ROW_MAX`."""
    return row_max + tl.log2(tl.maximum(row_sum, 1e-30))


@triton.jit
def natural_lse(
    row_max: tl.tensor, row_sum: tl.tensor, has_keys: tl.tensor, sink: tl.tensor
) -> tl.tensor:
    """Return the natural log of a base-2 softmax's denominator, whose `row_sum` includes the sink.

    `sink` is a float32 natural-log logit, or minus infinity. A row without keys gives exactly that.
    """
    lse = (row_max + tl.log2(tl.where(has_keys, row_sum, 1.0))) * LN2
    # A huge sink's weight was capped, so it is taken as it is. `tl.maximum` would drop a NaN.
    return tl.where(has_keys, tl.where(lse < sink, sink, lse), sink)


@triton.jit
def unsplit_lse(row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor) -> tl.tensor:
    """Return a request's natural log-sum-exp, from its keys' base-2 softmax and a sink or None."""
    if sink is None:
        return natural_lse(row_max, row_sum, row_sum != 0, -float("inf"))
    else:
        with_sink = row_sum + sink_weight(sink, row_max)
        return natural_lse(row_max, with_sink, row_sum != 0, sink.to(tl.float32))


@triton.jit
def round_to(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest even value of `dtype`. The interpreter would truncate bf16."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif dtype == tl.int16:
        # This sum ends in the nearest integer's bits. A conversion would be eight times slower.
        return (values + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int16)
    else:
        return values.to(dtype)


@triton.jit
def widen_e4m3(byte: tl.tensor) -> tl.tensor:
    """Convert e4m3 bytes to float32 by moving their bits into a float16, which divides by 256."""
    byte = byte.to(tl.uint16)
    bits = (((byte & 0x80) << 8) | ((byte & 0x7F) << 7)).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256


def strided(tensor: Tensor | None) -> tuple[Tensor, int, int] | None:
    """Return a tensor with the strides of its first two axes, as `row_starts` takes them."""
    if tensor is None:
        return None
    strides = tensor.stride()
    return tensor, strides[0], strides[1]


@triton.jit
def row_starts(tensor: tl.tuple, outer: tl.tensor, inner: tl.tensor) -> tl.tensor:
    """Return pointers to `tensor[outer, inner, 0]`, using 64-bit offsets."""
    base, stride_outer, stride_inner = tensor
    return base + tl.cast(outer, tl.int64) * stride_outer + inner.to(tl.int64) * stride_inner
