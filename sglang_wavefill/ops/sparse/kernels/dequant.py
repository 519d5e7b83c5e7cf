"""Unpacks a stage's rows into bf16 keys in registers, with even dimensions apart from odd.

A V4 row is eight groups of 64 dimensions: seven of FP8 values with a scale each, and the RoPE
values. A DSA row has eight of FP8 values, two to a scale, and its RoPE values apart.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_wavefill.ops.common.gluon_utils import own_warp
from sglang_wavefill.ops.sparse.v4_layout import GROUP_DIM

from .pipeline import Pipeline

PAIRS = gl.constexpr(GROUP_DIM.value // 2)
# An e4m3 byte, moved into the same fields of a bf16, is its value * 2**-120. That is too far from 1
# for any one factor to undo. Its scale undoes half, and the products' own factors the rest.
BOOST_EXPONENT = gl.constexpr(60)
BOOST = gl.constexpr(2.0**BOOST_EXPONENT.value)


@gluon.jit
def load_by_group(
    rows: gl.shared_memory_descriptor, GROUPS: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """Load `[row, column]` as `[group, row, column]`.

    The axes are changed in registers, because a slice of shared memory cannot be reshaped.
    """
    ROWS: gl.constexpr = rows.shape[0]
    COLUMNS: gl.constexpr = rows.shape[1] // GROUPS
    flat = (
        gl.zeros([GROUPS, ROWS, COLUMNS], rows.dtype, LAYOUT).permute([1, 0, 2]).reshape(rows.shape)
    )
    loaded = rows.load(flat.type.layout).reshape([ROWS, GROUPS, COLUMNS]).permute([1, 0, 2])
    return gl.convert_layout(loaded, LAYOUT, assert_trivial=True)


@gluon.jit
def load_groups(
    pipeline: Pipeline, stage: gl.tensor, FIRST: gl.constexpr, MMA: gl.constexpr
) -> gl.tuple:
    """Load `[group, token, pair of FP8 values]` and its scales. Each warp has one of the groups."""
    A: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    GROUPS: gl.constexpr = MMA.warps_per_cta[0]
    pairs = pipeline.words.index(stage).slice(FIRST * PAIRS, GROUPS * PAIRS, dim=1)
    pairs = load_by_group(pairs, GROUPS, A)
    scales = pipeline.scales.index(stage)
    if scales.dtype == gl.uint8:
        scales = scales.slice(FIRST, GROUPS, dim=1)
    else:
        scales = scales.slice(FIRST // 2, 1, dim=1)
    return pairs, scales.permute([1, 0]).load(gl.SliceLayout(2, A))


def _unpack_ptx(scaling: str) -> str:
    """Return PTX that unpacks `$2` into `a` and `b`, each value times 2**-120, and scales them."""
    return f"""{{ .reg .b32 a, b, t, u;
        prmt.b32 a, $2, 0, 0xA280; shl.b32 a, a, 4; and.b32 a, a, 0x87f087f0;
        prmt.b32 b, $2, 0, 0xB391; shl.b32 b, b, 4; and.b32 b, b, 0x87f087f0;
        {scaling} mov.b32 $0, a; mov.b32 $1, b; }}"""


UNSCALED = gl.constexpr(_unpack_ptx(""))
BY_ONE_TERM = gl.constexpr(_unpack_ptx("mul.bf16x2 a, a, $3; mul.bf16x2 b, b, $3;"))
BY_TWO_TERMS = gl.constexpr(
    _unpack_ptx(
        "mul.bf16x2 t, a, $4; fma.rn.bf16x2 a, a, $3, t; "
        "mul.bf16x2 u, b, $4; fma.rn.bf16x2 b, b, $3, u;"
    )
)


@gluon.jit
def unpack_unscaled(pairs: gl.tensor) -> tuple[gl.tensor, ...]:
    """Return the even and the odd FP8 values as bf16, each exactly its value / BOOST**2."""
    return gl.inline_asm_elementwise(
        UNSCALED, "=r,=r,r", [pairs], (gl.bfloat16, gl.bfloat16), is_pure=True, pack=2
    )


@gluon.jit
def unpack_groups(packed: gl.tuple) -> tuple[gl.tensor, ...]:
    """Return the even and the odd values as bf16, each scaled and divided by BOOST.

    V4's are exact. DSA's are rounded once, by a scale of two bf16 terms.
    """
    pairs, scales = packed
    if scales.dtype == gl.uint8:
        factor = ((scales.to(gl.int32) + BOOST_EXPONENT) << 7).to(gl.int16)[:, :, None]
        return gl.inline_asm_elementwise(
            BY_ONE_TERM, "=r,=r,r,r", [pairs, factor], (gl.bfloat16, gl.bfloat16), True, pack=2
        )
    else:
        factor = scales[:, :, None] * BOOST
        high = factor.to(gl.bfloat16)
        terms = [pairs, high, (factor - high.to(gl.float32)).to(gl.bfloat16)]
        return gl.inline_asm_elementwise(
            BY_TWO_TERMS, "=r,=r,r,r,r", terms, (gl.bfloat16, gl.bfloat16), True, pack=2
        )


@gluon.jit
def unpack_last_groups(
    packed: gl.tuple, pipeline: Pipeline, stage: gl.tensor
) -> tuple[gl.tensor, ...]:
    """Unpack the groups that end a V4 row, of which the last is its RoPE values.

    The warps that have that group read them in place of what they loaded.
    """
    pairs, _ = packed
    A: gl.constexpr = pairs.type.layout
    if own_warp() < gl.num_warps() - gl.num_warps() // pairs.shape[0]:
        even, odd = unpack_groups(packed)
    else:
        rope = pipeline.rope.index(stage).reshape([1, pairs.shape[1], GROUP_DIM])
        rope = rope.load(gl.DotOperandLayout(0, A.parent, 4)).reshape([1, pairs.shape[1], PAIRS, 2])
        even, odd = gl.split(rope)
        even = over_boost(gl.convert_layout(even, A, assert_trivial=True).broadcast_to(pairs.shape))
        odd = over_boost(gl.convert_layout(odd, A, assert_trivial=True).broadcast_to(pairs.shape))
    return even, odd


@gluon.jit
def over_boost(values: gl.tensor) -> gl.tensor:
    """Divide bf16 values by BOOST.

    The factor is written as bits, because Triton rounds so small a bf16 constant to zero.
    """
    return values * gl.full([], (127 - BOOST_EXPONENT) << 7, gl.int16).to(gl.bfloat16, bitcast=True)


@gluon.jit
def pack(even: gl.tensor, odd: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Round two neighbouring float32 values to `HALF`, and pack them into one int32."""
    PTX: gl.constexpr = f"cvt.rn.{'bf16' if HALF.is_bf16() else 'f16'}x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(PTX, "=r,r,r", [even, odd], gl.int32, is_pure=True, pack=1)
