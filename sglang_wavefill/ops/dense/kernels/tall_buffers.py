"""The tall kernel's buffers in shared memory, and the matrix products that read them."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from sglang_wavefill.ops.common.barriers import Barriers
from sglang_wavefill.ops.common.gluon_utils import barrier, prevent_hoisting, reinterpret
from sglang_wavefill.ops.dense import config

padded = gluon.constexpr_function(config.tall_width)


class Tiles(NamedTuple):
    """The stages of keys. Each buffer is `[stage, key, ...]`."""

    k: gl.shared_memory_descriptor
    v_or_rope: gl.shared_memory_descriptor
    slots: gl.shared_memory_descriptor
    """-1 where there is no key."""
    barriers: Barriers


class QueryBuffer(NamedTuple):
    """A single stage, which holds all else that the consumers need of each segment in turn."""

    q: gl.shared_memory_descriptor
    q_rope: gl.shared_memory_descriptor
    rows: gl.shared_memory_descriptor
    """Each lane's row of results."""
    scalars: gl.shared_memory_descriptor
    """The segment's keys, the keys up to its list's end, and whether it is whole."""
    barriers: Barriers


@gluon.constexpr_function
def _swizzled(dtype: gl.dtype, width: int) -> gl.NVMMASharedLayout:
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(width * bits // 8, 128), bits)


@gluon.constexpr_function
def mma_layout(rows: int, columns: int, warps: int, wgmma: bool) -> gl.NVMMADistributedLayout:
    down = min(rows // 16, warps)
    across = warps // down
    if wgmma:
        return gl.NVMMADistributedLayout([3, 0], [down, across], [16, columns // across, 16])
    return gl.NVMMADistributedLayout([2, 0], [down, across], [16, 8])


@gluon.jit
def allocate_rows(
    DTYPE: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr, STAGES: gl.constexpr = None
) -> gl.shared_memory_descriptor:
    """Allocate `[row, dim]`, or stages of that, with the dimensions padded."""
    LAYOUT: gl.constexpr = _swizzled(DTYPE, padded(DIM))
    if STAGES is None:
        return gl.allocate_shared_memory(DTYPE, [ROWS, padded(DIM)], LAYOUT)
    else:
        return gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, padded(DIM)], LAYOUT)


@gluon.jit
def read_scalars(scalars: gl.shared_memory_descriptor) -> gl.tuple:
    IN_EVERY_THREAD: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    values, which = scalars.load(IN_EVERY_THREAD), gl.arange(0, 4, IN_EVERY_THREAD)
    keys, list_end = gl.sum(values * (which == 0), 0), gl.sum(values * (which == 1), 0)
    return keys, list_end, gl.sum(values * (which == 2), 0) != 0


@gluon.jit
def unhoisted(rows: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Return the same buffer. Its many addresses would otherwise be kept in registers."""
    SHAPE: gl.constexpr = [1, rows.shape[0], rows.shape[1]]
    return reinterpret(rows, rows.dtype, SHAPE, rows.layout).index(prevent_hoisting(0))


@gluon.jit
def fence(WGMMA: gl.constexpr) -> None:
    """Let `wgmma` see what ordinary stores and copies have written to shared memory."""
    if WGMMA:
        fence_async_shared()


@gluon.jit
def in_shared_memory(values: gl.tensor) -> gl.shared_memory_descriptor:
    """Store a product's operand in a buffer of its own. Other warps see it after `publish`."""
    LAYOUT: gl.constexpr = _swizzled(values.dtype, values.shape[1])
    return gl.allocate_shared_memory(values.dtype, values.shape, LAYOUT, values)


@gluon.jit
def publish(WGMMA: gl.constexpr) -> None:
    """Let every warp's products see what each has stored in shared memory."""
    fence(WGMMA)
    barrier()


@gluon.jit
def product(
    left: gl.tensor, right: gl.shared_memory_descriptor, acc: gl.tensor, WGMMA: gl.constexpr
) -> gl.tensor:
    """Return `acc + left · right`. `left` is in registers or in shared memory."""
    MMA: gl.constexpr = acc.type.layout
    if WGMMA:
        return warpgroup_mma(left, right, acc)
    else:
        if isinstance(left, gl.shared_memory_descriptor):
            operand = left.load(gl.DotOperandLayout(0, MMA, 2))
        else:
            operand = left
        return mma_v2(operand, right.load(gl.DotOperandLayout(1, MMA, 2)), acc)
