"""Asynchronous copies of the indexer's keys and queries into shared memory.

A ring is `(keys, scales, is_live, successors)`, each with a stage for every block in flight. As in
the dense kernels, the pages of a stage's next block are listed by a copy too, a turn ahead.
A part is `(page_table, stride_table, ends, end)`. A cursor is the request that was last located.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..fragments import FLAT, copy_async
from ..primitives import row_starts
from .call import DIM, PAGE_KEYS, SCALES_AT
from .schedule import locate

SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 8))


@gluon.constexpr_function
def _per_row(warps: int) -> gl.SliceLayout:
    """Eight threads copy a row."""
    return gl.SliceLayout(1, gl.BlockedLayout([1, 16], [4, 8], [warps, 1], [1, 0]))


@gluon.constexpr_function
def _per_thread(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def allocate_ring(STAGES: gl.constexpr, BLOCK: gl.constexpr) -> gl.tuple:
    return (
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, BLOCK, DIM], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK], FLAT),
        gl.allocate_shared_memory(gl.int32, [STAGES, BLOCK], FLAT),
        gl.allocate_shared_memory(gl.int32, [STAGES, BLOCK], FLAT),
    )


@gluon.jit
def allocate_tokens(COUNT: gl.constexpr, BLOCK_H: gl.constexpr) -> gl.tuple:
    """Each token's queries, weights and length."""
    return (
        gl.allocate_shared_memory(gl.float8e4nv, [COUNT, BLOCK_H, DIM], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [COUNT, BLOCK_H], FLAT),
        gl.allocate_shared_memory(gl.int32, [COUNT, 1], FLAT),
    )


@gluon.jit
def load_pages(
    part: gl.tuple, cursor: gl.tuple, position: gl.tensor, BLOCK: gl.constexpr
) -> gl.tuple:
    """As `read_pages`, for the ring's first turn. Ordinary loads are quicker until copies start."""
    cursor, entries, keys_left = _advance(part, cursor, position, BLOCK)
    by_row = gl.arange(0, BLOCK, _per_row(gl.num_warps())) // PAGE_KEYS
    by_thread = gl.arange(0, BLOCK, _per_thread(gl.num_warps())) // PAGE_KEYS
    listed = by_row, by_thread
    for i in gl.static_range(BLOCK // PAGE_KEYS):
        page = gl.load(entries + i, i * PAGE_KEYS < keys_left, -1)
        listed = gl.where(by_row == i, page, listed[0]), gl.where(by_thread == i, page, listed[1])
    return cursor, listed


@gluon.jit
def read_pages(ring: gl.tuple, stage: gl.tensor) -> gl.tuple:
    """A stage's next pages, for the threads that copy keys and for those that copy scales."""
    successors = ring[3].index(stage)
    return successors.load(_per_row(gl.num_warps())), successors.load(_per_thread(gl.num_warps()))


@gluon.jit
def refill(
    ring: gl.tuple, stage: gl.tensor, listed: gl.tuple, pool: gl.tuple, part: gl.tuple,
    cursor: gl.tuple, position: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """Copy the block at `position`, and list the one that will follow it in its stage."""
    STAGES: gl.constexpr = ring[0].shape[0]
    BLOCK: gl.constexpr = ring[0].shape[1]
    end, successor = part[3], position + STAGES * BLOCK
    if position < end:
        _copy_block(ring, stage, listed, pool)
        if successor < end:
            cursor, entries, keys_left = _advance(part, cursor, successor, BLOCK)
            key = gl.arange(0, BLOCK, _per_thread(gl.num_warps()))
            copy_async(ring[3].index(stage), entries + key // PAGE_KEYS, key < keys_left)
    async_copy.commit_group()
    return cursor


@gluon.jit
def _advance(
    part: gl.tuple, cursor: gl.tuple, position: gl.tensor, BLOCK: gl.constexpr
) -> gl.tuple:
    """The cursor at a later block, its first entry in the page table, and the keys from there."""
    page_table, stride_table, ends, end = part
    if (position >= cursor[2]) & (position < end):
        cursor = locate(ends, position, BLOCK)
    request, start, stop = cursor
    entries = page_table + request * stride_table + (position - start).to(gl.uint32) // PAGE_KEYS
    return cursor, entries, gl.minimum(stop, end) - position


@gluon.jit
def _copy_block(ring: gl.tuple, stage: gl.tensor, listed: gl.tuple, pool: gl.tuple) -> None:
    at, slot, live = _find_keys(listed[0], pool)
    _copy_rows(ring[0].index(stage), at + slot * DIM, live)
    at, slot, live = _find_keys(listed[1], pool)
    copy_async(ring[1].index(stage), (at + SCALES_AT).to(gl.pointer_type(gl.float32)) + slot, live)
    ring[2].index(stage).store(live.to(gl.int32))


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
    page = page.to(gl.uint32)  # So -1 is too large for any pool.
    start = page.to(gl.uint64) * stride_page.to(gl.uint32).to(gl.uint64)
    return pages + gl.multiple_of(start, 16), slot, page < page_count.to(gl.uint32)


@gluon.jit
def _copy_rows(buffer: gl.shared_memory_descriptor, rows: gl.tensor, live: gl.tensor) -> None:
    dims = gl.arange(0, DIM, gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    starts = gl.multiple_of(rows.to(gl.pointer_type(gl.float8e4nv))[:, None], [16, 16])
    copy_async(buffer, starts + dims, live[:, None] & (dims < DIM), cache_modifier=".cg")
