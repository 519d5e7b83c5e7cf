"""Asynchronous copies of the dense kernels' keys and queries into shared memory.

Slots and lengths are copied the same way, one round of the stages ahead. An ordinary load of them
would queue behind the keys, and stall the loop until every stage had landed.

A pipeline is `(k_stages, v_or_rope_stages, has_key, prefetched)`, each with a stage for every tile
in flight. `prefetched` holds the slots of a stage's next tile. Rows are held as 16-bit words
whatever their dtype, and are padded with zeros to a power of two.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from sglang_wavefill.ops.common.gluon_utils import FLAT, copy_async, prevent_hoisting
from sglang_wavefill.ops.common.triton_utils import row_starts

from .common import queries_of


@gluon.constexpr_function
def _row_words(cache: gl.dtype, dim: int, slices: int) -> int:
    """Return a padded row's length in 16-bit words: at least one MMA step for each slice."""
    return max(1 << (dim * cache.primitive_bitwidth // 16 - 1).bit_length(), 16 * slices, 32)


@gluon.constexpr_function
def _swizzle(element: gl.dtype, width: int) -> gl.SwizzledSharedLayout:
    """Return a layout that spreads any eight rows over the banks, 16 bytes at a time."""
    vector = 128 // element.primitive_bitwidth
    chunks = width // vector
    return gl.SwizzledSharedLayout(vector, max(8 // chunks, 1), min(chunks, 8), [1, 0])


@gluon.jit
def allocate(
    CACHE: gl.constexpr, DIM: gl.constexpr, SLICES: gl.constexpr,
    STAGES: gl.constexpr, TILE: gl.constexpr,
) -> gl.shared_memory_descriptor:  # fmt: skip
    """Allocate the stages of one cache's rows, `[stage, token, word]`."""
    WORDS: gl.constexpr = _row_words(CACHE, DIM, SLICES)
    return gl.allocate_shared_memory(gl.int16, [STAGES, TILE, WORDS], _swizzle(gl.int16, WORDS))


@gluon.jit
def allocate_lists(INDEX: gl.constexpr, STAGES: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """Allocate `has_key` and the prefetched slots, both `[stage, token]`."""
    has_key = gl.allocate_shared_memory(gl.int32, [STAGES, TILE], FLAT)
    return has_key, gl.allocate_shared_memory(INDEX, [STAGES, TILE], FLAT)


@gluon.jit
def allocate_request(
    CACHE: gl.constexpr, INDEX: gl.constexpr, pipeline: gl.tuple, BLOCK_H: gl.constexpr,
    MLA: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Allocate the next request's two entries of `indptr`, its queries, and MLA's RoPE queries.

    Queries have an element for each word of a key, so against FP8 it is a pair of dimensions.
    """
    ELEMENT: gl.constexpr = gl.int32 if CACHE.is_fp8() else gl.int16
    buffers = (gl.allocate_shared_memory(INDEX, [2], FLAT),)
    for i in gl.static_range(2 if MLA else 1):
        buffers += (_allocate_rows(ELEMENT, BLOCK_H, pipeline[i].shape[2]),)
    return buffers


@gluon.jit
def _allocate_rows(
    ELEMENT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(ELEMENT, [ROWS, WIDTH], _swizzle(ELEMENT, WIDTH))


@gluon.jit
def start_tile(
    pipeline: gl.tuple, stage: gl.tensor, tile_slots: gl.tensor, caches: gl.tuple,
    indices: gl.tensor, ahead: gl.tensor, end: gl.tensor,
    DIM: gl.constexpr, V_OR_ROPE_DIM: gl.constexpr,
) -> None:  # fmt: skip
    """Start to copy a tile into a stage, and the slots of its next tile, from entry `ahead`."""
    k_stages, v_or_rope_stages, has_key, prefetched = pipeline
    k, v_or_rope, slots = caches
    live = (tile_slots >= 0) & (tile_slots < slots)
    has_key.index(stage).store(live.to(gl.int32))
    rows = tile_slots.to(gl.int32).to(gl.int64)
    copy_rows(k_stages.index(stage), k[0] + rows * k[1], live, DIM)
    copy_rows(
        v_or_rope_stages.index(stage), v_or_rope[0] + rows * v_or_rope[1], live, V_OR_ROPE_DIM
    )
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    entries = ahead + gl.arange(0, has_key.shape[1], LANES)
    copy_async(prefetched.index(stage), indices + entries, entries < end)
    async_copy.commit_group()


@gluon.jit
def start_request(
    buffers: gl.tuple, sources: gl.tuple, request: gl.tensor,
    GROUP: gl.constexpr, TOKENS: gl.constexpr, DIM: gl.constexpr, V_OR_ROPE_DIM: gl.constexpr,
) -> None:  # fmt: skip
    """Start to copy a request's bounds and queries, in the next tile's group of copies."""
    indptr, q, q_rope, tile = sources
    both = gl.arange(0, 2, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    copy_async(buffers[0], indptr + request + both)
    _copy_queries(buffers[1], q, request, tile, GROUP, TOKENS, DIM)
    if len(buffers) == 3:
        _copy_queries(buffers[2], q_rope, request, tile, GROUP, TOKENS, V_OR_ROPE_DIM)


@gluon.jit
def read_bounds(buffers: gl.tuple) -> gl.tuple:
    """Return the two entries of `indptr` that `start_request` copied, as scalars."""
    IN_EVERY_THREAD: gl.constexpr = gl.BlockedLayout([2], [32], [gl.num_warps()], [0])
    bounds, which = buffers[0].load(IN_EVERY_THREAD), gl.arange(0, 2, IN_EVERY_THREAD)
    return gl.sum(bounds * (1 - which), 0), gl.sum(bounds * which, 0)


@gluon.jit
def _copy_queries(
    buffer: gl.shared_memory_descriptor, q: gl.tuple, request: gl.tensor, tile: gl.tuple,
    GROUP: gl.constexpr, TOKENS: gl.constexpr, DIM: gl.constexpr,
) -> None:  # fmt: skip
    """Start to copy a head tile's queries of one request into `buffer`, `[query, dim]`."""
    VECTOR: gl.constexpr = 128 // buffer.dtype.primitive_bitwidth
    ROWS: gl.constexpr = gl.BlockedLayout([1, VECTOR], [4, 8], [gl.num_warps(), 1], [1, 0])
    lanes = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, ROWS))
    token, head, live = queries_of((tile[0], prevent_hoisting(tile[1])), lanes, GROUP, TOKENS)
    copy_rows(buffer, row_starts(q, request * TOKENS + token, head), live, DIM)


@gluon.jit
def copy_rows(
    buffer: gl.shared_memory_descriptor, rows: gl.tensor, live: gl.tensor, DIM: gl.constexpr
) -> None:
    """Start to copy rows into `buffer`. Those that are not live are zero-filled, and never read."""
    BITS: gl.constexpr = DIM * rows.dtype.element_ty.primitive_bitwidth
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    starts = gl.multiple_of(rows.to(gl.pointer_type(buffer.dtype))[:, None], [16, 16])
    exists = live[:, None] & (columns < BITS // buffer.dtype.primitive_bitwidth)
    copy_async(buffer, starts + columns, exists, cache_modifier=".cg")
