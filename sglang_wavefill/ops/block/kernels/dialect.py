"""Gluon, or under Triton's interpreter a stand-in for it that ignores layouts.

A layout says which thread holds a value, and never what the value is. So the kernels of this folder
need no portable twins: a CPU runs the very source that a GPU does.
"""

from typing import Any

import triton
import triton.language as tl

from sglang_wavefill.ops.common.triton_utils import INTERPRETED

__all__ = ["axis", "gl", "jit", "mma_v2", "own_warp", "sum_over_warps"]


class _WithoutLayouts:
    """The names that we use from Gluon's language, given by Triton's."""

    def __getattr__(self, name: str) -> Any:
        return (lambda *_: None) if name.endswith("Layout") else getattr(tl, name)

    def arange(self, start: int, end: int, layout: None) -> tl.tensor:
        return tl.arange(start, end)

    def zeros(self, shape: list[int], dtype: tl.dtype, layout: None) -> tl.tensor:
        return tl.full(shape, 0, dtype)

    def convert_layout(self, values: tl.tensor, layout: None) -> tl.tensor:
        return values


if not INTERPRETED:
    from triton.experimental.gluon import jit
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.ampere import mma_v2

    from sglang_wavefill.ops.common.gluon_utils import axis, own_warp
else:
    gl, jit = _WithoutLayouts(), triton.jit

    def axis(size: int, dim: int, layout: None) -> tl.tensor:
        return tl.arange(0, size).reshape([size if each == dim else 1 for each in range(3)])

    def own_warp() -> int:
        return 0

    def mma_v2(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc)  # Its dot misreads bf16.


@jit
def sum_over_warps(partials: tl.tensor) -> tl.tuple:
    """Sum `[warp, output, row]` over the warps. Returns the sums, their outputs and their rows.

    One thread adds all of an element's terms, always in the same order.
    """
    WARPS: tl.constexpr = partials.shape[0]
    TERMS: tl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, 2], [1, 1, WARPS], [1, 2, 0])
    SUMS: tl.constexpr = gl.SliceLayout(0, TERMS)
    sums = gl.sum(gl.convert_layout(partials, TERMS), 0)
    output = gl.arange(0, sums.shape[0], gl.SliceLayout(1, SUMS))
    return sums, output[:, None], gl.arange(0, sums.shape[1], gl.SliceLayout(0, SUMS))[None, :]
