"""A tile's products with `mma.sync`, which sm90 and sm120 both have.

A row's groups are the batch axis of every MMA, four at a time, so a warp owns whole groups. It
unpacks them in registers, once for both products. Heads lie on the MMA's short axis, so 8 need no
padding to 16.

    unpack; K · q, over the warp's groups  |  softmax, heads divided among warps  |  V · p
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from sglang_wavefill.ops.common.gluon_utils import axis, transpose_blocks
from sglang_wavefill.ops.sparse.v4_layout import GROUP_DIM

from .dequant import (
    BOOST,
    PAIRS,
    load_by_group,
    load_groups,
    pack,
    unpack_groups,
    unpack_last_groups,
)
from .pipeline import Request, Ring, Turn, hand_back, wait_until_filled
from .softmax import Softmax, empty_softmax, per_head, per_token, softmax_layout, sum_scores, weigh

GROUPS = gl.constexpr(4)
EXCHANGE = gl.constexpr(gl.SwizzledSharedLayout(8, 2, 4, [1, 2, 0]))


@gluon.constexpr_function
def mma_layout(warps: int) -> gl.NVMMADistributedLayout:
    """Of `[group, token or dim, head]`: four warps divide the groups, and any more the heads."""
    return gl.NVMMADistributedLayout([2, 0], [4, 1, warps // 4], [1, 16, 8])


@gluon.jit
def attend_piece(
    request: Request, request_turn: Turn, tiles: gl.tensor, ring: Ring, turn: Turn,
    factors: gl.shared_memory_descriptor, log2_scale: gl.tensor,
) -> tuple[gl.tuple, Softmax, Turn, Turn]:  # fmt: skip
    TILE: gl.constexpr = ring.has_key.shape[1]
    BLOCK_H: gl.constexpr = factors.shape[0]
    WARPS: gl.constexpr = gl.num_warps()
    MMA: gl.constexpr = mma_layout(WARPS)
    B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    SOFTMAX: gl.constexpr = softmax_layout(TILE, BLOCK_H, WARPS)
    scores = gl.allocate_shared_memory(gl.float32, [GROUPS, TILE, BLOCK_H], EXCHANGE)
    probs = gl.allocate_shared_memory(gl.bfloat16, [1, TILE, BLOCK_H], EXCHANGE)

    # Queries, keys and results are each four tensors: even and odd, of a row's two halves.
    HALF: gl.constexpr = GROUPS * GROUP_DIM
    q = load_queries(request.queries.slice(0, HALF, dim=1), MMA)
    q += load_queries(request.queries.slice(HALF, HALF, dim=1), MMA)
    request_turn = hand_back(request.handover, request_turn)
    zeros = gl.zeros([GROUPS, PAIRS, BLOCK_H], gl.float32, MMA)
    acc, softmax = (zeros, zeros, zeros, zeros), empty_softmax(TILE, BLOCK_H)
    for _ in range(tiles):
        wait_until_filled(ring.handover, turn)
        last, first = (
            load_groups(ring, turn.stage, GROUPS, MMA),
            load_groups(ring, turn.stage, 0, MMA),
        )
        has_key = ring.has_key.index(turn.stage).load(per_token(SOFTMAX))
        last_keys = unpack_last_groups(last, ring, turn.stage)
        keys = unpack_groups(first) + last_keys
        dots = gl.zeros([GROUPS, TILE, BLOCK_H], gl.float32, MMA)
        for i in gl.static_range(3, -1, -1):
            dots = mma_v2(keys[i], q[i], dots)
        scores.store(dots)

        logits = sum_scores(scores.load(SOFTMAX), has_key, log2_scale * BOOST)
        softmax, p, decay = weigh(softmax, logits)
        probs.store(p.to(gl.bfloat16))
        factors.store(decay)
        turn = hand_back(ring.handover, turn)

        weights = probs.load(B).broadcast_to([GROUPS, TILE, BLOCK_H])
        decay, sums = head_factors(factors, acc), ()
        for i in gl.static_range(4):
            sums += (mma_v2(as_values(keys[i]), weights, acc[i] * decay),)
        acc = sums
    return acc, softmax, request_turn, turn


@gluon.jit
def round_heads(acc: gl.tuple, factor: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    """Interleaves the even and odd dimensions again, times `factor`."""
    pairs = ()
    for i in gl.static_range(0, len(acc), 2):
        pairs += (pack(acc[i] * factor, acc[i + 1] * factor, HALF),)
    return pairs


@gluon.jit
def store_heads(
    first_head: gl.tensor, stride_head: gl.tensor, live_heads: gl.tensor, pairs: gl.tuple
) -> None:
    MMA: gl.constexpr = pairs[0].type.layout
    WIDTH: gl.constexpr = pairs[0].shape[1]
    head = axis(pairs[0].shape[2], 2, MMA)
    rows = (first_head + head * stride_head).to(gl.pointer_type(gl.int32))
    rows += axis(GROUPS, 0, MMA) * WIDTH + axis(WIDTH, 1, MMA)
    for half in gl.static_range(len(pairs)):
        gl.store(rows + half * GROUPS * WIDTH, pairs[half], head < live_heads)


@gluon.jit
def load_queries(queries: gl.shared_memory_descriptor, MMA: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The even and the odd dimensions of `[group, dim, head]`."""
    BLOCK_H: gl.constexpr = queries.shape[0]
    B: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    WIDTH: gl.constexpr = queries.shape[1] // GROUPS
    wanted = gl.zeros([GROUPS, WIDTH, BLOCK_H], gl.bfloat16, gl.DotOperandLayout(1, MMA, 4))
    BY_HEAD: gl.constexpr = wanted.permute([0, 2, 1]).type.layout
    q = load_by_group(queries, GROUPS, BY_HEAD)
    even, odd = gl.split(q.reshape([GROUPS, BLOCK_H, WIDTH // 2, 2]).permute([0, 2, 1, 3]))
    even = gl.convert_layout(even, B, assert_trivial=True)
    return even, gl.convert_layout(odd, B, assert_trivial=True)


@gluon.jit
def as_values(keys: gl.tensor) -> gl.tensor:
    """Turn unpacked keys `[group, token, dim]` into values `[group, dim, token]`.

    `movmatrix` transposes each 8 x 8 block across the warp; swapping the blocks only renames
    registers. That is cheaper than reading and unpacking the tile a second time.
    """
    T: gl.constexpr = keys.shape[1]
    D: gl.constexpr = keys.shape[2]
    blocks = transpose_blocks(keys).reshape([GROUPS, T // 8, 8, D // 8, 8])
    values = blocks.permute([0, 3, 2, 1, 4]).reshape([GROUPS, D, T])
    return gl.convert_layout(values, keys.type.layout, assert_trivial=True)


@gluon.jit
def head_factors(factors: gl.shared_memory_descriptor, acc: gl.tuple) -> gl.tensor:
    """Ready to broadcast over a `[group, dim, head]` fragment."""
    return factors.load(per_head(acc[0].type.layout))[None, :][:, None, :]
