"""The copy warps, which stream a part's listed rows from the paged caches into the ring.

They run ahead of the arithmetic, from one request into the next, so the copies never pause. Rows
are looked up a block at a time, one to a thread. A load queues behind the copies that went before
it, so each block's slots are asked for a whole block early.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from sglang_wavefill.ops.common.gluon_utils import FLAT, afresh, copy_async, reinterpret
from sglang_wavefill.ops.common.triton_utils import row_starts
from sglang_wavefill.ops.sparse.cache import locate
from sglang_wavefill.ops.sparse.dsa_layout import SCALES
from sglang_wavefill.ops.sparse.v4_layout import DIM, FP8_DIM, ROPE_DIM

from .pipeline import COPY_WARPS, Request, Ring, Turn, first_turn, hand_over, wait_until_empty
from .scheduler import Cursor, advance, piece_tiles, row_pools, tile_entries, window_rows

BLOCK = gl.constexpr(32 * COPY_WARPS.value)
LOOKUP = gl.constexpr(gl.BlockedLayout([1], [32], [COPY_WARPS], [0]))
# Eight threads share a row, and one takes its scales.
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [COPY_WARPS, 1], [1, 0]))


@gluon.jit
def gather_part(
    ring: Ring, request: Request, at: Cursor, lists: gl.tuple, pools: gl.tuple, q: gl.tuple,
    LAYOUT: gl.constexpr,
) -> None:  # fmt: skip
    TILE: gl.constexpr = ring.has_key.shape[1]
    TILES: gl.constexpr = BLOCK // TILE
    row_addresses = gl.allocate_shared_memory(gl.int64, [TILES, TILE], FLAT)
    footer_addresses = gl.allocate_shared_memory(gl.int64, [TILES, TILE], FLAT)
    lanes, turn = gl.arange(0, BLOCK, LOOKUP), first_turn()
    entries, listed = tile_entries(at, lists, lanes, TILE)
    slots = gl.load(entries, listed, -1)
    request_turn, first_request = _send_request(request, first_turn(), at, q), at.request
    while at.left > 0:
        block, tiles = at, gl.minimum(piece_tiles(at, TILE), TILES)
        pool = row_pools(lanes < window_rows(at, TILE), pools)
        rows, footers, has_key = locate(slots, pool, LAYOUT)
        _store_addresses(row_addresses, rows, has_key)
        _store_addresses(footer_addresses, footers, has_key)
        at = advance(at, tiles, lists, TILE)
        entries, listed = tile_entries(at, lists, lanes, TILE)
        slots = gl.load(entries, listed, -1)

        for tile in range(tiles):
            addresses = row_addresses.index(tile), footer_addresses.index(tile)
            turn = _send_tile(ring, turn, *addresses, LAYOUT)
            # After a request's first tile, since the last request's queries may still be in use.
            if (block.tile + tile == 0) & (block.request != first_request):
                request_turn = _send_request(request, request_turn, block, q)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _store_addresses(to: gl.shared_memory_descriptor, found: gl.tensor, has_key: gl.tensor) -> None:
    """A row without a key gets the address 0. It is zero-filled, never read."""
    reinterpret(to, gl.int64, [BLOCK], FLAT).store(gl.where(has_key, found.to(gl.int64), 0))


@gluon.jit
def _send_tile(
    ring: Ring, turn: Turn,
    row_addresses: gl.shared_memory_descriptor, footer_addresses: gl.shared_memory_descriptor,
    LAYOUT: gl.constexpr,
) -> Turn:  # fmt: skip
    WORDS: gl.constexpr = FP8_DIM // 2 if LAYOUT == "v4" else ring.words.shape[2]
    ROPE_AT: gl.constexpr = WORDS + 2 * SCALES if LAYOUT == "dsa" else WORDS
    COUNT: gl.constexpr = ring.scales.shape[2]
    FOOTER_BYTES: gl.constexpr = COUNT * ring.scales.dtype.primitive_bitwidth // 8
    FOOTERS: gl.constexpr = gl.BlockedLayout([1, COUNT], [32, 1], [COPY_WARPS, 1], [1, 0])
    COLUMN: gl.constexpr = gl.SliceLayout(0, ROWS)
    rows = row_addresses.load(gl.SliceLayout(1, ROWS))[:, None]
    footers = footer_addresses.load(gl.SliceLayout(1, FOOTERS))
    wait_until_empty(ring.handover, turn)

    starts = gl.multiple_of(rows.to(gl.pointer_type(gl.int16)), [16, 16])
    words = gl.arange(0, ring.words.shape[2], COLUMN)[None, :]
    wanted = (rows != 0) & (words < WORDS)
    copy_async(ring.words.index(turn.stage), starts + words, wanted, cache_modifier=".cg")
    rope = starts.to(gl.pointer_type(gl.bfloat16)) + ROPE_AT
    rope += gl.arange(0, ROPE_DIM, COLUMN)[None, :]
    copy_async(ring.rope.index(turn.stage), rope, rows != 0, cache_modifier=".cg")
    if LAYOUT != "dsa_bf16":
        scales = footers[:, None].to(gl.pointer_type(ring.scales.dtype))
        scales = gl.multiple_of(scales, [FOOTER_BYTES, FOOTER_BYTES])
        scales += gl.arange(0, COUNT, gl.SliceLayout(0, FOOTERS))[None, :]
        copy_async(ring.scales.index(turn.stage), scales, footers[:, None] != 0)
    ring.has_key.index(turn.stage).store((footers != 0).to(gl.int32))
    return hand_over(ring.handover, turn)


@gluon.jit
def _send_request(request: Request, turn: Turn, at: Cursor, q: gl.tuple) -> Turn:
    base, stride_request, stride_head, q_rope, first_head, live_heads = q
    HEADS: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [COPY_WARPS, 1], [1, 0])
    head = afresh(0) + gl.arange(0, request.queries.shape[0], gl.SliceLayout(1, HEADS))[:, None]
    rows = base + at.request.to(gl.int64) * stride_request + head * stride_head
    source = gl.multiple_of(rows, [16, 16]) + gl.arange(0, DIM, gl.SliceLayout(0, HEADS))[None, :]
    wait_until_empty(request.handover, turn)
    request.keys.store(gl.full([1], at.keys, gl.int32, LOOKUP))
    copy_async(request.queries, source, head < live_heads, cache_modifier=".cg")
    if q_rope is not None:
        _copy_rope_queries(
            request, row_starts(q_rope, at.request, first_head), q_rope[2], live_heads
        )
    return hand_over(request.handover, turn)


@gluon.jit
def _copy_rope_queries(
    request: Request, first_head: gl.tensor, stride_head: gl.tensor, live_heads: gl.tensor
) -> None:
    BLOCK_H: gl.constexpr = request.queries.shape[0]
    WIDTH: gl.constexpr = request.rope_queries.shape[1]
    SLICES: gl.constexpr = gl.BlockedLayout(
        [1, 8], [256 // WIDTH, WIDTH // 8], [COPY_WARPS, 1], [1, 0]
    )
    row = (
        afresh(0) + gl.arange(0, request.rope_queries.shape[0], gl.SliceLayout(1, SLICES))[:, None]
    )
    starts = first_head + (row % BLOCK_H * stride_head + row // BLOCK_H * WIDTH)
    source = (
        gl.multiple_of(starts, [16, 16]) + gl.arange(0, WIDTH, gl.SliceLayout(0, SLICES))[None, :]
    )
    copy_async(request.rope_queries, source, row % BLOCK_H < live_heads, cache_modifier=".cg")
