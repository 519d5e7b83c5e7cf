"""Work on MMA fragments, which live in registers: unpacking, transposing and storing."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...fragments import axis, transpose_blocks
from ..v4_layout import FP8_DIM, FP8_GROUPS, GROUP_DIM

# `unpack_fp8` yields value * 2**-120. One BOOST goes on q or p, the other on the product.
BOOST = gl.constexpr(2.0**60)


@gluon.jit
def unpack_fp8(pairs: gl.tensor) -> tuple[gl.tensor, ...]:
    """Split int16 pairs of e4m3 into even and odd bf16: sign-extend, shift, mask."""
    return gl.inline_asm_elementwise(
        """{ .reg .b32 a, b;
        prmt.b32 a, $2, 0, 0xA280; shl.b32 a, a, 4; and.b32 $0, a, 0x87f087f0;
        prmt.b32 b, $2, 0, 0xB391; shl.b32 b, b, 4; and.b32 $1, b, 0x87f087f0; }""",
        "=r,=r,r", [pairs], (gl.bfloat16, gl.bfloat16), is_pure=True, pack=2,
    )  # fmt: skip


@gluon.jit
def transpose(keys: gl.tensor) -> gl.tensor:
    """Turn unpacked keys `[group, token, dim]` into values `[group, dim, token]`.

    `movmatrix` transposes each 8 x 8 block across the warp; swapping the blocks only renames
    registers. That is cheaper than reading and unpacking the tile a second time.
    """
    G: gl.constexpr = keys.shape[0]
    T: gl.constexpr = keys.shape[1]
    D: gl.constexpr = keys.shape[2]
    blocks = transpose_blocks(keys)
    values = blocks.reshape([G, T // 8, 8, D // 8, 8]).permute([0, 3, 2, 1, 4]).reshape([G, D, T])
    return gl.convert_layout(values, keys.type.layout, assert_trivial=True)


@gluon.jit
def load_per_head(buffer: gl.shared_memory_descriptor, layout: gl.constexpr) -> gl.tensor:
    """One value per head, ready to broadcast over a `[group, dim, head]` fragment."""
    return buffer.load(gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]


@gluon.jit
def store_heads(
    first_head: gl.tensor, stride_head: gl.tensor, live_heads: gl.tensor,
    accumulators: gl.tuple, factors: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    """Interleave the even and odd dimensions again and store them, times one factor per head."""
    even, odd, rope = accumulators
    dtype: gl.constexpr = first_head.dtype.element_ty
    BLOCK_H: gl.constexpr = even.shape[2]
    MMA: gl.constexpr = even.type.layout
    factor = load_per_head(factors, MMA)
    fp8 = gl.join((even * (factor * BOOST)).to(dtype), (odd * (factor * BOOST)).to(dtype))
    fp8 = fp8.permute([0, 2, 1, 3]).reshape([8, BLOCK_H, GROUP_DIM])
    FP8: gl.constexpr = fp8.type.layout
    group, head = axis(8, 0, FP8), axis(BLOCK_H, 1, FP8)
    starts = gl.multiple_of(first_head + head * stride_head, [16, 16, 16])
    dims = group * GROUP_DIM + axis(GROUP_DIM, 2, FP8)
    gl.store(starts + dims, fp8, (head < live_heads) & (group < FP8_GROUPS))

    head, dims = axis(BLOCK_H, 2, MMA), FP8_DIM + axis(4, 0, MMA) * 16 + axis(16, 1, MMA)
    rope = (rope * (factor / BOOST)).to(dtype)
    gl.store(first_head + head * stride_head + dims, rope, head < live_heads)
