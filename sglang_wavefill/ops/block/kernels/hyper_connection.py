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

from .dialect import axis, gl, jit, mma_v2, store_sum

STREAMS, WARP_COLUMNS = tl.constexpr(spec.STREAMS), tl.constexpr(spec.WARP_COLUMNS)
POST, SQUARES, COMB, SLOTS = (tl.constexpr(slot) for slot in (4, 8, 16, 32))
MIX_WARPS = tl.constexpr(8)


@jit(do_not_specialize=["rows"])
def update_streams(
    x: tl.tensor, residual: tl.tensor, post: tl.tensor, comb: tl.tensor, rows: tl.tensor,
    fn: tl.tensor, new_residual: tl.tensor, partials: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK_ROWS: tl.constexpr, WARPS: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of the new streams, and its partial sums. The grid is (splits, row tiles)."""
    MMA: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    A: tl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    B: tl.constexpr = gl.DotOperandLayout(1, MMA, 2)

    split, first_row = gl.program_id(0), gl.program_id(1) * BLOCK_ROWS
    slot = axis(SLOTS, 1, A)
    mix, is_mix = _mix_of(slot)
    fn += mix * STREAMS * HIDDEN
    fn += (split * WARPS + axis(WARPS, 0, A)) * WARP_COLUMNS + axis(WARP_COLUMNS, 2, A)
    weights = ()
    for stream in gl.static_range(STREAMS):
        weights += (_high_and_low(gl.load(fn + stream * HIDDEN, is_mix, 0.0)),)
    wait_for_previous_kernel()

    # Rows past the end repeat the last one, which costs less than a mask.
    live = first_row + axis(BLOCK_ROWS, 2, B) < rows
    row = gl.minimum(first_row + axis(BLOCK_ROWS, 2, B), rows - 1)
    column = (split * WARPS + axis(WARPS, 0, B)) * WARP_COLUMNS + axis(WARP_COLUMNS, 1, B)
    output = gl.load(x + row * HIDDEN + column).to(gl.float32)
    streams = ()
    for new in gl.static_range(STREAMS):
        streams += (gl.load(post + row * STREAMS + new) * output,)
    for old in gl.static_range(STREAMS):
        values = gl.load(residual + (row * STREAMS + old) * HIDDEN + column).to(gl.float32)
        shares, so_far, streams = comb + (row * STREAMS + old) * STREAMS, streams, ()
        for new in gl.static_range(STREAMS):
            streams += (so_far[new] + gl.load(shares + new) * values,)

    acc = gl.zeros([WARPS, SLOTS, BLOCK_ROWS], gl.float32, MMA)
    squares = gl.zeros([WARPS, WARP_COLUMNS, BLOCK_ROWS], gl.float32, B)
    for new in gl.static_range(STREAMS):
        rounded = round_to(streams[new], gl.bfloat16)
        gl.store(new_residual + (row * STREAMS + new) * HIDDEN + column, rounded, live)
        acc = _add_product(acc, weights[new], rounded)
        squares += streams[new] * streams[new]
    # A row of ones lets the tensor cores sum the squares into their slot.
    ones = gl.where(slot == SQUARES, 1.0, 0.0).to(gl.bfloat16).broadcast_to(fn.shape)
    high, low = _high_and_low(squares)
    acc = mma_v2(ones, high, mma_v2(ones, low, acc))

    stride_row = gl.num_programs(0) * SLOTS
    store_sum(partials + first_row * stride_row + split * SLOTS, stride_row, acc, rows - first_row)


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
        # The other slots form a second matrix, whose result is dropped.
        matrices = _sinkhorn(logits.reshape([2, STREAMS, STREAMS]), hc_eps, ITERATIONS)
        shares = gl.convert_layout(matrices.reshape([SLOTS]), gl.SliceLayout(0, BY_SLOT))
        gl.store(comb + row * STREAMS * STREAMS + slot - COMB, shares, slot >= COMB)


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
def _add_product(acc: tl.tensor, weights: tl.tuple, values: tl.tensor) -> tl.tensor:
    high, low = weights
    return mma_v2(high, values, mma_v2(low, values, acc))


@jit
def _sinkhorn(logits: tl.tensor, eps: tl.tensor, ITERATIONS: tl.constexpr) -> tl.tensor:
    """Normalise each matrix's rows and columns in turn, beginning with a softmax of its rows."""
    matrices = gl.exp(logits - gl.max(logits, 2, keep_dims=True))
    matrices = _normalise(_normalise(matrices, 2, 0.0) + eps, 1, eps)
    for _ in range(ITERATIONS - 1):
        matrices = _normalise(_normalise(matrices, 2, eps), 1, eps)
    return matrices


@jit
def _normalise(matrices: tl.tensor, AXIS: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    sums = gl.sum(matrices, AXIS, keep_dims=True) + eps
    if INTERPRETED:
        return matrices / sums
    else:  # A division would also guard its range, and that lengthens the chain.
        return matrices * gl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [sums], gl.float32, True, 1
        )
