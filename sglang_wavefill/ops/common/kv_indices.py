"""Packs a step's CSR index lists out of an engine's table of each request's slots or pages.

The engine may rewrite its table while a graph still runs, so the layers read this copy.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .dispatch import Binder, Launcher, bind_uncached
from .triton_utils import launch_options, wait_for_previous_kernel

KERNEL_NAMES = ("count_keys", "copy_slots", "expand_pages")
BLOCK = tl.constexpr(2_048)
# Long lists are shared among CTAs, up to about this many in all.
COPYING_CTAS = 1_024
NO_WINDOW = (1 << 31) - 1


def launch_packing(
    req_to_token: Tensor, rows: Tensor, lengths: Tensor, window: int, mapping: Tensor | None,
    indptr: Tensor, indices: Tensor, newest: Tensor, *, drafts: int = 0, compile_only: bool = False,
    binder: Binder = bind_uncached,
) -> tuple[object, object]:  # fmt: skip
    """List the last `window` (or if 0, all) of the slots `req_to_token[rows[r], : lengths[r]]`.

    Each is translated by `mapping`, if there is one. `newest[r]` gets the last of request `r`. Row
    0 is the engine's padding, which gets an empty list, and slot 0 to write to.

    `drafts` more slots follow each length. The list then covers each one's window, and `newest`
    gets them all.
    """
    batch = rows.shape[0]
    max_keys = window + max(drafts - 1, 0) if window else NO_WINDOW
    count, copy = binder(_bind_slots, batch, window or req_to_token.shape[1], drafts, compile_only)
    return count(rows, lengths, indptr, batch, max_keys), copy(
        req_to_token,
        req_to_token.stride(0),
        rows,
        lengths,
        mapping,
        indptr,
        indices,
        indices.shape[0],
        newest,
    )


def _bind_slots(
    batch: int, longest: int, drafts: int, compile_only: bool
) -> tuple[Launcher, Launcher]:
    return counting_launcher(drafts, compile_only), Launcher(
        copy_slots, DRAFTS=drafts, grid=copying_grid(batch, longest), num_warps=8,
        **launch_options(compile_only),
    )  # fmt: skip


def counting_launcher(drafts: int, compile_only: bool) -> Launcher:
    options = launch_options(compile_only)
    return Launcher(count_keys, DRAFTS=drafts, grid=(1,), num_warps=8, **options)


def copying_grid(batch: int, longest: int) -> tuple[int, int]:
    return batch, math.ceil(min(longest / BLOCK.value, COPYING_CTAS / batch))


@triton.jit(do_not_specialize=["rows", "lengths", "batch", "window"])
def count_keys(
    rows: tl.tensor, lengths: tl.tensor, indptr: tl.tensor, batch: tl.tensor, window: tl.tensor,
    DRAFTS: tl.constexpr,
) -> None:  # fmt: skip
    """Write `indptr`, `[batch + 1]`, from the lengths. Without `rows`, padding has length 0."""
    wait_for_previous_kernel()
    total = 0
    tl.store(indptr, 0)
    for first in range(0, batch, BLOCK):
        request = first + tl.arange(0, BLOCK)
        length = tl.load(lengths + request, request < batch, 0).to(tl.int32)
        keys = tl.minimum(length + DRAFTS, window)
        if rows is not None:
            # Padding follows the real requests, so the first is taken for one whatever its row.
            unowned = tl.load(rows + request, request < batch, 0) == 0
            keys = tl.where(unowned & (length <= 1) & (request > 0), 0, keys)
        tl.store(indptr + request + 1, total + tl.cumsum(keys, 0), request < batch)
        total += tl.sum(keys, 0)


@triton.jit(do_not_specialize=["stride_row", "rows", "lengths", "capacity"])
def copy_slots(
    req_to_token: tl.tensor, stride_row: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    mapping: tl.tensor, indptr: tl.tensor, indices: tl.tensor, capacity: tl.tensor,
    newest: tl.tensor, DRAFTS: tl.constexpr,
) -> None:  # fmt: skip
    """Copy each request's slots into `indices`. The grid is (requests, shares of a list)."""
    request, share = tl.program_id(0), tl.program_id(1)
    wait_for_previous_kernel()
    start, stop = tl.load(indptr + request), tl.load(indptr + request + 1)
    row_end = (
        req_to_token
        + tl.load(rows + request).to(tl.int64) * stride_row
        + tl.load(lengths + request)
    )
    row_end += DRAFTS
    NEW: tl.constexpr = DRAFTS if DRAFTS else 1
    if share == 0:
        for new in tl.static_range(NEW):
            slot = _slots_at(row_end + (new - NEW), start < stop, mapping)
            tl.store(newest + request * NEW + new, slot)
    for first in range(start + share * BLOCK, stop, tl.num_programs(1) * BLOCK):
        entries = first + tl.arange(0, BLOCK)
        listed = entries < tl.minimum(stop, capacity)
        tl.store(indices + entries, _slots_at(row_end + (entries - stop), listed, mapping), listed)


@triton.jit
def _slots_at(entries: tl.tensor, listed: tl.tensor, mapping: tl.tensor) -> tl.tensor:
    slots = tl.load(entries, listed, 0)
    if mapping is not None:
        slots = tl.load(mapping + slots, listed, 0)
    return slots


class Paging(NamedTuple):
    """A paged cache's geometry: token `t` is in slot `page * page_stride + t * token_stride`."""

    page_size: int
    page_stride: int
    token_stride: int


def launch_page_packing(
    page_table: Tensor, lengths: Tensor, window: int, paging: Paging, indptr: Tensor,
    indices: Tensor, *, compile_only: bool = False, binder: Binder = bind_uncached,
) -> tuple[object, object]:  # fmt: skip
    """List the slots of the last `window` (or if 0, all) of request `r`'s `lengths[r]` tokens."""
    batch, width = lengths.shape[0], page_table.shape[1]
    count, expand = binder(_bind_pages, batch, window or width * paging.page_size, compile_only)
    return count(None, lengths, indptr, batch, window or NO_WINDOW), expand(
        page_table, page_table.stride(0), width, lengths, *paging, indptr, indices, indices.shape[0]
    )


def _bind_pages(batch: int, longest: int, compile_only: bool) -> tuple[Launcher, Launcher]:
    return counting_launcher(0, compile_only), Launcher(
        expand_pages, grid=copying_grid(batch, longest), num_warps=8, **launch_options(compile_only)
    )


@triton.jit(
    do_not_specialize=[
        "page_table", "stride_row", "width", "lengths", "page_size", "page_stride", "token_stride",
        "capacity",
    ]
)  # fmt: skip
def expand_pages(
    page_table: tl.tensor, stride_row: tl.tensor, width: tl.tensor, lengths: tl.tensor,
    page_size: tl.tensor, page_stride: tl.tensor, token_stride: tl.tensor,
    indptr: tl.tensor, indices: tl.tensor, capacity: tl.tensor,
) -> None:  # fmt: skip
    """Write each listed token's slot into `indices`. The grid is (requests, shares of a list)."""
    request, share = tl.program_id(0), tl.program_id(1)
    wait_for_previous_kernel()
    start, stop = tl.load(indptr + request), tl.load(indptr + request + 1)
    row, length = page_table + request.to(tl.int64) * stride_row, tl.load(lengths + request)
    for first in range(start + share * BLOCK, stop, tl.num_programs(1) * BLOCK):
        entries = first + tl.arange(0, BLOCK)
        listed, position = entries < tl.minimum(stop, capacity), entries - stop + length
        column = position // page_size
        page = tl.load(row + column, listed & (column < width), -1)
        slots = page * page_stride + position % page_size * token_stride
        tl.store(indices + entries, tl.where(page >= 0, slots, -1), listed)
