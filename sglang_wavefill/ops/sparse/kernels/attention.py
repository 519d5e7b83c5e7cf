"""The tuned kernel. Four warps copy a part's rows, and the others attend to its pieces."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_wavefill.ops.common.gluon_utils import FLAT, afresh, barrier
from sglang_wavefill.ops.common.partials import scale_for
from sglang_wavefill.ops.common.triton_utils import wait_for_previous_kernel
from sglang_wavefill.ops.sparse.v4_layout import DIM

from . import mma, mma_dsa, wgmma
from .dequant import BOOST
from .epilogue import (
    Results,
    close_piece,
    close_request,
    is_last_to_finish,
    is_whole,
    join_pieces,
    load_sinks,
)
from .pipeline import COPY_WARPS, allocate_request, allocate_ring, first_turn, wait_until_filled
from .producer import gather_part
from .scheduler import (
    UNSPECIALISED,
    Cursor,
    IndexList,
    Part,
    find_part,
    parts_of_request,
    piece_tiles,
    quotient,
)
from .softmax import per_head, softmax_layout, total_mass

# Pieces that a merge within this kernel keeps in flight.
JOIN_CHUNK = gl.constexpr(2)
COPY_REGISTERS = gl.constexpr(40)


@gluon.jit(do_not_specialize=UNSPECIALISED)
def attend_tuned(
    q: gl.tensor, stride_q_request: gl.tensor, stride_q_head: gl.tensor, q_rope: gl.tuple,
    window_pages: gl.tensor, stride_window_page: gl.tensor, window_slots: gl.tensor,
    window_page_size: gl.tensor, window_multiplier: gl.uint32, window_shift: gl.uint32,
    window_indices: gl.tensor, stride_window_indices: gl.tensor,
    window_width: gl.tensor, window_lengths: gl.tensor,
    extra_pages: gl.tensor, stride_extra_page: gl.tensor, extra_slots: gl.tensor,
    extra_page_size: gl.tensor, extra_multiplier: gl.uint32, extra_shift: gl.uint32,
    extra_indices: gl.tensor, stride_extra_indices: gl.tensor,
    extra_width: gl.tensor, extra_lengths: gl.tensor,
    sinks: gl.tensor, out: gl.tensor, stride_out_request: gl.tensor, stride_out_head: gl.tensor,
    lse: gl.tensor, heads: gl.tensor, partial_out: gl.tensor, statistics: gl.tensor,
    rows: gl.tensor,
    table: gl.tensor, balanced: gl.tensor,
    whole: gl.tensor, nsplit: gl.tensor, tiles_per_split: gl.tensor,
    counters: gl.tensor, one_launch: gl.tensor, log2_scale: gl.tensor,
    LAYOUT: gl.constexpr, BLOCK_H: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
    WGMMA: gl.constexpr,
) -> None:  # fmt: skip
    window = (window_pages, stride_window_page, window_slots)
    window += (window_page_size, window_multiplier, window_shift)
    extra = (extra_pages, stride_extra_page, extra_slots)
    extra += (extra_page_size, extra_multiplier, extra_shift)
    lists = (
        IndexList(window_indices, stride_window_indices, window_width, window_lengths),
        IndexList(extra_indices, stride_extra_indices, extra_width, extra_lengths),
    )
    results = Results(
        sinks, out, stride_out_request, stride_out_head, lse, heads, partial_out, statistics, rows
    )
    ring = allocate_ring(STAGES, TILE, LAYOUT)
    request = allocate_request(BLOCK_H, WGMMA, LAYOUT)
    head_tiles = gl.cdiv(heads, BLOCK_H)
    unit = quotient(gl.program_id(0), head_tiles)
    head_tile = gl.program_id(0) - unit * head_tiles
    place = (unit, table, balanced, whole, nsplit, tiles_per_split)
    first_head, merging = head_tile * BLOCK_H, (one_launch, counters)
    queries = (q + first_head * stride_q_head, stride_q_request, stride_q_head)
    shared = (ring, request, place, lists)
    gl.warp_specialize(
        [
            (_attend, (shared, results, merging, head_tile, log2_scale, WGMMA, LAYOUT)),
            (_copy, (shared, (window, extra), queries, q_rope, first_head, heads, LAYOUT)),
        ],
        [COPY_WARPS], [COPY_REGISTERS],
    )  # fmt: skip


@gluon.jit
def _copy(
    shared: gl.tuple, pools: gl.tuple, q: gl.tuple, q_rope: gl.tuple, first_head: gl.tensor,
    heads: gl.tensor, LAYOUT: gl.constexpr,
) -> None:  # fmt: skip
    ring, request, place, lists = shared
    wait_for_previous_kernel()
    _, start = find_part(place, lists, ring.has_key.shape[1])
    if start.left > 0:
        queries = (q[0], q[1], q[2], q_rope, first_head, heads - first_head)
        gather_part(ring, request, start, lists, pools, queries, LAYOUT)


@gluon.jit
def _attend(
    shared: gl.tuple, results: Results, merging: gl.tuple, head_tile: gl.tensor,
    log2_scale: gl.tensor, WGMMA: gl.constexpr, LAYOUT: gl.constexpr,
) -> None:  # fmt: skip
    ring, request, place, lists = shared
    with_mma: gl.constexpr = mma.attend_piece if LAYOUT == "v4" else mma_dsa.attend_piece
    attend_piece: gl.constexpr = wgmma.attend_piece if WGMMA else with_mma
    head_factors: gl.constexpr = wgmma.head_factors if WGMMA else mma.head_factors
    round_heads: gl.constexpr = wgmma.round_heads if WGMMA else mma.round_heads
    store_heads: gl.constexpr = wgmma.store_heads if WGMMA else mma.store_heads
    TILE: gl.constexpr = ring.has_key.shape[1]
    BLOCK_H: gl.constexpr = request.queries.shape[0]
    PER_HEAD: gl.constexpr = per_head(softmax_layout(TILE, BLOCK_H, gl.num_warps()))
    factors = gl.allocate_shared_memory(gl.float32, [BLOCK_H], FLAT)
    first_head = head_tile * BLOCK_H
    own_heads, live_heads = first_head + gl.arange(0, BLOCK_H, PER_HEAD), results.heads - first_head
    one_launch, counters = merging
    wait_for_previous_kernel()

    sink = load_sinks(results, own_heads)
    part, piece = find_part(place, lists, TILE)
    request_turn, turn = first_turn(), first_turn()
    while piece.left > 0:
        wait_until_filled(request.handover, request_turn)
        keys = gl.sum(request.keys.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
        piece = Cursor(piece.request, piece.tile, piece.window_keys, keys, piece.left)
        tiles = piece_tiles(piece, TILE)
        acc, softmax, request_turn, turn = attend_piece(
            request, request_turn, tiles, ring, turn, factors, log2_scale
        )
        whole, peak, total = is_whole(piece, TILE), softmax.peak, total_mass(softmax)
        if whole:
            to, factor = close_request(results, piece, own_heads, sink, peak, total)
            factors.store(factor * BOOST)
            stride = results.stride_head
            words = round_heads(acc, head_factors(factors, acc), gl.bfloat16)
        else:
            row_scale = _common_scale(acc, factors)
            row = close_piece(results, part, piece, own_heads, peak, total, row_scale * BOOST)
            to, stride = row.to(results.out.dtype), gl.cast(DIM, results.stride_head.dtype)
            words = round_heads(acc, 1 / row_scale, gl.float16)
        store_heads(to + first_head * stride, stride, afresh(live_heads), words)
        if one_launch != 0 and not whole:
            _join_if_last(results, part, piece, counters, afresh(head_tile), BLOCK_H, TILE)
        piece = Cursor(piece.request + 1, 0 * tiles, piece.window_keys, keys, piece.left - tiles)


@gluon.jit
def _common_scale(acc: gl.tuple, exchange: gl.shared_memory_descriptor) -> gl.tensor:
    """One for all heads' partial results, which saves a reduction for each.

    The heads weigh the same rows, and float16's range covers what their totals differ by.
    """
    WARPS: gl.constexpr = gl.num_warps()
    sizes = gl.abs(acc[0])
    for i in gl.static_range(1, len(acc)):
        sizes += gl.abs(acc[i])
    # A warp compares integers in one instruction. Triton's own way across warps takes two barriers.
    bits = sizes.reshape([WARPS, sizes.numel // WARPS]).to(gl.int32, bitcast=True)
    by_warp = exchange.slice(0, WARPS)
    by_warp.store(gl.max(bits, 1).to(gl.float32, bitcast=True))
    return scale_for(gl.sum(by_warp.load(gl.BlockedLayout([WARPS], [32], [WARPS], [0])), 0))


@gluon.jit
def _join_if_last(
    results: Results, part: Part, piece: Cursor, counters: gl.tensor, head_tile: gl.tensor,
    BLOCK_H: gl.constexpr, TILE: gl.constexpr,
) -> None:  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    AT_ONCE: gl.constexpr = min(BLOCK_H, 2 * WARPS)
    ROWS: gl.constexpr = gl.BlockedLayout(
        [1, 8], [AT_ONCE // WARPS, 32 * WARPS // AT_ONCE], [WARPS, 1], [1, 0]
    )
    first, pieces = parts_of_request(part, piece, TILE)
    barrier()
    if is_last_to_finish(counters + first * gl.cdiv(results.heads, BLOCK_H) + head_tile, pieces):
        dims = gl.arange(0, DIM, gl.SliceLayout(0, ROWS))[None, :]
        for row in range(0, BLOCK_H, AT_ONCE):
            head = head_tile * BLOCK_H + row + gl.arange(0, AT_ONCE, gl.SliceLayout(1, ROWS))
            sink = load_sinks(results, head[:, None])
            join_pieces(
                results, piece.request, part.balanced, first, pieces, head[:, None], dims, sink,
                JOIN_CHUNK,
            )  # fmt: skip
