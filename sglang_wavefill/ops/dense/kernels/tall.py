"""Dense decode in Gluon for head tiles of 32 or 64 queries: many heads, drafts or requests.

Producer warps copy keys and queries into shared memory, and consumer warps attend to them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_wavefill.ops.common.barriers import allocate_barriers
from sglang_wavefill.ops.common.gluon_utils import FLAT
from sglang_wavefill.ops.common.triton_utils import row_starts
from sglang_wavefill.ops.dense import config

from .common import UNSPECIALISED, current_scales, head_tile, weight_boost
from .items import start_work
from .tall_buffers import QueryBuffer, Tiles, allocate_rows
from .tall_consumer import consume
from .tall_producer import COPY_WARPS, produce
from .tall_swapped import consume_swapped

COPY_REGISTERS = gl.constexpr(config.COPY_REGISTERS)


@gluon.jit(do_not_specialize=UNSPECIALISED)
def dense_tall(
    q: gl.tuple, q_rope: gl.tuple, k: gl.tuple, v_or_rope: gl.tuple, slots: gl.tensor,
    indptr: gl.tensor, indices: gl.tensor, schedule: gl.tensor,
    sinks: gl.tensor, out: gl.tuple, lse: gl.tensor, scratch: gl.tuple,
    scale: gl.tensor, cap: gl.tensor, v_scale: gl.tensor, live_scales: gl.tuple, window: gl.tensor,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr,
    DIM: gl.constexpr, V_OR_ROPE_DIM: gl.constexpr, SCRATCH_ROWS: gl.constexpr,
    BLOCK_H: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
    WGMMA: gl.constexpr, SWAPPED: gl.constexpr, STEPS: gl.constexpr,
) -> None:  # fmt: skip
    """Attend to one partition with one head tile. The grid is (head tiles, partitions).

    A whole request goes to `out`, and to `lse` unless that is None. Other segments go to `scratch`.
    """
    # The swapped consumer reads FP8 as 16-bit words.
    ELEMENT: gl.constexpr = gl.int16 if SWAPPED else k[0].dtype.element_ty
    PACKED: gl.constexpr = 2 if SWAPPED else 1
    DTYPE: gl.constexpr = q[0].dtype.element_ty
    MLA: gl.constexpr = q_rope is not None
    tiles = Tiles(
        allocate_rows(ELEMENT, TILE, DIM // PACKED, STAGES),
        allocate_rows(ELEMENT, TILE, V_OR_ROPE_DIM // PACKED, STAGES),
        gl.allocate_shared_memory(gl.int32, [STAGES, TILE], FLAT),
        allocate_barriers(STAGES),
    )
    queries = allocate_rows(DTYPE, BLOCK_H, PACKED * tiles.k.shape[2])
    q_buffer = QueryBuffer(
        queries,
        allocate_rows(DTYPE, BLOCK_H, V_OR_ROPE_DIM) if MLA else queries,
        gl.allocate_shared_memory(gl.int32, [BLOCK_H], FLAT),
        gl.allocate_shared_memory(gl.int32, [4], FLAT),
        allocate_barriers(1),
    )
    tile = head_tile(gl.program_id(0), GROUP, TOKENS, BLOCK_H)
    work = start_work(schedule, STEPS)
    if work.first >= work.end:
        return

    # The swapped consumer's sums of weights include their boost.
    v_scale /= 1 if SWAPPED else weight_boost(DTYPE)
    scale, v_scale = current_scales(scale, v_scale, live_scales)
    results, softmax = (sinks, out, lse, scratch, v_scale), (scale, cap, window)
    lists, sources = (schedule, indptr, indices, slots), (q, q_rope if MLA else q)
    caches = (row_starts(k, 0, tile[0]), k[1]), (row_starts(v_or_rope, 0, tile[0]), v_or_rope[1])
    V_DIM: gl.constexpr = DIM if MLA else V_OR_ROPE_DIM
    shared = tiles, q_buffer, work, tile
    CACHE: gl.constexpr = k[0].dtype.element_ty
    gl.warp_specialize(
        [
            (
                _consume,
                (
                    shared, softmax, results, HEADS, GROUP, TOKENS, V_DIM, SCRATCH_ROWS,
                    CACHE, MLA, WGMMA, SWAPPED,
                ),
            ),
            (produce, (shared, lists, caches, sources, GROUP, TOKENS, DIM, V_OR_ROPE_DIM, MLA)),
        ],
        [COPY_WARPS], [COPY_REGISTERS],
    )  # fmt: skip


@gluon.jit
def _consume(
    shared: gl.tuple, softmax: gl.tuple, results: gl.tuple,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr, V_DIM: gl.constexpr,
    SCRATCH_ROWS: gl.constexpr, CACHE: gl.constexpr, MLA: gl.constexpr, WGMMA: gl.constexpr,
    SWAPPED: gl.constexpr,
) -> None:  # fmt: skip
    if SWAPPED:
        consume_swapped(
            shared, softmax, results, HEADS, GROUP, TOKENS, V_DIM, SCRATCH_ROWS, CACHE, WGMMA
        )
    else:
        consume(shared, softmax, results, HEADS, GROUP, TOKENS, V_DIM, SCRATCH_ROWS, MLA, WGMMA)
