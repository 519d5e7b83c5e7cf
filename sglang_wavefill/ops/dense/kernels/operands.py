"""Turns 16-bit words in shared memory into MMA operands, and accumulators into output rows.

A word of FP8 holds an even dimension and an odd one. They become two float16 operands, or
*fragments*, which are not interleaved again until they are stored. A word of bf16 or fp16 gives one
fragment.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_wavefill.ops.common.gluon_utils import transpose_blocks
from sglang_wavefill.ops.common.partials import bound_of, joint_bound, scale_for
from sglang_wavefill.ops.common.triton_utils import round_to, row_starts

from .common import FP16_BOOST_BITS, queries_of

EXPONENT_BITS = gl.constexpr(0x7F80_0000)


@gluon.constexpr_function
def _widen_ptx(cache: gl.dtype) -> str:
    name = "e4m3" if cache.is_fp8e4nv() else "e5m2"
    return f"""{{ .reg .b32 sorted; .reg .b16 even, odd;
        prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {{even, odd}}, sorted;
        cvt.rn.f16x2.{name}x2 $0, even; cvt.rn.f16x2.{name}x2 $1, odd; }}"""


@gluon.jit
def by_slice(rows: gl.shared_memory_descriptor, SLICES: gl.constexpr) -> gl.tensor:
    """View shared memory of `[row, word]` as `[slice, row, word]`."""
    return rows.reshape([rows.shape[0], SLICES, rows.shape[1] // SLICES]).permute([1, 0, 2])


@gluon.jit
def unpack(words: gl.tensor, CACHE: gl.constexpr) -> gl.tuple:
    """Return the fragments of a cache's words: two of float16 for FP8, and otherwise one."""
    if CACHE.is_fp8():
        even, odd = gl.inline_asm_elementwise(
            _widen_ptx(CACHE), "=r,=r,r", [words], (gl.float16, gl.float16), is_pure=True, pack=2
        )
        return even, odd
    else:
        return (words.to(CACHE, bitcast=True),)


@gluon.jit
def load_queries(buffers: gl.tuple, DTYPE: gl.constexpr, MMA: gl.constexpr) -> gl.tuple:
    """Return each buffer's query fragments, and the `[slice, 1, head]` factor on their products."""
    SLICES: gl.constexpr = MMA.warps_per_cta[0]
    B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    queries = ()
    for i in gl.static_range(len(buffers)):
        elements = by_slice(buffers[i], SLICES).permute([0, 2, 1]).load(B)
        fragments = (elements.to(gl.int16).to(DTYPE, bitcast=True),)
        if elements.dtype == gl.int32:
            fragments += ((elements >> 16).to(gl.int16).to(DTYPE, bitcast=True),)
        queries += (fragments,)
    if buffers[0].dtype == gl.int32 and DTYPE.is_bf16():
        queries, factor = _as_float16(queries)
        return queries, gl.convert_layout(factor, MMA)
    else:
        return queries, 1.0


@gluon.jit
def _as_float16(queries: gl.tuple) -> gl.tuple:
    """Convert bf16 queries to float16, and return the factor that undoes their scaling.

    bf16 has the wider range, so each slice of a head is first scaled by a power of two.
    """
    bound = 0.0
    for i in gl.static_range(len(queries)):
        even, odd = queries[i]
        bound += gl.sum(gl.abs(even.to(gl.float32)) + gl.abs(odd.to(gl.float32)), 1, keep_dims=True)
    row_scale = power_of_two_scale(bound)
    inverse, moved = 1 / row_scale, ()
    for i in gl.static_range(len(queries)):
        even, odd = queries[i]
        moved += (((even * inverse).to(gl.float16), (odd * inverse).to(gl.float16)),)
    return moved, row_scale


@gluon.jit
def power_of_two_scale(bound: gl.tensor) -> gl.tensor:
    """Return the power of two that divides values up to `bound` into the top of float16's range."""
    bits = scale_for(bound).to(gl.int32, bitcast=True)
    return (bits & EXPONENT_BITS).to(gl.float32, bitcast=True)


@gluon.jit
def reference_logit(logits: gl.tensor, KEYS: gl.constexpr, OPERAND: gl.constexpr) -> gl.tensor:
    """Return each head's largest logit, lowered so that in fp16 its weight is 2¹⁵ in place of 1.

    That saves multiplying every weight. Rounding up keeps a huge logit's weight from overflowing.
    `KEYS` is the axis along which the keys lie.
    """
    largest = gl.max(logits, KEYS, keep_dims=True)
    if OPERAND.is_fp16():
        bits = gl.full_like(largest, FP16_BOOST_BITS)
        largest = gl.inline_asm_elementwise(
            "sub.rp.f32 $0, $1, $2;", "=r,r,r", [largest, bits], gl.float32, is_pure=True, pack=1
        )
    return largest


@gluon.jit
def keep(words: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    """Zero the unwanted words. `gl.where` would take registers apart, at four times the cost."""
    mask = gl.where(wanted, -1, 0).to(gl.int16)
    return gl.inline_asm_elementwise(
        "and.b32 $0, $1, $2;", "=r,r,r", [words, mask], gl.int16, is_pure=True, pack=2
    )


@gluon.jit
def as_operand(weights: gl.tensor, B: gl.constexpr) -> gl.tensor:
    """Convert weights `[1, token, head]` from an MMA's result layout to its second operand's.

    The result has two heads in a register, and the operand needs two tokens.
    """
    T: gl.constexpr = weights.shape[1]
    H: gl.constexpr = weights.shape[2]
    blocks = transpose_blocks(weights).reshape([1, T // 8, 8, H // 8, 8]).permute([0, 1, 4, 3, 2])
    return gl.convert_layout(blocks.reshape([1, T, H]), B, assert_trivial=True)


@gluon.jit
def row_scales(
    fragments: gl.tuple, exchange: gl.shared_memory_descriptor, PARTIAL: gl.constexpr
) -> gl.tensor:
    """Return the `[1, 1, head]` scale at which each head's partial result is stored.

    The slices meet in the scores' buffer, at addresses that the main loop holds already. Those of
    Triton's own reduction would crowd its registers, and slow it by a tenth.
    """
    MMA: gl.constexpr = fragments[0].type.layout
    SLICES: gl.constexpr = exchange.shape[0]
    SHAPE: gl.constexpr = [SLICES, 16, exchange.shape[2]]
    sizes = (
        joint_bound(fragments[0], fragments[1], PARTIAL) if len(fragments) == 2 else fragments[0]
    )
    sizes = sizes.reshape([SLICES, sizes.shape[1] // 16, 16, SHAPE[2]])
    sizes = gl.convert_layout(bound_of(sizes, 1, PARTIAL).reshape(SHAPE), MMA, assert_trivial=True)
    exchange = exchange.slice(0, 16, dim=1)
    exchange.store(sizes)
    sizes = exchange.slice(0, 1).load(MMA)
    for i in gl.static_range(1, SLICES):
        sizes = joint_bound(sizes, exchange.slice(i, 1).load(MMA), PARTIAL)
    return scale_for(bound_of(sizes, 1, PARTIAL))


@gluon.jit
def as_words(fragments: gl.tuple, factor: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Return the accumulators times `factor` as 16-bit `[head, dim]`, in the MMA's registers."""
    values = fragments[0] * factor
    if len(fragments) == 2:
        values = gl.join(values, fragments[1] * factor).permute([2, 0, 1, 3])
    else:
        values = values.permute([2, 0, 1])
    HEADS: gl.constexpr = factor.shape[2]
    return round_to(values.reshape([HEADS, values.numel // HEADS]), HALF).to(gl.int16, bitcast=True)


@gluon.jit
def as_rows(words: gl.tensor) -> gl.tensor:
    """Change the layout of `[head, dim]` so that a thread stores 16 bytes, and not 2 or 4.

    `convert_layout` would swizzle more, and the addresses for that spill MLA's registers.
    """
    SWIZZLE: gl.constexpr = gl.SwizzledSharedLayout(16, 2, 4, [1, 0])
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [1, gl.num_warps()], [1, 0])
    return gl.allocate_shared_memory(gl.int16, words.shape, SWIZZLE, words).load(ROWS)


@gluon.jit
def store_rows(
    target: gl.tuple, request: gl.tensor, tile: gl.tuple, rows: gl.tensor,
    GROUP: gl.constexpr, TOKENS: gl.constexpr, DIM: gl.constexpr,
) -> None:  # fmt: skip
    """Store a head tile's `[query, dim]` words into the output or the scratch."""
    lanes = gl.arange(0, rows.shape[0], gl.SliceLayout(1, rows.type.layout))[:, None]
    token, head, live = queries_of(tile, lanes, GROUP, TOKENS)
    dims = gl.arange(0, rows.shape[1], gl.SliceLayout(0, rows.type.layout))[None, :]
    starts = gl.multiple_of(row_starts(target, request * TOKENS + token, head), [16, 16])
    gl.store(starts + dims, rows, live & (dims < DIM))
