"""The tall kernel's producer warps, which copy each item's keys and queries into shared memory.

They run ahead of the arithmetic, from one item into the next. A load queues behind the copies that
went before it, so slots are asked for a block early, and all else an item early.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from sglang_wavefill.ops.common.barriers import (
    PipelineState,
    initial_state,
    producer_acquire,
    producer_commit,
)
from sglang_wavefill.ops.common.gluon_utils import FLAT, prevent_hoisting, reinterpret
from sglang_wavefill.ops.common.triton_utils import row_starts
from sglang_wavefill.ops.dense import config

from .items import Segment, Work, lanes_of, read_item, read_members, result_rows, segment_in
from .pipeline import copy_rows
from .tall_buffers import QueryBuffer, Tiles

COPY_WARPS = gl.constexpr(config.COPY_WARPS)
BLOCK = gl.constexpr(32 * config.COPY_WARPS)
LOOKUP = gl.constexpr(gl.BlockedLayout([1], [32], [config.COPY_WARPS], [0]))


@gluon.jit
def produce(
    shared: gl.tuple, lists: gl.tuple, caches: gl.tuple, queries: gl.tuple,
    GROUP: gl.constexpr, TOKENS: gl.constexpr,
    DIM: gl.constexpr, V_OR_ROPE_DIM: gl.constexpr, MLA: gl.constexpr,
) -> None:  # fmt: skip
    """Copy every tile of the partition. A segment without keys gets one that is empty."""
    tiles, q_buffer, work, tile = shared
    TILE: gl.constexpr = tiles.slots.shape[1]
    schedule, indptr, indices, cache_slots = lists
    block_slots = gl.allocate_shared_memory(gl.int32, [BLOCK // TILE, TILE], FLAT)
    member = lanes_of(tile, gl.arange(0, q_buffer.rows.shape[0], LOOKUP), GROUP, TOKENS)[0]
    tile_state, q_state = initial_state(), initial_state()
    item = read_item(schedule, indptr, work, work.first)
    segment = segment_in(item, work)
    slots = _load_slots(indices, segment.start, segment.stop)
    members = read_members(schedule, work, item, member)
    for index in range(work.first, work.end):
        item = read_item(schedule, indptr, work, gl.minimum(index + 1, work.end - 1))
        keys = gl.maximum(segment.stop - segment.start, 1)
        for key in range(0, keys, TILE):
            if key % BLOCK == 0:
                found = gl.where((slots >= 0) & (slots < cache_slots), slots, -1).to(gl.int32)
                reinterpret(block_slots, gl.int32, [BLOCK], FLAT).store(found)
                start, stop = segment.start + key + BLOCK, segment.stop
                if key + BLOCK >= keys:
                    start, stop = segment_in(item, work)[:2]
                slots = _load_slots(indices, start, stop)
            own_slots = block_slots.index(key % BLOCK // TILE)
            tile_state = _send_tile(tiles, tile_state, own_slots, caches, DIM, V_OR_ROPE_DIM)
            # Queries follow their first tile, since the previous segment's may still be in use.
            if key == 0:
                q_state = _send_queries(
                    q_buffer, q_state, work, segment, members, queries, tile,
                    GROUP, TOKENS, DIM, V_OR_ROPE_DIM, MLA,
                )  # fmt: skip
                members = read_members(schedule, work, item, member)
        segment = segment_in(item, work)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _load_slots(indices: gl.tensor, start: gl.tensor, stop: gl.tensor) -> gl.tensor:
    entries = start + gl.arange(0, BLOCK, LOOKUP)
    return gl.load(indices + entries, entries < stop, -1)


@gluon.constexpr_function
def _by_row(dtype: gl.dtype, width: int) -> gl.SliceLayout:
    """Return the layout of a buffer's rows, when each thread copies 16 bytes at a time."""
    vector = 128 // dtype.primitive_bitwidth
    lanes = min(width // vector, 8)
    warps = [config.COPY_WARPS, 1]
    return gl.SliceLayout(1, gl.BlockedLayout([1, vector], [32 // lanes, lanes], warps, [1, 0]))


@gluon.jit
def _send_tile(
    tiles: Tiles, state: PipelineState, slots: gl.shared_memory_descriptor, caches: gl.tuple,
    DIM: gl.constexpr, V_OR_ROPE_DIM: gl.constexpr,
) -> PipelineState:  # fmt: skip
    k_slots = slots.load(_by_row(tiles.k.dtype, tiles.k.shape[2]))
    v_slots = slots.load(_by_row(tiles.k.dtype, tiles.v_or_rope.shape[2]))
    listed = slots.load(LOOKUP)
    producer_acquire(tiles.barriers, state)
    k, v_or_rope = caches
    copy_rows(tiles.k.index(state.stage), k[0] + k_slots.to(gl.int64) * k[1], k_slots >= 0, DIM)
    v_rows = v_or_rope[0] + v_slots.to(gl.int64) * v_or_rope[1]
    copy_rows(tiles.v_or_rope.index(state.stage), v_rows, v_slots >= 0, V_OR_ROPE_DIM)
    tiles.slots.index(state.stage).store(listed)
    return producer_commit(tiles.barriers, state)


@gluon.jit
def _send_queries(
    q_buffer: QueryBuffer, state: PipelineState, work: Work, segment: Segment,
    members: gl.tuple, queries: gl.tuple, tile: gl.tuple, GROUP: gl.constexpr, TOKENS: gl.constexpr,
    DIM: gl.constexpr, ROPE_DIM: gl.constexpr, MLA: gl.constexpr,
) -> PipelineState:  # fmt: skip
    ROWS: gl.constexpr = _by_row(q_buffer.q.dtype, q_buffer.q.shape[1])
    request = gl.convert_layout(members[0], ROWS)
    lanes = prevent_hoisting(0) + gl.arange(0, q_buffer.q.shape[0], ROWS)
    _, token, head = lanes_of(tile, lanes, GROUP, TOKENS)
    row, live = request * TOKENS + token, request >= 0
    producer_acquire(q_buffer.barriers, state)
    copy_rows(q_buffer.q, row_starts(queries[0], row, head), live, DIM)
    if MLA:
        copy_rows(q_buffer.q_rope, row_starts(queries[1], row, head), live, ROPE_DIM)
    q_buffer.rows.store(result_rows(work, segment, members))
    which = gl.arange(0, q_buffer.scalars.shape[0], LOOKUP)
    ends = gl.where(which == 0, segment.stop, segment.list_end) - segment.start
    q_buffer.scalars.store(gl.where(which < 2, ends, segment.whole.to(gl.int32)))
    return producer_commit(q_buffer.barriers, state)
