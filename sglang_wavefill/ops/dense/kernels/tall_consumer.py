"""The tall kernel's consumer warps, with queries on the MMA's long axis, 16 to a warp.

The products are `wgmma` on sm90, which reads the keys where the copies left them, and `mma.sync`
elsewhere. MLA's results would not fit one warp's registers, so two warps share its 16 queries. Each
takes half of a tile's keys in `q · K`, and half of the dimensions in `p · V`. An FP8 tile is first
widened into a buffer of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_wavefill.ops.common.barriers import consumer_release, consumer_wait, initial_state
from sglang_wavefill.ops.common.gluon_utils import barrier
from sglang_wavefill.ops.common.triton_utils import EMPTY_ROW_MAX

from .common import base2_logits, can_see, weight_boost
from .items import lanes_of
from .tall_buffers import (
    allocate_rows,
    fence,
    in_shared_memory,
    mma_layout,
    padded,
    product,
    publish,
    read_scalars,
    unhoisted,
)
from .tall_epilogue import as_rows, finish, store_rows


@gluon.jit
def consume(
    shared: gl.tuple, softmax: gl.tuple, results: gl.tuple,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr, V_DIM: gl.constexpr,
    SCRATCH_ROWS: gl.constexpr, MLA: gl.constexpr, WGMMA: gl.constexpr,
) -> None:  # fmt: skip
    tiles, q_buffer, work, tile = shared
    DTYPE: gl.constexpr = q_buffer.q.dtype
    BLOCK_H: gl.constexpr = q_buffer.q.shape[0]
    TILE: gl.constexpr = tiles.slots.shape[1]
    SCORES: gl.constexpr = mma_layout(BLOCK_H, TILE, gl.num_warps(), WGMMA)
    RESULTS: gl.constexpr = mma_layout(BLOCK_H, padded(V_DIM), gl.num_warps(), WGMMA)
    PER_KEY: gl.constexpr = gl.SliceLayout(0, SCORES)
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    # Where two warps share their queries, a sum over keys takes a barrier. It is left to the end.
    SUMS: gl.constexpr = TILE if SCORES.warps_per_cta[1] > 1 else 1
    # Narrow queries move to registers, so that the next segment's can be copied meanwhile.
    IN_REGISTERS: gl.constexpr = q_buffer.q.shape[1] <= 128 and not MLA
    FP8: gl.constexpr = tiles.k.dtype.is_fp8()
    if FP8:
        wide_k = allocate_rows(DTYPE, TILE, tiles.k.shape[2])
        wide_v_or_rope = allocate_rows(DTYPE, TILE, tiles.v_or_rope.shape[2])
    lanes = gl.arange(0, BLOCK_H, gl.SliceLayout(1, SCORES))
    token = lanes_of(tile, lanes, GROUP, TOKENS)[1][:, None]
    tile_state, q_state = initial_state(), initial_state()
    for _ in range(work.first, work.end):
        consumer_wait(q_buffer.barriers, q_state)
        keys, list_end, whole = read_scalars(q_buffer.scalars)
        rows = q_buffer.rows.load(gl.SliceLayout(1, RESULTS))
        if IN_REGISTERS:
            stored_rows = q_buffer.rows.load(gl.SliceLayout(1, ROWS))
            queries = q_buffer.q.load(gl.DotOperandLayout(0, SCORES, 2))
            q_state = consumer_release(q_buffer.barriers, q_state)

        row_max = gl.full([BLOCK_H, 1], EMPTY_ROW_MAX, gl.float32, SCORES)
        partial_sum = gl.zeros([BLOCK_H, SUMS], gl.float32, SCORES)
        acc = gl.zeros([BLOCK_H, padded(V_DIM)], gl.float32, RESULTS)
        for first_key in range(0, gl.maximum(keys, 1), TILE):
            consumer_wait(tiles.barriers, tile_state)
            live = tiles.slots.index(tile_state.stage).load(PER_KEY)[None, :] >= 0
            k, v_or_rope = tiles.k.index(tile_state.stage), tiles.v_or_rope.index(tile_state.stage)
            if FP8:
                barrier()
                k, v_or_rope = _widen(k, wide_k), _widen(v_or_rope, wide_v_or_rope)
                fence(WGMMA)
                tile_state = consumer_release(tiles.barriers, tile_state)
            else:
                fence(WGMMA)
            if not IN_REGISTERS:
                queries = unhoisted(q_buffer.q)
            dots = gl.zeros([BLOCK_H, TILE], gl.float32, SCORES)
            dots = product(queries, k.permute([1, 0]), dots, WGMMA)
            if MLA:
                dots = product(unhoisted(q_buffer.q_rope), v_or_rope.permute([1, 0]), dots, WGMMA)
            if TOKENS > 1 or softmax[2] is not None:
                key = gl.arange(0, TILE, PER_KEY)[None, :]
                live &= can_see(token, key, list_end - first_key, softmax[2], TOKENS)
            logits = gl.where(live, base2_logits(dots, softmax[0], softmax[1]), -float("inf"))
            new_max = gl.maximum(row_max, gl.max(logits, 1, keep_dims=True))
            alpha, p = gl.exp2(row_max - new_max), gl.exp2(logits - new_max)
            row_max, added = new_max, p if SUMS > 1 else gl.sum(p, 1, keep_dims=True)
            partial_sum = partial_sum * alpha + added
            acc *= gl.convert_layout(alpha, RESULTS)
            weights = _as_left_operand((p * weight_boost(DTYPE)).to(DTYPE), RESULTS, WGMMA)
            acc = product(weights, k if MLA else v_or_rope, acc, WGMMA)
            if not FP8:
                tile_state = consumer_release(tiles.barriers, tile_state)

        row_sum = gl.sum(partial_sum, 1, keep_dims=True)
        state = acc, gl.convert_layout(row_max, RESULTS), gl.convert_layout(row_sum, RESULTS)
        words, target = finish(
            *results, state, rows, whole, tile, HEADS, GROUP, TOKENS, V_DIM, SCRATCH_ROWS
        )
        words = as_rows(words, None if IN_REGISTERS else q_buffer.q, ROWS)
        if not IN_REGISTERS:
            stored_rows = q_buffer.rows.load(gl.SliceLayout(1, ROWS))
            q_state = consumer_release(q_buffer.barriers, q_state)
        store_rows(target, stored_rows, words, tile, GROUP, TOKENS, V_DIM)


@gluon.jit
def _widen(
    rows: gl.shared_memory_descriptor, into: gl.shared_memory_descriptor
) -> gl.shared_memory_descriptor:
    """Convert an FP8 tile, a few columns at a time so that the results keep their registers."""
    WIDTH: gl.constexpr = rows.shape[1]
    STEP: gl.constexpr = WIDTH if WIDTH < 128 else 128
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    for first in gl.static_range(0, WIDTH, STEP):
        halves = rows.slice(first, STEP, dim=1).load(ROWS).to(gl.float16)
        if into.dtype.is_bf16():
            # An FP8 value fits the top half of its float32. Triton's own conversion is slow.
            halves = gl.inline_asm_elementwise(
                "{ .reg .b16 a, b; .reg .b32 x, y; mov.b32 {a, b}, $1;"
                " cvt.f32.f16 x, a; cvt.f32.f16 y, b; prmt.b32 $0, x, y, 0x7632; }",
                "=r,r", [halves], gl.bfloat16, is_pure=True, pack=2,
            )  # fmt: skip
        into.slice(first, STEP, dim=1).store(halves)
    return into


@gluon.jit
def _as_left_operand(p: gl.tensor, RESULTS: gl.constexpr, WGMMA: gl.constexpr) -> gl.tensor:
    """Return the weights for `p · V`. Warps that share queries swap theirs in shared memory."""
    if WGMMA and RESULTS.warps_per_cta[1] > 1:
        weights = in_shared_memory(p)
        publish(WGMMA)
        return weights
    else:
        return gl.convert_layout(p, gl.DotOperandLayout(0, RESULTS, 2))
