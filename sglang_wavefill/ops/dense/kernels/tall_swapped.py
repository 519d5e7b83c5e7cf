"""The tall kernel's consumer warps for FP8, with the MMA's operands swapped.

Only the left operand of `wgmma` may be in registers. So keys lie on the long axis, and each is
widened on its way from shared memory, with no second trip there. Queries lie on the short axis,
where 32 need no padding. A word's even and odd dimensions form separate fragments.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_wavefill.ops.common.barriers import consumer_release, consumer_wait, initial_state
from sglang_wavefill.ops.common.gluon_utils import FLAT, barrier, reinterpret
from sglang_wavefill.ops.common.triton_utils import EMPTY_ROW_MAX

from .common import base2_logits, can_see
from .items import lanes_of
from .operands import power_of_two_scale, reference_logit, unpack
from .tall_buffers import in_shared_memory, mma_layout, product, publish, read_scalars, unhoisted
from .tall_epilogue import as_rows, finish, store_rows


@gluon.jit
def consume_swapped(
    shared: gl.tuple, softmax: gl.tuple, results: gl.tuple,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr, V_DIM: gl.constexpr,
    SCRATCH_ROWS: gl.constexpr, CACHE: gl.constexpr, WGMMA: gl.constexpr,
) -> None:  # fmt: skip
    """Attend to each segment in turn. Tensors are `[key or word, query]`."""
    tiles, q_buffer, work, tile = shared
    BLOCK_H: gl.constexpr = q_buffer.q.shape[0]
    TILE: gl.constexpr = tiles.slots.shape[1]
    WORDS: gl.constexpr = tiles.v_or_rope.shape[2]
    MMA: gl.constexpr = mma_layout(TILE, BLOCK_H, gl.num_warps(), WGMMA)
    A: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    PER_KEY: gl.constexpr = gl.SliceLayout(1, MMA)
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    tile_state, q_state = initial_state(), initial_state()
    for _ in range(work.first, work.end):
        consumer_wait(q_buffer.barriers, q_state)
        keys, list_end, whole = read_scalars(q_buffer.scalars)
        rows = q_buffer.rows.load(gl.SliceLayout(1, ROWS))
        q_scale = _split_queries(q_buffer.q, ROWS)
        publish(WGMMA)
        scales = gl.allocate_shared_memory(gl.float32, [BLOCK_H], FLAT, softmax[0] * q_scale)

        row_max = gl.full([1, BLOCK_H], EMPTY_ROW_MAX, gl.float32, MMA)
        partial_sum = gl.zeros([TILE, BLOCK_H], gl.float32, MMA)
        acc_even = gl.zeros([WORDS, BLOCK_H], gl.float32, MMA)
        acc_odd = gl.zeros([WORDS, BLOCK_H], gl.float32, MMA)
        for first_key in range(0, gl.maximum(keys, 1), TILE):
            consumer_wait(tiles.barriers, tile_state)
            live = tiles.slots.index(tile_state.stage).load(PER_KEY)[:, None] >= 0
            even, odd = unpack(tiles.k.index(tile_state.stage).load(A), CACHE)
            dots = gl.zeros([TILE, BLOCK_H], gl.float32, MMA)
            q_even, q_odd = _fragments(unhoisted(q_buffer.q))
            dots = product(even, q_even.permute([1, 0]), dots, WGMMA)
            dots = product(odd, q_odd.permute([1, 0]), dots, WGMMA)
            scale = scales.load(gl.SliceLayout(0, MMA))[None, :]
            logits = gl.where(live, base2_logits(dots, scale, softmax[1]), -float("inf"))
            if softmax[2] is not None or list_end - first_key < TILE + TOKENS - 1:
                lanes = gl.arange(0, BLOCK_H, gl.SliceLayout(0, MMA))
                token = lanes_of(tile, lanes, GROUP, TOKENS)[1][None, :]
                key = gl.arange(0, TILE, PER_KEY)[:, None]
                seen = can_see(token, key, list_end - first_key, softmax[2], TOKENS)
                logits = gl.where(seen, logits, -float("inf"))
            new_max = gl.maximum(row_max, reference_logit(logits, 0, gl.float16))
            alpha, p = gl.exp2(row_max - new_max), gl.exp2(logits - new_max)
            row_max, partial_sum = new_max, partial_sum * alpha + p
            weights = in_shared_memory(p.to(gl.float16))
            acc_even, acc_odd = acc_even * alpha, acc_odd * alpha
            values = tiles.v_or_rope.index(tile_state.stage).permute([1, 0])
            even, odd = unpack(values.load(A), CACHE)
            publish(WGMMA)
            tile_state = consumer_release(tiles.barriers, tile_state)
            acc_even = product(even, weights, acc_even, WGMMA)
            acc_odd = product(odd, weights, acc_odd, WGMMA)

        acc = gl.join(acc_even, acc_odd).permute([1, 0, 2]).reshape([BLOCK_H, 2 * WORDS])
        PER_QUERY: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
        state = (
            acc,
            gl.convert_layout(gl.sum(row_max, 0), PER_QUERY)[:, None],
            gl.convert_layout(gl.sum(partial_sum, 0), PER_QUERY)[:, None],
        )
        words, target = finish(
            *results, state, gl.convert_layout(rows, PER_QUERY), whole, tile,
            HEADS, GROUP, TOKENS, V_DIM, SCRATCH_ROWS,
        )  # fmt: skip
        words = as_rows(words, q_buffer.q, ROWS)
        q_state = consumer_release(q_buffer.barriers, q_state)
        store_rows(target, rows, words, tile, GROUP, TOKENS, V_DIM)


@gluon.jit
def _split_queries(buffer: gl.shared_memory_descriptor, ROWS: gl.constexpr) -> gl.tensor:
    """Rewrite the queries as their two float16 fragments, and return the factor on each query."""
    wide = buffer.load(ROWS).to(gl.float32)
    q_scale = gl.full([buffer.shape[0]], 1.0, gl.float32, gl.SliceLayout(1, ROWS))
    if buffer.dtype.is_bf16():  # It has the wider range.
        q_scale = power_of_two_scale(gl.sum(gl.abs(wide), 1))
    halves = (wide * (1 / q_scale)[:, None]).to(gl.float16)
    even, odd = halves.reshape([buffer.shape[0], buffer.shape[1] // 2, 2]).split()
    q_even, q_odd = _fragments(buffer)
    barrier()
    q_even.store(even)
    q_odd.store(odd)
    return q_scale


@gluon.jit
def _fragments(buffer: gl.shared_memory_descriptor) -> gl.tuple:
    """View the queries' buffer as its even dimensions and its odd ones, each `[query, word]`."""
    SHAPE: gl.constexpr = [2, buffer.shape[0], buffer.shape[1] // 2]
    both = reinterpret(buffer, gl.float16, SHAPE, buffer.layout)
    return both.index(0), both.index(1)
