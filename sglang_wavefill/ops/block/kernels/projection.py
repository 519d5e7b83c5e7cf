"""Linear layers for a few rows, which do their input's norm or inverse RoPE on the way.

With so few rows the time goes on reading weights, and they do not depend on the previous kernel. So
a CTA loads them into registers before it waits for that kernel.

A CTA owns `BLOCK_N` outputs, and each of its warps owns a run of the inputs. Weights and rows both
go from global memory straight into MMA operands, with the rows on the short axis. FP8 weights are
widened to bf16, so the rows need no quantising. Shared memory serves only to sum the warps.
"""

import triton.language as tl

from sglang_wavefill.ops.block import spec
from sglang_wavefill.ops.common.triton_utils import (
    INTERPRETED,
    round_to,
    wait_for_previous_kernel,
    widen_e4m3,
)

from .dialect import axis, gl, jit, mma_v2, sum_over_warps

WARPS, STEP = tl.constexpr(spec.PROJECTION_WARPS), tl.constexpr(spec.STEP)
SCALE_BLOCK, HEAD_DIM = tl.constexpr(spec.SCALE_BLOCK), tl.constexpr(spec.HEAD_DIM)
# Each `prmt` sign-extends two bytes, so the shift leaves a sign where bf16 has it.
WIDEN = tl.constexpr("""{ .reg .b32 a, b, gain; mov.b32 gain, 0x7B807B80;
    prmt.b32 a, $2, 0, 0x9180; shl.b32 a, a, 4; and.b32 a, a, 0x87F087F0;
    prmt.b32 b, $2, 0, 0xB3A2; shl.b32 b, b, 4; and.b32 b, b, 0x87F087F0;
    mul.rn.bf16x2 $0, a, gain; mul.rn.bf16x2 $1, b, gain; }""")


@jit(do_not_specialize=["rows"])
def project_rows(
    x: tl.tensor, stride_x: tl.tensor, rows: tl.tensor, positions: tl.tensor,
    matrices: tl.tuple, scales: tl.tuple, norm_weight: tl.tensor, norm_eps: tl.tensor,
    freqs: tl.tensor, outs: tl.tuple,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUPS: tl.constexpr, SCALE_STRIDES: tl.constexpr,
    PAIRED_FREQS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_ROWS: tl.constexpr, PREFETCH_BYTES: tl.constexpr,
) -> None:  # fmt: skip
    """Write one tile of one `x @ matrix.T`. The grid is (tiles of all outputs, tiles of rows).

    The first matrices are FP8, and each has its `scales`. `norm_weight` and `freqs` may be None.
    """
    first = gl.program_id(0) * BLOCK_N
    for i in gl.static_range(len(matrices)):
        if (first >= 0) & (first < OUTPUTS[i]):
            group = first // (OUTPUTS[i] // GROUPS)
            _project_tile(
                x + group * INPUTS, stride_x, rows, positions, matrices[i],
                (scales[i], SCALE_STRIDES[2 * i], SCALE_STRIDES[2 * i + 1])
                if i < len(scales) else None,
                norm_weight, norm_eps, freqs, outs[i], first,
                OUTPUTS[i], INPUTS, PAIRED_FREQS, BLOCK_N, BLOCK_ROWS, PREFETCH_BYTES,
            )  # fmt: skip
        first -= OUTPUTS[i]


@jit
def _project_tile(
    x: tl.tensor, stride_x: tl.tensor, rows: tl.tensor, positions: tl.tensor,
    weight: tl.tensor, scales: tl.tuple, norm_weight: tl.tensor, norm_eps: tl.tensor,
    freqs: tl.tensor, out: tl.tensor, first: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PAIRED_FREQS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_ROWS: tl.constexpr, PREFETCH_BYTES: tl.constexpr,
) -> None:  # fmt: skip
    """Write `BLOCK_N` outputs from the `first`. `scales` is None for bf16."""
    # A thread loads 16 bytes of weights at once, but RoPE's pairs split only at a width of 8.
    WIDTH: tl.constexpr = 8 if scales is None or freqs is not None else 16
    MMA: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    A: tl.constexpr = gl.DotOperandLayout(0, MMA, WIDTH)
    B: tl.constexpr = gl.DotOperandLayout(1, MMA, WIDTH)
    RUN: tl.constexpr = INPUTS // WARPS
    STEPS: tl.constexpr = RUN // STEP
    STEP_BYTES: tl.constexpr = WARPS * STEP * BLOCK_N * (2 if scales is None else 1)
    AHEAD: tl.constexpr = min(STEPS, PREFETCH_BYTES // STEP_BYTES)

    # Rows past the end repeat the last one, which costs less than a mask.
    first_row = gl.program_id(1) * BLOCK_ROWS
    row = gl.minimum(first_row + axis(BLOCK_ROWS, 2, B), rows - 1)
    if freqs is not None:
        position = gl.load(positions + row)
    weight += first * INPUTS
    weight += axis(BLOCK_N, 1, A) * INPUTS + axis(WARPS, 0, A) * RUN + axis(STEP, 2, A)
    column = axis(WARPS, 0, B) * RUN + axis(STEP, 1, B)
    tiles, factors, gains = (), (), ()
    for step in gl.static_range(STEPS):
        if step < AHEAD:
            tiles += (gl.load(weight + step * STEP),)
        if scales is not None:
            factors += (_block_scale(scales, first, axis(WARPS, 0, MMA) * RUN + step * STEP),)
        if norm_weight is not None:
            gains += (gl.load(norm_weight + column + step * STEP),)
    # A float32 result goes to a compressor. In a verify step, SGLang's next kernel may end without
    # waiting, and the one after it would then read our result too soon.
    wait_for_previous_kernel(START_NEXT=out.dtype.element_ty != gl.float32)

    x += row * stride_x + column
    inputs = (gl.load(x),)
    zeros = gl.zeros([WARPS, BLOCK_N, BLOCK_ROWS], gl.float32, MMA)
    acc, squares = zeros, gl.zeros([WARPS, 1, BLOCK_ROWS], gl.float32, B)
    for step in gl.static_range(STEPS):
        if step + AHEAD < STEPS:
            tiles += (gl.load(weight + (step + AHEAD) * STEP),)
        if step + 1 < STEPS:
            inputs += (gl.load(x + (step + 1) * STEP),)
        values = inputs[step]
        if norm_weight is not None:
            wide = values.to(gl.float32)
            squares += gl.sum(wide * wide, 1, keep_dims=True)
            values = round_to(wide * gains[step].to(gl.float32), gl.bfloat16)
        if freqs is not None and step == HEAD_DIM // STEP // 2:  # Registers have come free by now.
            entry = axis(STEP, 1, B)
            if not PAIRED_FREQS:  # The cosines all come first.
                entry = entry // 2 + entry % 2 * (STEP // 2)
            turns = gl.load(freqs + position * STEP + entry)
        # A step is as wide as a head's RoPE columns, which are its last.
        if freqs is not None and (step + 1) * STEP % HEAD_DIM == 0:
            values = gl.convert_layout(_rotate_back(values, turns), B)
        product = mma_v2(_as_bf16(tiles[step]), values, zeros)
        acc += product if scales is None else product * factors[step]

    if norm_weight is not None:
        mean_square = gl.sum(squares, 0, keep_dims=True) / INPUTS
        acc *= gl.convert_layout(gl.rsqrt(mean_square + norm_eps), MMA)
    sums, output, row = sum_over_warps(acc)
    out += (first_row + row) * OUTPUTS + first + output
    gl.store(out, round_to(sums, out.dtype.element_ty), first_row + row < rows)


@jit
def _block_scale(scales: tl.tuple, output: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Return the scale of the block of weights that holds `[output, column]`."""
    base, stride_output, stride_block = scales
    block = column // SCALE_BLOCK
    if base.dtype.element_ty == gl.float32:
        return gl.load(base + output // SCALE_BLOCK * stride_output + block * stride_block)
    else:
        # UE8M0 packs four exponents to a word, and repeats a block's for each of its outputs.
        word = gl.load(base + output * stride_output + block // 4 * stride_block)
        return (((word >> block % 4 * 8) & 0xFF) << 23).to(gl.float32, bitcast=True)


@jit
def _as_bf16(weights: tl.tensor) -> tl.tensor:
    """Widen FP8 by moving its bits into a bf16, and multiplying by 2^120 to mend the exponent.

    Triton's own conversion takes one F2F for each weight, and an SM does only 16 of those a clock.
    """
    if weights.dtype == gl.bfloat16:
        return weights
    elif INTERPRETED:
        return widen_e4m3(weights.to(gl.uint8, bitcast=True))
    else:
        return gl.inline_asm_elementwise(
            WIDEN, "=r,=r,r", [weights.to(gl.uint8, bitcast=True)], gl.bfloat16, True, pack=4
        )


@jit
def _rotate_back(values: tl.tensor, turns: tl.tensor) -> tl.tensor:
    """Undo RoPE. Along axis 1, `values` holds pairs, and `turns` their cosines and sines."""
    real, imaginary = _split_pairs(values.to(gl.float32))
    cos, sin = _split_pairs(turns.broadcast_to(values.shape))
    rotated = gl.join(real * cos + imaginary * sin, imaginary * cos - real * sin)
    return round_to(rotated.permute([0, 1, 3, 2]).reshape(values.shape), gl.bfloat16)


@jit
def _split_pairs(values: tl.tensor) -> tl.tuple:
    pairs = values.reshape([values.shape[0], values.shape[1] // 2, 2, values.shape[2]])
    return gl.split(pairs.permute([0, 1, 3, 2]))
