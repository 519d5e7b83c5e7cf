"""Small pieces that every Gluon kernel shares."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Triton 3.6 has only the long name, and 3.9 only the short one.
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def axis(N: gl.constexpr, dim: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """0..N along one dimension of a 3-D layout."""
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
