"""A hyper-connection in two launches: one sublayer's post, then the next one's pre and norm.

The residual is four streams. The first kernel writes the sublayer's output into them, and
multiplies the new streams by `fn` while they are still in registers. Each CTA takes a few columns,
so it leaves partial sums. The second adds those up to the 24 *mixes*, and from them makes the next
sublayer's input, and the `post` and `comb` with which its output will be written in turn.

Every sum has a fixed order, so ranks with the same launch get the same bits.

A row's partial sums are 32 *slots*, placed so that `comb` fills half a warp:

    |  pre: 0-3  |  post: 4-7  |  sum of squares: 8  |  unused  |  comb: 16-31  |
"""

import triton.language as tl

from sglang_wavefill.ops.block import spec
from sglang_wavefill.ops.common.triton_utils import INTERPRETED, round_to, wait_for_previous_kernel

from .dialect import axis, gl, jit, mma_v2, own_warp, sum_over_warps

STREAMS, MIX_WARPS = tl.constexpr(spec.STREAMS), tl.constexpr(8)
POST, SQUARES, COMB, SLOTS = (tl.constexpr(slot) for slot in (4, 8, 16, 32))


@jit(do_not_specialize=["rows"])
def update_streams(
    x: tl.tensor, residual: tl.tensor, post: tl.tensor, comb: tl.tensor, rows: tl.tensor,
    fn: tl.tensor, new_residual: tl.tensor, partials: tl.tensor,
    HIDDEN: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, WARPS: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of the new streams, and its partial sums. The grid is (splits, row tiles)."""
    # A thread holds all four streams of a few columns, so it mixes them alone.
    WIDTH: tl.constexpr = min(8, BLOCK_ROWS * COLUMNS // (32 * WARPS))
    LANES: tl.constexpr = COLUMNS // WIDTH
    TILE: tl.constexpr = gl.BlockedLayout(
        [1, STREAMS, WIDTH], [32 // LANES, 1, LANES], [WARPS, 1, 1], [2, 1, 0]
    )
    SHARES: tl.constexpr = gl.SliceLayout(2, TILE)
    MMA: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    A: tl.constexpr = gl.DotOperandLayout(0, MMA, 4)
    B: tl.constexpr = gl.DotOperandLayout(1, MMA, 4)
    RUN: tl.constexpr = STREAMS * COLUMNS // WARPS

    split, first_row = gl.program_id(0), gl.program_id(1) * BLOCK_ROWS
    mix, is_mix = _mix_of(axis(SLOTS, 1, A))
    term = axis(WARPS, 0, A) * RUN + axis(RUN, 2, A)
    fn += (mix * STREAMS + term // COLUMNS) * HIDDEN + split * COLUMNS + term % COLUMNS
    weights = gl.load(fn, is_mix, 0.0)
    wait_for_previous_kernel()

    # Rows past the end repeat the last one, which costs less than a mask.
    own_row = first_row + gl.arange(0, BLOCK_ROWS, gl.SliceLayout(1, SHARES))
    row = gl.minimum(own_row, rows - 1)[:, None]
    stream = gl.arange(0, STREAMS, gl.SliceLayout(0, SHARES))[None, :]
    column = split * COLUMNS + axis(COLUMNS, 2, TILE)
    output = gl.load(x + row[:, :, None] * HIDDEN + column)
    streams = gl.load(post + row * STREAMS + stream)[:, :, None] * output.to(gl.float32)
    for old in gl.static_range(STREAMS):
        values = gl.load(residual + (row * STREAMS + old)[:, :, None] * HIDDEN + column)
        shares = gl.load(comb + (row * STREAMS + old) * STREAMS + stream)
        streams += shares[:, :, None] * values.to(gl.float32)
    rounded = round_to(streams, gl.bfloat16)
    new_residual += (row * STREAMS + stream)[:, :, None] * HIDDEN + column
    gl.store(new_residual, rounded, (own_row < rows)[:, None][:, :, None])

    partials += split * SLOTS
    stride_row = gl.num_programs(0) * SLOTS
    squares = gl.sum(gl.sum(streams * streams, 2), 1)
    gl.store(partials + own_row * stride_row + SQUARES, squares, own_row < rows)
    terms = gl.convert_layout(rounded.reshape([BLOCK_ROWS, WARPS, RUN]).permute([1, 2, 0]), B)
    high, low = _high_and_low(weights)
    acc = gl.zeros([WARPS, SLOTS, BLOCK_ROWS], gl.float32, MMA)
    sums, slot, row = sum_over_warps(mma_v2(high, terms, mma_v2(low, terms, acc)))
    row += first_row
    gl.store(partials + row * stride_row + slot, sums, (row < rows) & (slot != SQUARES))


@jit
def mix_streams(
    residual: tl.tensor, partials: tl.tensor, scale: tl.tensor, base: tl.tensor,
    norm_weight: tl.tensor, out: tl.tensor, post: tl.tensor, comb: tl.tensor,
    rms_eps: tl.tensor, hc_eps: tl.tensor, norm_eps: tl.tensor, post_gain: tl.tensor,
    HIDDEN: tl.constexpr, PADDED_HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr, PADDED_SPLITS: tl.constexpr, ITERATIONS: tl.constexpr,
) -> None:  # fmt: skip
    """Finish one row. The grid is (rows, 2).

    One CTA writes the next sublayer's input, while the other runs Sinkhorn's long chain.
    """
    BY_SLOT: tl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [MIX_WARPS, 1], [1, 0])
    row, slot = gl.program_id(0), gl.arange(0, SLOTS, gl.SliceLayout(0, BY_SLOT))
    split = gl.arange(0, PADDED_SPLITS, gl.SliceLayout(1, BY_SLOT))[:, None]
    column = gl.arange(0, PADDED_HIDDEN, gl.BlockedLayout([8], [32], [MIX_WARPS], [0]))
    makes_input = gl.program_id(1) == 0
    wanted = column < gl.where(makes_input, HIDDEN, 0)
    mix, is_mix = _mix_of(slot)
    gain = gl.load(scale + gl.minimum(slot // STREAMS, 2))
    bias = gl.load(base + mix, is_mix, 0.0)
    norm_gain = gl.load(norm_weight + column, wanted, 0.0)
    wait_for_previous_kernel()

    sums = gl.load(partials + (row * SPLITS + split) * SLOTS + slot[None, :], split < SPLITS, 0.0)
    streams = ()
    for stream in gl.static_range(STREAMS):
        streams += (gl.load(residual + (row * STREAMS + stream) * HIDDEN + column, wanted, 0.0),)
    sums = gl.sum(sums, 0)
    inverse_rms = gl.rsqrt(_at(sums, slot, SQUARES) / (STREAMS * HIDDEN) + rms_eps)
    logits = sums * inverse_rms * gain + bias
    gates = 1 / (1 + gl.exp(-logits))

    if makes_input:
        mixed = 0.0
        for stream in gl.static_range(STREAMS):
            mixed += (_at(gates, slot, stream) + hc_eps) * streams[stream].to(gl.float32)
        mixed *= gl.rsqrt(gl.sum(mixed * mixed, 0) / HIDDEN + norm_eps) * norm_gain.to(gl.float32)
        gl.store(out + row * HIDDEN + column, round_to(mixed, gl.bfloat16), wanted)
    else:
        is_post = (slot >= POST) & (slot < SQUARES)
        gl.store(post + row * STREAMS + slot - POST, gates * post_gain, is_post)
        # Each thread takes the whole matrix, since an exchange in each round would be slower.
        WHOLE: tl.constexpr = gl.BlockedLayout([STREAMS, STREAMS], [32, 1], [MIX_WARPS, 1], [1, 0])
        second_half = gl.sum(gl.where(slot >= COMB, logits, 0.0).reshape([2, STREAMS, STREAMS]), 0)
        second_half = gl.convert_layout(second_half, WHOLE)
        if own_warp() == 0:  # The other warps would only take turns from it.
            old = gl.arange(0, STREAMS, gl.SliceLayout(1, WHOLE))[:, None]
            new = gl.arange(0, STREAMS, gl.SliceLayout(0, WHOLE))[None, :]
            matrix = _sinkhorn(second_half, hc_eps, ITERATIONS)
            gl.store(comb + (row * STREAMS + old) * STREAMS + new, matrix)


@jit
def _mix_of(slot: tl.tensor) -> tl.tuple:
    """Return each slot's index among the model's 24 mixes, and whether it holds one."""
    return gl.where(slot < COMB, slot, slot - COMB + SQUARES), (slot < SQUARES) | (slot >= COMB)


@jit
def _at(values: tl.tensor, slot: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return gl.sum(gl.where(slot == index, values, 0.0), 0)


@jit
def _high_and_low(values: tl.tensor) -> tl.tuple:
    """Split float32 into two bf16 terms. They keep 16 bits of it, where TF32 keeps 11."""
    high = (values.to(gl.int32, bitcast=True) >> 16 << 16).to(gl.float32, bitcast=True)
    return high.to(gl.bfloat16), round_to(values - high, gl.bfloat16)


@jit
def _sinkhorn(logits: tl.tensor, eps: tl.tensor, ITERATIONS: tl.constexpr) -> tl.tensor:
    """Normalise the matrix's rows and columns in turn, beginning with a softmax of its rows.

    Only the divisor of each row and column is updated, which shortens the chain of dependent steps.
    """
    matrix = gl.exp(logits - gl.max(logits, 1, keep_dims=True))
    matrix = matrix * _reciprocal(gl.sum(matrix, 1, keep_dims=True)) + eps
    of_column = gl.sum(matrix, 0, keep_dims=True) + eps
    of_row = gl.sum(matrix, 1, keep_dims=True) * 0 + 1
    for _ in range(ITERATIONS - 1):
        of_row = gl.sum(matrix * _reciprocal(of_column), 1, keep_dims=True) + eps * of_row
        of_column = gl.sum(matrix * _reciprocal(of_row), 0, keep_dims=True) + eps * of_column
    return matrix * _reciprocal(of_row) * _reciprocal(of_column)


@jit
def _reciprocal(values: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return 1 / values
    else:  # A division would also guard its range, and that lengthens the chain.
        return gl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [values], gl.float32, True, 1
        )
