"""Turns words in shared memory into MMA operands, and accumulators into rows.

A word of FP8 holds an even dimension and an odd one. They become two float16 operands, or *parts*,
which are never interleaved again until they are stored. A word of bf16 or fp16 is one part.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..fragments import transpose_blocks
from ..primitives import row_starts
from .signature import queries_of


@gluon.constexpr_function
def _widen_ptx(cache: gl.dtype) -> str:
    name = "e4m3" if cache.is_fp8e4nv() else "e5m2"
    return f"""{{ .reg .b32 sorted; .reg .b16 even, odd;
        prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {{even, odd}}, sorted;
        cvt.rn.f16x2.{name}x2 $0, even; cvt.rn.f16x2.{name}x2 $1, odd; }}"""


@gluon.jit
def by_slice(rows: gl.shared_memory_descriptor, SLICES: gl.constexpr) -> gl.tensor:
    """`[row, word]` as `[slice, row, word]`."""
    return rows.reshape([rows.shape[0], SLICES, rows.shape[1] // SLICES]).permute([1, 0, 2])


@gluon.jit
def unpack(words: gl.tensor, CACHE: gl.constexpr) -> gl.tuple:
    if CACHE.is_fp8():
        even, odd = gl.inline_asm_elementwise(
            _widen_ptx(CACHE), "=r,=r,r", [words], (gl.float16, gl.float16), is_pure=True, pack=2
        )
        return even, odd
    else:
        return (words.to(CACHE, bitcast=True),)


@gluon.jit
def load_queries(
    buffer: gl.shared_memory_descriptor, DTYPE: gl.constexpr, SLICES: gl.constexpr, B: gl.constexpr
) -> gl.tuple:
    elements = by_slice(buffer, SLICES).permute([0, 2, 1]).load(B)
    if buffer.dtype == gl.int16:
        return (elements.to(DTYPE, bitcast=True),)
    else:
        even = elements.to(gl.int16).to(DTYPE, bitcast=True)
        odd = (elements >> 16).to(gl.int16).to(DTYPE, bitcast=True)
        return even.to(gl.float32).to(gl.float16), odd.to(gl.float32).to(gl.float16)


@gluon.jit
def keep(words: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    """Zero the others. `gl.where` would take each register apart, at four times the cost."""
    mask = gl.where(wanted, -1, 0).to(gl.int16)
    return gl.inline_asm_elementwise(
        "and.b32 $0, $1, $2;", "=r,r,r", [words, mask], gl.int16, is_pure=True, pack=2
    )


@gluon.jit
def as_operand(weights: gl.tensor, B: gl.constexpr) -> gl.tensor:
    """An MMA's result has two heads in a register, and its second operand needs two tokens."""
    T: gl.constexpr = weights.shape[1]
    H: gl.constexpr = weights.shape[2]
    blocks = transpose_blocks(weights).reshape([1, T // 8, 8, H // 8, 8]).permute([0, 1, 4, 3, 2])
    return gl.convert_layout(blocks.reshape([1, T, H]), B, assert_trivial=True)


@gluon.jit
def as_rows(parts: gl.tuple, factor: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """`[head, dim]`, 16 bytes to a thread. Stored from the MMA's layout, they would be 2 or 4."""
    values = (parts[0] * factor).to(DTYPE)
    if len(parts) == 2:
        values = gl.join(values, (parts[1] * factor).to(DTYPE)).permute([2, 0, 1, 3])
    else:
        values = values.permute([2, 0, 1])
    HEADS: gl.constexpr = factor.shape[2]
    DIM: gl.constexpr = len(parts) * parts[0].shape[0] * parts[0].shape[1]
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [1, gl.num_warps()], [1, 0])
    return gl.convert_layout(values.reshape([HEADS, DIM]), ROWS)


@gluon.jit
def store_rows(
    target: gl.tuple, request: gl.tensor, tile: gl.tuple, rows: gl.tensor,
    GROUP: gl.constexpr, TOKENS: gl.constexpr, DIM: gl.constexpr,
) -> None:  # fmt: skip
    lanes = gl.arange(0, rows.shape[0], gl.SliceLayout(1, rows.type.layout))[:, None]
    token, head, live = queries_of(tile, lanes, GROUP, TOKENS)
    dims = gl.arange(0, rows.shape[1], gl.SliceLayout(0, rows.type.layout))[None, :]
    starts = gl.multiple_of(row_starts(target, request * TOKENS + token, head), [16, 16])
    gl.store(starts + dims, rows, live & (dims < DIM))
