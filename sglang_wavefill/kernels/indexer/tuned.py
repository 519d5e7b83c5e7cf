"""The tuned kernel: a key's scale times the sum over heads of weight x ReLU(q · key).

A CTA streams its part's blocks through a ring in shared memory, whose copies do not pause where a
request ends. Keys lie on the MMA's long axis, so the sum over heads stays within four threads. They
are taken into registers, which frees their stage at once and lets all of a request's tokens use
them. Both operands stay in FP8, for sm90's `wgmma` and sm120's `mma.sync`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from ..fragments import barrier
from ..primitives import wait_for_previous_kernel
from .ring import allocate_ring, allocate_tokens, copy_token, load_pages, read_pages, refill
from .schedule import UNSPECIALISED, lay_out, locate, round_up


@gluon.constexpr_function
def _mma_layout(wgmma: bool, heads: int, warps: int) -> gl.NVMMADistributedLayout:
    version, shape = ([3, 0], [16, heads, 32]) if wgmma else ([2, 0], [16, 8])
    return gl.NVMMADistributedLayout(version, [warps, 1], shape)


@gluon.jit(do_not_specialize=UNSPECIALISED)
def score_tuned(
    q: gl.tuple, weights: gl.tensor, stride_weights: gl.tensor, lengths: gl.tensor,
    page_table: gl.tensor, stride_table: gl.tensor,
    pages: gl.tensor, stride_page: gl.tensor, page_count: gl.tensor,
    out: gl.tensor, stride_out: gl.tensor, batch: gl.tensor, columns: gl.tensor,
    HEADS: gl.constexpr, TOKENS: gl.constexpr, BLOCK_H: gl.constexpr, AT_ONCE: gl.constexpr,
    BLOCK: gl.constexpr, LANES: gl.constexpr, STAGES: gl.constexpr, WGMMA: gl.constexpr,
) -> None:  # fmt: skip
    """The grid is (groups of `AT_ONCE` tokens, parts)."""
    WARPS: gl.constexpr = gl.num_warps()
    MMA: gl.constexpr = _mma_layout(WGMMA, BLOCK_H, WARPS)
    PER_KEY: gl.constexpr = gl.SliceLayout(1, MMA)
    IN_EVERY_WARP: gl.constexpr = gl.BlockedLayout([LANES // 32], [32], [WARPS], [0])

    ring = allocate_ring(STAGES, BLOCK)
    tokens = allocate_tokens(2 * AT_ONCE, BLOCK_H)  # This request's, and the next one's.
    sources, pool = (q, weights, stride_weights, lengths), (pages, stride_page, page_count)
    wait_for_previous_kernel()

    requests = gl.arange(0, LANES, IN_EVERY_WARP)
    ends, begin, end = lay_out(lengths, requests, batch, columns, TOKENS, BLOCK)
    if begin >= end:
        return
    part, upcoming = (page_table, stride_table, ends, end), locate(ends, begin, BLOCK)
    cursor, first_turn = upcoming, ()
    for i in gl.static_range(STAGES):
        cursor, listed = load_pages(part, cursor, begin + i * BLOCK, BLOCK)
        first_turn += (listed,)
    _copy_tokens(tokens, 0, sources, upcoming[0], HEADS, TOKENS, AT_ONCE)
    for i in gl.static_range(STAGES):
        cursor = refill(ring, i, first_turn[i], pool, part, cursor, begin + i * BLOCK)

    position, stage, half, upcoming_lands_at = begin, 0, 0, begin
    while position < end:
        request, start, stop = upcoming
        after = round_up(stop, BLOCK)
        if after < end:
            upcoming = locate(ends, after, BLOCK)
            _copy_tokens(tokens, AT_ONCE - half, sources, upcoming[0], HEADS, TOKENS, AT_ONCE)
        if position < upcoming_lands_at:  # The last piece was shorter than the ring.
            async_copy.wait_group(0)
        async_copy.wait_group(STAGES - 1)
        if WGMMA:
            fence_async_shared()
        upcoming_lands_at = position + STAGES * BLOCK

        for at in range(position, gl.minimum(after, end), BLOCK):
            async_copy.wait_group(STAGES - 1)
            keys = ring[0].index(stage).load(gl.DotOperandLayout(0, MMA, 4))
            scale, live = ring[1].index(stage).load(PER_KEY), ring[2].index(stage).load(PER_KEY)
            ahead = at + STAGES * BLOCK
            cursor = refill(ring, stage, read_pages(ring, stage), pool, part, cursor, ahead)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)

            key = at - start + gl.arange(0, BLOCK, PER_KEY)
            for t in gl.static_range(AT_ONCE):
                logits = _weigh(keys, tokens[0].index(half + t), tokens[1].index(half + t)) * scale
                length = gl.minimum(tokens[2].index(half + t).load(PER_KEY), columns)
                row = out + _row(request, t, TOKENS, AT_ONCE).to(gl.int64) * stride_out
                gl.store(row + key, gl.where(live != 0, logits, -float("inf")), key < length)
        position, half = after, AT_ONCE - half
        barrier()


@gluon.jit
def _weigh(
    keys: gl.tensor, queries: gl.shared_memory_descriptor, weights: gl.shared_memory_descriptor
) -> gl.tensor:
    MMA: gl.constexpr = keys.type.layout.parent
    HEADS: gl.constexpr = queries.shape[0]
    dots = gl.zeros([keys.shape[0], HEADS], gl.float32, MMA)
    if MMA.version[0] == 3:
        dots = warpgroup_mma(keys, queries.permute([1, 0]), dots, use_acc=False)
    else:
        dots = mma_v2(keys, queries.permute([1, 0]).load(gl.DotOperandLayout(1, MMA, 4)), dots)
    return gl.sum(gl.maximum(dots, 0.0) * weights.load(gl.SliceLayout(0, MMA))[None, :], 1)


@gluon.jit
def _copy_tokens(
    tokens: gl.tuple, first: gl.tensor, sources: gl.tuple, request: gl.tensor,
    HEADS: gl.constexpr, TOKENS: gl.constexpr, AT_ONCE: gl.constexpr,
) -> None:  # fmt: skip
    """These join the next block's group of copies."""
    for i in gl.static_range(AT_ONCE):
        copy_token(tokens, first + i, sources, _row(request, i, TOKENS, AT_ONCE), HEADS)


@gluon.jit
def _row(
    request: gl.tensor, i: gl.constexpr, TOKENS: gl.constexpr, AT_ONCE: gl.constexpr
) -> gl.tensor:
    """A last group that is short of tokens repeats its final one."""
    if TOKENS == AT_ONCE:
        return request * TOKENS + i
    else:
        return request * TOKENS + gl.minimum(gl.program_id(0) * AT_ONCE + i, TOKENS - 1)
