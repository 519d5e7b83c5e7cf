"""What the copy warps pass to the others in shared memory: a ring of tiles, and the queries.

The attending warps load nothing else as they go, since it would queue behind the copies.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mbarrier

from sglang_wavefill.ops.common.gluon_utils import FLAT
from sglang_wavefill.ops.sparse import config
from sglang_wavefill.ops.sparse.dsa_layout import SCALES
from sglang_wavefill.ops.sparse.v4_layout import DIM, FOOTER_BYTES, ROPE_DIM

COPY_WARPS = gl.constexpr(config.COPY_WARPS)
ROWS = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
# As `wgmma` reads rows of 64 values or more, and of 32.
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
HALF_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(64, 16))


class Handover(NamedTuple):
    """Two barriers for each stage of a buffer."""

    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


class Turn(NamedTuple):
    stage: gl.tensor
    lap: gl.tensor
    """0 or 1."""


class Ring(NamedTuple):
    """Each buffer is `[stage, row, ...]`. Rows stay packed."""

    words: gl.shared_memory_descriptor
    """Each is a pair of FP8 values, or one bf16 value."""
    rope: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    """V4's exponents, or DSA's factors."""
    has_key: gl.shared_memory_descriptor
    handover: Handover


class Request(NamedTuple):
    """One stage, for each piece in turn."""

    queries: gl.shared_memory_descriptor
    rope_queries: gl.shared_memory_descriptor
    """DSA's alone: `[slice of the dimensions and head, dim]`."""
    keys: gl.shared_memory_descriptor
    """Their count."""
    handover: Handover


@gluon.jit
def allocate_ring(STAGES: gl.constexpr, TILE: gl.constexpr, LAYOUT: gl.constexpr) -> Ring:
    WORDS: gl.constexpr = DIM if LAYOUT == "dsa_bf16" else DIM // 2
    SCALE: gl.constexpr = gl.uint8 if LAYOUT == "v4" else gl.float32
    COUNT: gl.constexpr = FOOTER_BYTES if LAYOUT == "v4" else SCALES
    FOOTERS: gl.constexpr = gl.SwizzledSharedLayout(COUNT, 1, 1, [1, 0])
    return Ring(
        gl.allocate_shared_memory(gl.int16, [STAGES, TILE, WORDS], ROWS),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, TILE, ROPE_DIM], ROWS),
        gl.allocate_shared_memory(SCALE, [STAGES, TILE, COUNT], FOOTERS),
        gl.allocate_shared_memory(gl.int32, [STAGES, TILE], FLAT),
        _allocate_handover(STAGES),
    )


@gluon.jit
def allocate_request(BLOCK_H: gl.constexpr, WGMMA: gl.constexpr, LAYOUT: gl.constexpr) -> Request:
    queries = gl.allocate_shared_memory(gl.bfloat16, [BLOCK_H, DIM], SWIZZLED if WGMMA else ROWS)
    if LAYOUT == "v4":
        rope = queries  # Never used.
    elif WGMMA:
        rope = gl.allocate_shared_memory(gl.bfloat16, [2 * BLOCK_H, ROPE_DIM // 2], HALF_SWIZZLED)
    else:
        rope = gl.allocate_shared_memory(gl.bfloat16, [BLOCK_H, ROPE_DIM], ROWS)
    keys = gl.allocate_shared_memory(gl.int32, [1], FLAT)
    return Request(queries, rope, keys, _allocate_handover(1))


@gluon.jit
def _allocate_handover(STAGES: gl.constexpr) -> Handover:
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=1)
    return Handover(filled, emptied)


@gluon.jit
def first_turn() -> Turn:
    return Turn(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def wait_until_empty(handover: Handover, turn: Turn) -> None:
    mbarrier.wait(handover.emptied.index(turn.stage), turn.lap ^ 1)


@gluon.jit
def hand_over(handover: Handover, turn: Turn) -> Turn:
    """The stage is filled once each copy thread's copies have landed."""
    async_copy.mbarrier_arrive(handover.filled.index(turn.stage))
    mbarrier.arrive(handover.filled.index(turn.stage))
    return _next_turn(handover, turn)


@gluon.jit
def wait_until_filled(handover: Handover, turn: Turn) -> None:
    mbarrier.wait(handover.filled.index(turn.stage), turn.lap)


@gluon.jit
def hand_back(handover: Handover, turn: Turn) -> Turn:
    """The compiler puts a barrier among the attending warps before this."""
    mbarrier.arrive(handover.emptied.index(turn.stage))
    return _next_turn(handover, turn)


@gluon.jit
def _next_turn(handover: Handover, turn: Turn) -> Turn:
    wraps = turn.stage == handover.filled.shape[0] - 1
    return Turn(gl.where(wraps, 0, turn.stage + 1), turn.lap ^ wraps.to(gl.int32))
