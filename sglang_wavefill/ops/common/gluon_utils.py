"""Small functions that the Gluon kernels share, and the names that differ between Tritons."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# In each pair, Triton 3.9 has only the first name, and 3.6 only the second.
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_SHARED = gl.shared_memory_descriptor
reinterpret = getattr(_SHARED, "reinterpret", None) or _SHARED._reinterpret


@gluon.jit
def axis(N: gl.constexpr, dim: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Return `arange(N)` along dimension `dim` of a 3-D layout, with size 1 along the other two."""
    if dim == 0:
        return gl.arange(0, N, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    elif dim == 1:
        return gl.arange(0, N, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    else:
        return gl.arange(0, N, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]


@gluon.jit
def transpose_blocks(fragment: gl.tensor) -> gl.tensor:
    """Transpose each 8 x 8 block of 16-bit values across the warp."""
    return gl.inline_asm_elementwise(
        "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;",
        "=r,r", [fragment], fragment.dtype, is_pure=True, pack=2,
    )  # fmt: skip


@gluon.jit
def own_warp() -> gl.tensor:
    """Return the warp's index as a scalar, Gluon's only way to give each warp its own operand."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 5; shfl.sync.idx.b32 $0, t, 0, 31, -1; }",
        "=r", [], gl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@gluon.jit
def prevent_hoisting(value: gl.tensor) -> gl.tensor:
    """Return an int32 unchanged, but opaque, so that what is derived from it stays in its loop.

    Hoisted out of the loop, those values would spill registers.
    """
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [gl.to_tensor(value)], gl.int32, False, 1
    )
