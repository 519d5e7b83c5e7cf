"""The plain kernel's reading of each layout's rows. A row without a key gives zeros."""

import triton
import triton.language as tl

from ..primitives import widen_e4m3
from .dsa_layout import SCALED_DIM, SCALES
from .paging import locate
from .v4_layout import DIM, FP8_DIM, FP8_GROUPS, GROUP_DIM, ROPE_DIM


@triton.jit
def load_keys(slots: tl.tensor, pool: tl.tuple, LAYOUT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's values and its RoPE columns, in float32, and which rows have a key."""
    rows, scales, live = locate(slots, pool, LAYOUT)
    rows, scales, mask = rows[:, None, None], scales[:, None, None], live[:, None, None]
    if LAYOUT == "v4":
        group = tl.arange(0, DIM // GROUP_DIM)[None, :, None]
        in_fp8 = mask & (group < FP8_GROUPS)
        exponents = tl.load(scales + group, in_fp8, 0).to(tl.uint32)
        fp8 = _load_e4m3(rows + group * GROUP_DIM, in_fp8, GROUP_DIM)
        fp8 *= (exponents << 23).to(tl.float32, bitcast=True)
        rope = _load_bf16(rows + FP8_DIM, mask, ROPE_DIM)
        values = tl.where(group < FP8_GROUPS, fp8, rope)
    elif LAYOUT == "dsa":
        group = tl.arange(0, SCALES)[None, :, None]
        values = _load_e4m3(rows + group * SCALED_DIM, mask, SCALED_DIM)
        values *= tl.load(scales.to(tl.pointer_type(tl.float32)) + group, mask, 0.0)
        rope = _load_bf16(scales + 4 * SCALES, mask, ROPE_DIM)
    else:
        values, rope = _load_bf16(rows, mask, DIM), _load_bf16(rows + 2 * DIM, mask, ROPE_DIM)
    return values.reshape([slots.shape[0], DIM]), rope.reshape([slots.shape[0], ROPE_DIM]), live


@triton.jit
def _load_e4m3(starts: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return widen_e4m3(tl.load(starts + tl.arange(0, COUNT)[None, None, :], mask, 0))


@triton.jit
def _load_bf16(starts: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    words = starts.to(tl.pointer_type(tl.uint16)) + tl.arange(0, COUNT)[None, None, :]
    return (tl.load(words, mask, 0).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
