"""The indexer in Gluon: a logit is a key's scale times the heads' sum of weight x ReLU(q · key).

A CTA streams its partition's blocks through a pipeline in shared memory, whose copies do not pause
where a request ends. Keys lie on the MMA's long axis, so the sum over heads stays within four
threads. They are taken into registers, which frees their stage at once and lets all of a request's
tokens use them. Both operands stay in FP8, for sm90's `wgmma` and sm120's `mma.sync`.

The functions here pass three tuples:

    pipeline   (keys, scales, is_live, next_pages), each with a stage for every block in flight
    partition  (page_table, stride_table, ends, end)
    cursor     (request, start, stop), of the request that was last located

As in the dense kernels, the pages of a stage's next block are listed by an asynchronous copy too,
one round of the stages ahead.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from sglang_wavefill.ops.common.gluon_utils import FLAT, barrier, copy_async
from sglang_wavefill.ops.common.triton_utils import row_starts, wait_for_previous_kernel
from sglang_wavefill.ops.indexer.params import DIM, PAGE_KEYS, SCALES_AT

from .scheduler import UNSPECIALISED, find_partition, locate, round_up

SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 8))


@gluon.constexpr_function
def _per_row(warps: int) -> gl.SliceLayout:
    """Return the layout of rows in which eight threads copy each."""
    return gl.SliceLayout(1, gl.BlockedLayout([1, 16], [4, 8], [warps, 1], [1, 0]))


@gluon.constexpr_function
def _per_thread(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def allocate_pipeline(STAGES: gl.constexpr, BLOCK: gl.constexpr) -> gl.tuple:
    return (
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, BLOCK, DIM], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK], FLAT),
        gl.allocate_shared_memory(gl.int32, [STAGES, BLOCK], FLAT),
        gl.allocate_shared_memory(gl.int32, [STAGES, BLOCK], FLAT),
    )


@gluon.jit
def allocate_tokens(COUNT: gl.constexpr, BLOCK_H: gl.constexpr) -> gl.tuple:
    """Allocate the queries `[token, head, dim]`, weights `[token, head]` and lengths of tokens."""
    return (
        gl.allocate_shared_memory(gl.float8e4nv, [COUNT, BLOCK_H, DIM], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [COUNT, BLOCK_H], FLAT),
        gl.allocate_shared_memory(gl.int32, [COUNT, 1], FLAT),
    )


@gluon.jit
def load_pages(
    partition: gl.tuple, cursor: gl.tuple, position: gl.tensor, BLOCK: gl.constexpr
) -> gl.tuple:
    """Return the moved cursor and a block's pages, for the pipeline's first round.

    The pages are laid out as by `read_pages`. Ordinary loads are quicker until the copies start.
    """
    cursor, entries, keys_left = _advance(partition, cursor, position, BLOCK)
    by_row = gl.arange(0, BLOCK, _per_row(gl.num_warps())) // PAGE_KEYS
    by_thread = gl.arange(0, BLOCK, _per_thread(gl.num_warps())) // PAGE_KEYS
    listed = by_row, by_thread
    for i in gl.static_range(BLOCK // PAGE_KEYS):
        page = gl.load(entries + i, i * PAGE_KEYS < keys_left, -1)
        listed = gl.where(by_row == i, page, listed[0]), gl.where(by_thread == i, page, listed[1])
    return cursor, listed


@gluon.jit
def read_pages(pipeline: gl.tuple, stage: gl.tensor) -> gl.tuple:
    """Return a stage's next pages twice: for the threads that copy keys, and those of scales."""
    next_pages = pipeline[3].index(stage)
    return next_pages.load(_per_row(gl.num_warps())), next_pages.load(_per_thread(gl.num_warps()))


@gluon.jit
def refill(
    pipeline: gl.tuple, stage: gl.tensor, listed: gl.tuple, pool: gl.tuple, partition: gl.tuple,
    cursor: gl.tuple, position: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """Start to copy the block at `position`, and the pages of the one that follows in its stage."""
    STAGES: gl.constexpr = pipeline[0].shape[0]
    BLOCK: gl.constexpr = pipeline[0].shape[1]
    end, successor = partition[3], position + STAGES * BLOCK
    if position < end:
        _copy_block(pipeline, stage, listed, pool)
        if successor < end:
            cursor, entries, keys_left = _advance(partition, cursor, successor, BLOCK)
            key = gl.arange(0, BLOCK, _per_thread(gl.num_warps()))
            copy_async(pipeline[3].index(stage), entries + key // PAGE_KEYS, key < keys_left)
    async_copy.commit_group()
    return cursor


@gluon.jit
def _advance(
    partition: gl.tuple, cursor: gl.tuple, position: gl.tensor, BLOCK: gl.constexpr
) -> gl.tuple:
    """Return the cursor at a later block, its first entry in the page table, and the keys left."""
    page_table, stride_table, ends, end = partition
    if (position >= cursor[2]) & (position < end):
        cursor = locate(ends, position, BLOCK)
    request, start, stop = cursor
    entries = page_table + request * stride_table + (position - start).to(gl.uint32) // PAGE_KEYS
    return cursor, entries, gl.minimum(stop, end) - position


@gluon.jit
def _copy_block(pipeline: gl.tuple, stage: gl.tensor, listed: gl.tuple, pool: gl.tuple) -> None:
    at, slot, live = _find_keys(listed[0], pool)
    _copy_rows(pipeline[0].index(stage), at + slot * DIM, live)
    at, slot, live = _find_keys(listed[1], pool)
    copy_async(
        pipeline[1].index(stage), (at + SCALES_AT).to(gl.pointer_type(gl.float32)) + slot, live
    )
    pipeline[2].index(stage).store(live.to(gl.int32))


@gluon.jit
def copy_token(
    tokens: gl.tuple, index: gl.tensor, sources: gl.tuple, row: gl.tensor, HEADS: gl.constexpr
) -> None:
    q, weights, stride_weights, lengths = sources
    head = gl.arange(0, tokens[0].shape[1], _per_row(gl.num_warps()))
    _copy_rows(tokens[0].index(index), row_starts(q, row, head), head < HEADS)
    head = gl.arange(0, tokens[0].shape[1], _per_thread(gl.num_warps()))
    gains = weights + row.to(gl.int64) * stride_weights + head
    copy_async(tokens[1].index(index), gains, head < HEADS)
    copy_async(tokens[2].index(index), lengths + row + gl.arange(0, 1, head.type.layout))


@gluon.jit
def _find_keys(page: gl.tensor, pool: gl.tuple) -> gl.tuple:
    pages, stride_page, page_count = pool
    slot = gl.arange(0, page.shape[0], page.type.layout) % PAGE_KEYS
    page = page.to(gl.uint32)  # This makes -1 too large for any pool.
    start = page.to(gl.uint64) * stride_page.to(gl.uint32).to(gl.uint64)
    return pages + gl.multiple_of(start, 16), slot, page < page_count.to(gl.uint32)


@gluon.jit
def _copy_rows(buffer: gl.shared_memory_descriptor, rows: gl.tensor, live: gl.tensor) -> None:
    dims = gl.arange(0, DIM, gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    starts = gl.multiple_of(rows.to(gl.pointer_type(gl.float8e4nv))[:, None], [16, 16])
    copy_async(buffer, starts + dims, live[:, None] & (dims < DIM), cache_modifier=".cg")


@gluon.constexpr_function
def _mma_layout(wgmma: bool, heads: int, warps: int) -> gl.NVMMADistributedLayout:
    version, shape = ([3, 0], [16, heads, 32]) if wgmma else ([2, 0], [16, 8])
    return gl.NVMMADistributedLayout(version, [warps, 1], shape)


@gluon.jit(do_not_specialize=UNSPECIALISED)
def score_gluon(
    q: gl.tuple, weights: gl.tensor, stride_weights: gl.tensor, lengths: gl.tensor,
    page_table: gl.tensor, stride_table: gl.tensor,
    pages: gl.tensor, stride_page: gl.tensor, page_count: gl.tensor,
    out: gl.tensor, stride_out: gl.tensor, batch: gl.tensor, columns: gl.tensor,
    HEADS: gl.constexpr, TOKENS: gl.constexpr, BLOCK_H: gl.constexpr, AT_ONCE: gl.constexpr,
    BLOCK: gl.constexpr, LANES: gl.constexpr, STAGES: gl.constexpr, WGMMA: gl.constexpr,
) -> None:  # fmt: skip
    """Write one partition's logits. The grid is (groups of `AT_ONCE` tokens, partitions)."""
    WARPS: gl.constexpr = gl.num_warps()
    MMA: gl.constexpr = _mma_layout(WGMMA, BLOCK_H, WARPS)
    PER_KEY: gl.constexpr = gl.SliceLayout(1, MMA)
    IN_EVERY_WARP: gl.constexpr = gl.BlockedLayout([LANES // 32], [32], [WARPS], [0])

    pipeline = allocate_pipeline(STAGES, BLOCK)
    # One half holds this request's tokens while the other gets the next request's.
    tokens = allocate_tokens(2 * AT_ONCE, BLOCK_H)
    sources, pool = (q, weights, stride_weights, lengths), (pages, stride_page, page_count)
    wait_for_previous_kernel()

    requests = gl.arange(0, LANES, IN_EVERY_WARP)
    ends, begin, end = find_partition(lengths, requests, batch, columns, TOKENS, BLOCK)
    if begin >= end:
        return
    partition, upcoming = (page_table, stride_table, ends, end), locate(ends, begin, BLOCK)
    cursor, first_pages = upcoming, ()
    for i in gl.static_range(STAGES):
        cursor, listed = load_pages(partition, cursor, begin + i * BLOCK, BLOCK)
        first_pages += (listed,)
    _copy_tokens(tokens, 0, sources, upcoming[0], HEADS, TOKENS, AT_ONCE)
    for i in gl.static_range(STAGES):
        cursor = refill(pipeline, i, first_pages[i], pool, partition, cursor, begin + i * BLOCK)

    position, stage, half, upcoming_lands_at = begin, 0, 0, begin
    while position < end:
        request, start, stop = upcoming
        after = round_up(stop, BLOCK)
        if after < end:
            upcoming = locate(ends, after, BLOCK)
            _copy_tokens(tokens, AT_ONCE - half, sources, upcoming[0], HEADS, TOKENS, AT_ONCE)
        if position < upcoming_lands_at:  # The last segment was shorter than the pipeline.
            async_copy.wait_group(0)
        async_copy.wait_group(STAGES - 1)
        if WGMMA:
            fence_async_shared()
        upcoming_lands_at = position + STAGES * BLOCK

        for at in range(position, gl.minimum(after, end), BLOCK):
            async_copy.wait_group(STAGES - 1)
            keys = pipeline[0].index(stage).load(gl.DotOperandLayout(0, MMA, 4))
            scale, live = (
                pipeline[1].index(stage).load(PER_KEY),
                pipeline[2].index(stage).load(PER_KEY),
            )
            ahead = at + STAGES * BLOCK
            cursor = refill(
                pipeline, stage, read_pages(pipeline, stage), pool, partition, cursor, ahead
            )
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)

            key = at - start + gl.arange(0, BLOCK, PER_KEY)
            for t in gl.static_range(AT_ONCE):
                logits = (
                    _sum_over_heads(keys, tokens[0].index(half + t), tokens[1].index(half + t))
                    * scale
                )
                length = gl.minimum(tokens[2].index(half + t).load(PER_KEY), columns)
                row = out + _row(request, t, TOKENS, AT_ONCE).to(gl.int64) * stride_out
                gl.store(row + key, gl.where(live != 0, logits, -float("inf")), key < length)
        position, half = after, AT_ONCE - half
        barrier()


@gluon.jit
def _sum_over_heads(
    keys: gl.tensor, queries: gl.shared_memory_descriptor, weights: gl.shared_memory_descriptor
) -> gl.tensor:
    """Return, for each key, the sum over heads of weight x ReLU(q · key)."""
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
    """Start to copy this CTA's tokens of a request, in the next block's group of copies."""
    for i in gl.static_range(AT_ONCE):
        copy_token(tokens, first + i, sources, _row(request, i, TOKENS, AT_ONCE), HEADS)


@gluon.jit
def _row(
    request: gl.tensor, i: gl.constexpr, TOKENS: gl.constexpr, AT_ONCE: gl.constexpr
) -> gl.tensor:
    """Return the row of `q` for this CTA's token `i`. A short last group repeats its last token."""
    if TOKENS == AT_ONCE:
        return request * TOKENS + i
    else:
        return request * TOKENS + gl.minimum(gl.program_id(0) * AT_ONCE + i, TOKENS - 1)
