"""Asynchronous copies of listed rows from the paged caches into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ...fragments import FLAT, copy_async
from ..schedule import TILE, count_tiles, tile_entries, tile_pool
from ..v4_layout import DIM, FOOTER_BYTES, FP8_DIM, ROPE_DIM, locate

# Tiles in flight. A third costs 21 KB of shared memory and is slower on an H100.
STAGES = gl.constexpr(2)


@gluon.jit
def allocate_stages() -> gl.tuple:
    ROWS: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    FOOTERS: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 1, [1, 0])
    fp8_pairs = gl.allocate_shared_memory(gl.int16, [STAGES, TILE, DIM // 2], ROWS)
    rope = gl.allocate_shared_memory(gl.bfloat16, [STAGES, TILE, ROPE_DIM], ROWS)
    exponents = gl.allocate_shared_memory(gl.uint8, [STAGES, TILE, FOOTER_BYTES], FOOTERS)
    has_key = gl.allocate_shared_memory(gl.int32, [STAGES, TILE], FLAT)
    successors = gl.allocate_shared_memory(gl.int32, [STAGES, TILE], FLAT)
    return fp8_pairs, rope, exponents, has_key, successors


@gluon.jit
def start_copy(
    stages: gl.tuple, stage: gl.tensor, slots: gl.tensor, tile: gl.tensor, end: gl.tensor,
    lists: gl.tuple, window: gl.tuple, extra: gl.tuple,
) -> None:  # fmt: skip
    """Gather a tile into a stage. Rows without a key are zero-filled, never read.

    The slots of the stage's next tile travel with it. An ordinary load of them would queue
    behind these copies, and stall the loop for as long as they take.
    """
    fp8_pairs, rope, exponents, has_key, successors = stages
    COLUMN: gl.constexpr = gl.SliceLayout(0, slots.type.layout.parent)
    rows, footers, live = locate(slots, tile_pool(tile < count_tiles(lists[1]), window, extra))
    has_key.index(stage).store(live.to(gl.int32))
    # Hinted after the new axis is added: Triton 3.9 forgets a hint from before, and copies 8 bytes.
    rows = gl.multiple_of(rows[:, None], [16, 16])
    footers, live = gl.multiple_of(footers[:, None], [8, 8]), live[:, None]

    pairs = gl.arange(0, DIM // 2, COLUMN)[None, :]
    source = rows.to(gl.pointer_type(gl.int16)) + pairs
    copy_async(fp8_pairs.index(stage), source, live & (pairs < FP8_DIM // 2), cache_modifier=".cg")
    source = (rows + FP8_DIM).to(gl.pointer_type(gl.bfloat16))
    source += gl.arange(0, ROPE_DIM, COLUMN)[None, :]
    copy_async(rope.index(stage), source, live, cache_modifier=".cg")
    copy_async(exponents.index(stage), footers + gl.arange(0, FOOTER_BYTES, COLUMN)[None, :], live)

    lanes = gl.arange(0, TILE, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    entries, listed = tile_entries(lists, tile + STAGES, end, lanes)
    copy_async(successors.index(stage), entries, listed)
    async_copy.commit_group()
