"""Packs a step's index lists out of an engine's table of each request's pages."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .dispatch import Binder, Launcher, bind_afresh
from .primitives import launch_options, wait_for_previous_kernel
from .token_table import BLOCK, NO_WINDOW, copying_grid, counting_launcher

KERNEL_NAMES = ("expand_pages",)


class Paging(NamedTuple):
    """A page's token `t` is in slot `page * page_stride + t * token_stride`."""

    page_size: int
    page_stride: int
    token_stride: int


def launch_page_packing(
    table: Tensor, lengths: Tensor, window: int, paging: Paging, indptr: Tensor, indices: Tensor,
    *, compile_only: bool = False, binder: Binder = bind_afresh,
) -> tuple[object, object]:  # fmt: skip
    """List the slots of the last `window` (or if 0, all) of request `r`'s `lengths[r]` tokens."""
    batch, width = lengths.shape[0], table.shape[1]
    count, expand = binder(_bind, batch, window or width * paging.page_size, compile_only)
    return count(None, lengths, indptr, batch, window or NO_WINDOW), expand(
        table, table.stride(0), width, lengths, *paging, indptr, indices, indices.shape[0]
    )


def _bind(batch: int, longest: int, compile_only: bool) -> tuple[Launcher, Launcher]:
    return counting_launcher(0, compile_only), Launcher(
        expand_pages, grid=copying_grid(batch, longest), num_warps=8, **launch_options(compile_only)
    )


@triton.jit(
    do_not_specialize=[
        "table", "stride_row", "width", "lengths", "page_size", "page_stride", "token_stride",
        "capacity",
    ]
)  # fmt: skip
def expand_pages(
    table: tl.tensor, stride_row: tl.tensor, width: tl.tensor, lengths: tl.tensor,
    page_size: tl.tensor, page_stride: tl.tensor, token_stride: tl.tensor,
    indptr: tl.tensor, indices: tl.tensor, capacity: tl.tensor,
) -> None:  # fmt: skip
    request, share = tl.program_id(0), tl.program_id(1)
    wait_for_previous_kernel()
    start, stop = tl.load(indptr + request), tl.load(indptr + request + 1)
    row, length = table + request.to(tl.int64) * stride_row, tl.load(lengths + request)
    for first in range(start + share * BLOCK, stop, tl.num_programs(1) * BLOCK):
        entries = first + tl.arange(0, BLOCK)
        listed, position = entries < tl.minimum(stop, capacity), entries - stop + length
        column = position // page_size
        page = tl.load(row + column, listed & (column < width), -1)
        slots = page * page_stride + position % page_size * token_stride
        tl.store(indices + entries, tl.where(page >= 0, slots, -1), listed)
