"""Lays a batch's index lists end to end and cuts them into equal parts, once per step.

A part is the work of one CTA for each head tile. It holds *pieces* of one or more requests. Only
its first and last piece can be less than a whole request, so two rows of scratch are enough for it.

    entries   |---- request 0 ----|- 1 -|------------ request 2 ------------|
    parts     |     0      |      1      |      2      |      3      |   4  |
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from sglang_wavefill.planner import plan
from sglang_wavefill.planner.plan import SchedulerConfig

from .dispatch import Binder, Launcher, bind_afresh
from .triton_utils import launch_options, wait_for_previous_kernel

# The table has a row for each part: its entries, the requests that they belong to, the first and
# last parts that hold a piece of its first request, and the count of all entries. After the rows
# is the kernel's workspace.
BEGIN, END, FIRST_REQUEST, END_REQUEST, FIRST_PART, LAST_PART, ENTRIES = map(tl.constexpr, range(7))
COLUMNS = tl.constexpr(8)
MAX_PARTS = tl.constexpr(plan.MAX_PARTS)


def table_size(batch: int) -> int:
    return int(MAX_PARTS.value * COLUMNS.value + batch)


def launch_schedule(
    indptr: Tensor, entries: int, table: Tensor, config: SchedulerConfig, *,
    compile_only: bool = False, binder: Binder = bind_afresh,
) -> CompiledKernel:  # fmt: skip
    """Fill the int32 `table` for the lists that `indptr` marks among so many `entries`."""
    batch = indptr.shape[0] - 1
    if table.shape[0] < table_size(batch) or config.partitions > MAX_PARTS.value:
        raise ValueError(
            f"the table is too small for {config.partitions} parts of {batch} requests"
        )
    return binder(_bind, compile_only)(
        indptr, table, batch, batch.bit_length(), entries,
        config.partitions, config.min_keys, config.change_keys,
    )  # fmt: skip


def _bind(compile_only: bool) -> Launcher:
    return Launcher(cut_into_parts, grid=(1,), num_warps=8, **launch_options(compile_only))


@triton.jit(
    do_not_specialize=[
        "indptr", "batch", "batch_bits", "entries", "parts", "least_keys", "change_keys",
    ]
)  # fmt: skip
def cut_into_parts(
    indptr: tl.tensor, table: tl.tensor, batch: tl.tensor, batch_bits: tl.tensor,
    entries: tl.tensor, parts: tl.tensor, least_keys: tl.tensor, change_keys: tl.tensor,
) -> None:  # fmt: skip
    """Lays the keys on a line, with a gap between requests, and cuts the line evenly.

    The gap charges a part for each change of request. It also draws to a request's end any cut
    that falls near it. Equal lengths need neither, and get no gaps.
    """
    origins, lanes = table + MAX_PARTS * COLUMNS, tl.arange(0, MAX_PARTS)
    wait_for_previous_kernel()

    keys, live_requests, longest = 0, 0, 0
    for first in range(0, batch, MAX_PARTS):
        _, length = _list_of(indptr, first + lanes, batch, entries)
        keys, longest = keys + tl.sum(length, 0), tl.maximum(longest, tl.max(length, 0))
        live_requests += tl.sum((length > 0).to(tl.int32), 0)
    gap = tl.where(tl.cast(longest, tl.int64) * live_requests == keys, 0, change_keys)

    total = 0
    for first in range(0, batch, MAX_PARTS):
        _, length = _list_of(indptr, first + lanes, batch, entries)
        span = tl.where(length > 0, length + gap, 0)
        origin = total + tl.cumsum(span, 0) - span + gap // 2
        tl.store(origins + first + lanes, origin, first + lanes < batch)
        total += tl.sum(span, 0)
    tl.debug_barrier()

    wanted = tl.maximum(tl.cdiv(total, least_keys), live_requests)
    used = _parts_to_use(parts, wanted, live_requests)
    low, high = _cut(lanes, total, used), _cut(lanes + 1, total, used)
    head, tail = tl.zeros_like(lanes), tl.zeros_like(lanes)
    for bit in range(batch_bits):
        step = 1 << (batch_bits - 1 - bit)
        head = _advance(origins, batch, head, step, low + gap)
        tail = _advance(origins, batch, tail, step, high - 1)
    head_start, head_length = _list_of(indptr, head, batch, entries)
    tail_start, tail_length = _list_of(indptr, tail, batch, entries)
    head_origin, tail_origin = tl.load(origins + head), tl.load(origins + tail)

    begin = head_start + tl.minimum(tl.maximum(low - head_origin, 0), head_length)
    end = tail_start + tl.minimum(tl.maximum(high - tail_origin, 0), tail_length)
    row = (begin, end, head, tail + 1, _part_of(head_origin, total, used))
    row += (_part_of(head_origin + head_length - 1, total, used),)
    for column in tl.static_range(len(row)):
        value = tl.where(begin < end, row[column], 0)
        tl.store(table + lanes * COLUMNS + column, value)
    tl.store(table + lanes * COLUMNS + ENTRIES, entries)


@triton.jit
def _list_of(
    indptr: tl.tensor, request: tl.tensor, batch: tl.tensor, entries: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Its first entry and its length."""
    start, stop = list_bounds(indptr, tl.minimum(request, batch - 1), entries)
    return start, tl.where(request < batch, tl.maximum(stop - start, 0), 0)


@triton.jit
def list_bounds(indptr: tl.tensor, request: tl.tensor, entries: tl.tensor) -> tuple[tl.tensor, ...]:
    start, stop = tl.load(indptr + request), tl.load(indptr + request + 1)
    return _within(start, entries), _within(stop, entries)


@triton.jit
def _within(bound: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """As in a Python slice, a list ends where the indices do."""
    return tl.minimum(tl.maximum(bound, 0), entries).to(tl.int32)


@triton.jit
def _parts_to_use(parts: tl.tensor, wanted: tl.tensor, requests: tl.tensor) -> tl.tensor:
    """A multiple of the requests if that idles few, so that even lengths are cut at their ends."""
    used = tl.maximum(tl.minimum(parts, wanted), 1)
    aligned = used - used % tl.maximum(requests, 1)
    return tl.where(aligned * 10 >= used * 9, aligned, used)


@triton.jit
def _cut(part: tl.tensor, total: tl.tensor, used: tl.tensor) -> tl.tensor:
    return (tl.minimum(part, used).to(tl.int64) * total // used).to(tl.int32)


@triton.jit
def _part_of(point: tl.tensor, total: tl.tensor, used: tl.tensor) -> tl.tensor:
    """The inverse of `_cut`."""
    part = ((point + 1).to(tl.int64) * used - 1) // tl.maximum(total, 1)
    return tl.minimum(tl.maximum(part, 0), used - 1).to(tl.int32)


@triton.jit
def _advance(
    origins: tl.tensor, batch: tl.tensor, request: tl.tensor, step: tl.tensor, point: tl.tensor
) -> tl.tensor:
    """One step of a binary search for the last request that starts at or before `point`."""
    exists = request + step < batch
    starts_by = tl.load(origins + request + step, exists, 0) <= point
    return tl.where(exists & starts_by, request + step, request)


@triton.jit
def read_part(table: tl.tensor, part: tl.tensor) -> tuple[tl.tensor, ...]:
    row = table + part * COLUMNS
    span = tl.load(row + BEGIN), tl.load(row + END), tl.load(row + ENTRIES)
    return span, tl.load(row + FIRST_REQUEST), tl.load(row + END_REQUEST)


@triton.jit
def piece_of(start: tl.tensor, stop: tl.tensor, span: tl.tuple) -> tuple[tl.tensor, ...]:
    """A request's entries within a part, whether they include its first, and whether all."""
    begin, end, entries = span
    start, stop = _within(start, entries), _within(stop, entries)
    opens = start >= begin
    return tl.maximum(start, begin), tl.minimum(stop, end), opens, opens & (stop <= end)


@triton.jit
def scratch_row(part: tl.tensor, opens_request: tl.tensor) -> tl.tensor:
    return 2 * part + tl.cast(opens_request, tl.int32)


@triton.jit
def statistics_index(row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A head's are together, as the merge reads them. Parts are the grid's second axis."""
    return head * (2 * tl.num_programs(1)) + row
