"""Sparse decode in Gluon: four producer warps copy a partition's rows, and the others attend."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_wavefill.ops.common.barriers import consumer_wait, initial_state
from sglang_wavefill.ops.common.gluon_utils import FLAT, barrier, prevent_hoisting
from sglang_wavefill.ops.common.partials import scale_for
from sglang_wavefill.ops.common.triton_utils import wait_for_previous_kernel
from sglang_wavefill.ops.sparse.v4_layout import DIM

from . import mma, mma_dsa, wgmma
from .dequant import BOOST
from .epilogue import (
    Results,
    finish_request,
    finish_segment,
    is_last_to_finish,
    is_whole,
    load_sinks,
    merge_segments,
)
from .pipeline import COPY_WARPS, allocate_pipeline, allocate_query_buffer
from .producer import gather_partition
from .scheduler import (
    UNSPECIALISED,
    Cursor,
    IndexList,
    Partition,
    find_partition,
    partitions_of_request,
    quotient,
    segment_tiles,
)
from .softmax import per_head, reduce_row_sum, softmax_layout

# The fused merge keeps this many segments in flight.
FUSED_MERGE_CHUNK = gl.constexpr(2)
COPY_REGISTERS = gl.constexpr(40)


@gluon.jit(do_not_specialize=UNSPECIALISED)
def attend_gluon(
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
    rows: gl.tensor, schedule: gl.tensor, balanced: gl.tensor,
    whole: gl.tensor, nsplit: gl.tensor, tiles_per_split: gl.tensor,
    counters: gl.tensor, fused_merge: gl.tensor, log2_scale: gl.tensor,
    LAYOUT: gl.constexpr, BLOCK_H: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
    WGMMA: gl.constexpr,
) -> None:  # fmt: skip
    """Attend to one partition with one head tile. The flat grid is partitions x head tiles.

    A whole request goes to `out`, and to `lse` unless that is None. Other segments go to scratch.
    """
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
    pipeline = allocate_pipeline(STAGES, TILE, LAYOUT)
    q_buffer = allocate_query_buffer(BLOCK_H, WGMMA, LAYOUT)
    head_tiles = gl.cdiv(heads, BLOCK_H)
    unit = quotient(gl.program_id(0), head_tiles)
    head_tile = gl.program_id(0) - unit * head_tiles
    place = (unit, schedule, balanced, whole, nsplit, tiles_per_split)
    first_head, merging = head_tile * BLOCK_H, (fused_merge, counters)
    queries = (q + first_head * stride_q_head, stride_q_request, stride_q_head)
    shared = (pipeline, q_buffer, place, lists)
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
    """Run the producer warps, which fill the pipeline and the query buffer."""
    pipeline, q_buffer, place, lists = shared
    wait_for_previous_kernel()
    _, start = find_partition(place, lists, pipeline.has_key.shape[1])
    if start.left > 0:
        queries = (q[0], q[1], q[2], q_rope, first_head, heads - first_head)
        gather_partition(pipeline, q_buffer, start, lists, pools, queries, LAYOUT)


@gluon.jit
def _attend(
    shared: gl.tuple, results: Results, merging: gl.tuple, head_tile: gl.tensor,
    log2_scale: gl.tensor, WGMMA: gl.constexpr, LAYOUT: gl.constexpr,
) -> None:  # fmt: skip
    """Run the consumer warps, which attend to each segment and store its result."""
    pipeline, q_buffer, place, lists = shared
    with_mma: gl.constexpr = mma.attend_segment if LAYOUT == "v4" else mma_dsa.attend_segment
    attend_segment: gl.constexpr = wgmma.attend_segment if WGMMA else with_mma
    head_factors: gl.constexpr = wgmma.head_factors if WGMMA else mma.head_factors
    round_heads: gl.constexpr = wgmma.round_heads if WGMMA else mma.round_heads
    store_heads: gl.constexpr = wgmma.store_heads if WGMMA else mma.store_heads
    TILE: gl.constexpr = pipeline.has_key.shape[1]
    BLOCK_H: gl.constexpr = q_buffer.queries.shape[0]
    PER_HEAD: gl.constexpr = per_head(softmax_layout(TILE, BLOCK_H, gl.num_warps()))
    factors = gl.allocate_shared_memory(gl.float32, [BLOCK_H], FLAT)
    first_head = head_tile * BLOCK_H
    own_heads, live_heads = first_head + gl.arange(0, BLOCK_H, PER_HEAD), results.heads - first_head
    fused_merge, counters = merging
    wait_for_previous_kernel()

    sink = load_sinks(results, own_heads)
    partition, segment = find_partition(place, lists, TILE)
    q_state, pipeline_state = initial_state(), initial_state()
    while segment.left > 0:
        consumer_wait(q_buffer.barriers, q_state)
        keys = gl.sum(q_buffer.keys.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
        segment = Cursor(segment.request, segment.tile, segment.window_keys, keys, segment.left)
        tiles = segment_tiles(segment, TILE)
        acc, softmax, q_state, pipeline_state = attend_segment(
            q_buffer, q_state, tiles, pipeline, pipeline_state, factors, log2_scale
        )
        whole, row_max, row_sum = is_whole(segment, TILE), softmax.row_max, reduce_row_sum(softmax)
        if whole:
            to, factor = finish_request(results, segment, own_heads, sink, row_max, row_sum)
            factors.store(factor * BOOST)
            stride = results.stride_head
            words = round_heads(acc, head_factors(factors, acc), gl.bfloat16)
        else:
            row_scale = _common_scale(acc, factors)
            row = finish_segment(
                results, partition, segment, own_heads, row_max, row_sum, row_scale * BOOST
            )
            to, stride = row.to(results.out.dtype), gl.cast(DIM, results.stride_head.dtype)
            words = round_heads(acc, 1 / row_scale, gl.float16)
        store_heads(to + first_head * stride, stride, prevent_hoisting(live_heads), words)
        if fused_merge != 0 and not whole:
            _fused_merge_if_last(
                results, partition, segment, counters, prevent_hoisting(head_tile), BLOCK_H, TILE
            )
        segment = Cursor(
            segment.request + 1, 0 * tiles, segment.window_keys, keys, segment.left - tiles
        )


@gluon.jit
def _common_scale(acc: gl.tuple, exchange: gl.shared_memory_descriptor) -> gl.tensor:
    """Return one scale for all heads' partial results, which saves a reduction for each head.

    The heads weigh the same rows, and float16's range covers what their sums differ by.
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
def _fused_merge_if_last(
    results: Results, partition: Partition, segment: Cursor, counters: gl.tensor,
    head_tile: gl.tensor, BLOCK_H: gl.constexpr, TILE: gl.constexpr,
) -> None:  # fmt: skip
    """Merge a split request's head tile, if this CTA is the last to finish a segment of it."""
    WARPS: gl.constexpr = gl.num_warps()
    AT_ONCE: gl.constexpr = min(BLOCK_H, 2 * WARPS)
    ROWS: gl.constexpr = gl.BlockedLayout(
        [1, 8], [AT_ONCE // WARPS, 32 * WARPS // AT_ONCE], [WARPS, 1], [1, 0]
    )
    first, segments = partitions_of_request(partition, segment, TILE)
    barrier()
    if is_last_to_finish(counters + first * gl.cdiv(results.heads, BLOCK_H) + head_tile, segments):
        dims = gl.arange(0, DIM, gl.SliceLayout(0, ROWS))[None, :]
        for row in range(0, BLOCK_H, AT_ONCE):
            head = head_tile * BLOCK_H + row + gl.arange(0, AT_ONCE, gl.SliceLayout(1, ROWS))
            sink = load_sinks(results, head[:, None])
            merge_segments(
                results, segment.request, partition.balanced, first, segments,
                head[:, None], dims, sink, FUSED_MERGE_CHUNK,
            )  # fmt: skip
