"""The balanced scheduler, which splits a batch's keys into equal partitions once a step.

The requests' index lists are laid end to end. A *partition* is an equal run of those entries, and
is the work of one CTA for each head tile. A *segment* is what a partition holds of one request.
Only its first and last segment can be less than a whole request, so it needs two rows of scratch.

    entries     |---- request 0 ----|- 1 -|------------ request 2 ------------|
    partitions  |     0      |      1      |      2      |      3      |   4  |
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from sglang_wavefill.planner import plan
from sglang_wavefill.planner.plan import SchedulerConfig

from .dispatch import Binder, Launcher, bind_uncached
from .triton_utils import launch_options, wait_for_previous_kernel

# The schedule has a row for each partition: its entries, the requests that they belong to, the
# first and last partitions that hold a segment of its first request, and the count of all entries.
# After the rows is the kernel's workspace.
BEGIN, END, FIRST_REQUEST, END_REQUEST = map(tl.constexpr, range(4))
FIRST_PARTITION, LAST_PARTITION, ENTRIES = map(tl.constexpr, range(4, 7))
COLUMNS = tl.constexpr(8)
MAX_PARTITIONS = tl.constexpr(plan.MAX_PARTITIONS)


def schedule_size(batch: int) -> int:
    """Return the number of int32 elements in the schedule of `batch` requests."""
    return int(MAX_PARTITIONS.value * COLUMNS.value) + batch


def launch_schedule(
    indptr: Tensor, entries: int, schedule: Tensor, config: SchedulerConfig, *,
    compile_only: bool = False, binder: Binder = bind_uncached,
) -> CompiledKernel:  # fmt: skip
    """Fill the int32 `schedule` for the lists that `indptr`, `[batch + 1]`, marks in `entries`."""
    batch = indptr.shape[0] - 1
    if schedule.shape[0] < schedule_size(batch) or config.partitions > MAX_PARTITIONS.value:
        raise ValueError(
            f"the table is too small for {config.partitions} parts of {batch} requests"
        )
    return binder(_bind, compile_only)(
        indptr, schedule, batch, batch.bit_length(), entries,
        config.partitions, config.min_keys, config.change_keys,
    )  # fmt: skip


def _bind(compile_only: bool) -> Launcher:
    return Launcher(schedule_partitions, grid=(1,), num_warps=8, **launch_options(compile_only))


@triton.jit(
    do_not_specialize=[
        "indptr", "batch", "batch_bits", "entries", "partitions", "min_keys", "change_keys",
    ]
)  # fmt: skip
def schedule_partitions(
    indptr: tl.tensor, schedule: tl.tensor, batch: tl.tensor, batch_bits: tl.tensor,
    entries: tl.tensor, partitions: tl.tensor, min_keys: tl.tensor, change_keys: tl.tensor,
) -> None:  # fmt: skip
    """Write each partition's row of the schedule, in one CTA."""
    # An attention kernel that starts beside this CTA leaves its SM empty and doubles up on another.
    # With one CTA for each SM, as MLA has, that layer then takes 1.6 times as long.
    wait_for_previous_kernel(START_NEXT=False)
    cut_line(indptr, schedule, batch, batch_bits, entries, partitions, min_keys, change_keys)


@triton.jit
def cut_line(
    indptr: tl.tensor, schedule: tl.tensor, batch: tl.tensor, batch_bits: tl.tensor,
    entries: tl.tensor, partitions: tl.tensor, min_keys: tl.tensor, change_keys: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Fill the schedule, and return the line's length and the count of partitions that have work.

    The keys are laid on a line, with a gap of `change_keys` between requests, and the line is split
    evenly. The gap charges a partition for each change of request. It also draws to a request's end
    any boundary that falls near it. Equal lengths need neither, and get no gaps.
    """
    origins, lanes = schedule + MAX_PARTITIONS * COLUMNS, tl.arange(0, MAX_PARTITIONS)
    keys, live_requests, longest = 0, 0, 0
    for first in range(0, batch, MAX_PARTITIONS):
        _, length = _list_of(indptr, first + lanes, batch, entries)
        keys, longest = keys + tl.sum(length, 0), tl.maximum(longest, tl.max(length, 0))
        live_requests += tl.sum((length > 0).to(tl.int32), 0)
    gap = tl.where(tl.cast(longest, tl.int64) * live_requests == keys, 0, change_keys)

    total = 0
    for first in range(0, batch, MAX_PARTITIONS):
        _, length = _list_of(indptr, first + lanes, batch, entries)
        span = tl.where(length > 0, length + gap, 0)
        origin = total + tl.cumsum(span, 0) - span + gap // 2
        tl.store(origins + first + lanes, origin, first + lanes < batch)
        total += tl.sum(span, 0)
    tl.debug_barrier()

    wanted = tl.maximum(tl.cdiv(total, min_keys), live_requests)
    used = _partitions_to_use(partitions, wanted, live_requests)
    low, high = _partition_start(lanes, total, used), _partition_start(lanes + 1, total, used)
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
    row = (begin, end, head, tail + 1, partition_of(head_origin, total, used))
    row += (partition_of(head_origin + head_length - 1, total, used),)
    for column in tl.static_range(len(row)):
        value = tl.where(begin < end, row[column], 0)
        tl.store(schedule + lanes * COLUMNS + column, value)
    tl.store(schedule + lanes * COLUMNS + ENTRIES, entries)
    return total, used


@triton.jit
def _list_of(
    indptr: tl.tensor, request: tl.tensor, batch: tl.tensor, entries: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return a request's first entry and its length, which is 0 beyond the batch."""
    start, stop = list_bounds(indptr, tl.minimum(request, batch - 1), entries)
    return start, tl.where(request < batch, tl.maximum(stop - start, 0), 0)


@triton.jit
def list_bounds(indptr: tl.tensor, request: tl.tensor, entries: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return where a request's list starts and stops, both clamped to `entries`."""
    start, stop = tl.load(indptr + request), tl.load(indptr + request + 1)
    return _within(start, entries), _within(stop, entries)


@triton.jit
def _within(bound: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """Clamp a bound to `0..entries`, so that a list ends where the indices do, like a slice."""
    return tl.minimum(tl.maximum(bound, 0), entries).to(tl.int32)


@triton.jit
def _partitions_to_use(partitions: tl.tensor, wanted: tl.tensor, requests: tl.tensor) -> tl.tensor:
    """Return how many partitions get work.

    It is a multiple of the requests if that idles few, so that equal lengths split at their ends.
    """
    used = tl.maximum(tl.minimum(partitions, wanted), 1)
    aligned = used - used % tl.maximum(requests, 1)
    return tl.where(aligned * 10 >= used * 9, aligned, used)


@triton.jit
def _partition_start(partition: tl.tensor, total: tl.tensor, used: tl.tensor) -> tl.tensor:
    """Return the point at which a partition starts, on a line of `total` keys and gaps."""
    return (tl.minimum(partition, used).to(tl.int64) * total // used).to(tl.int32)


@triton.jit
def partition_of(point: tl.tensor, total: tl.tensor, used: tl.tensor) -> tl.tensor:
    """Return the partition that holds a point of the line: the inverse of `_partition_start`."""
    partition = ((point + 1).to(tl.int64) * used - 1) // tl.maximum(total, 1)
    return tl.minimum(tl.maximum(partition, 0), used - 1).to(tl.int32)


@triton.jit
def _advance(
    origins: tl.tensor, batch: tl.tensor, request: tl.tensor, step: tl.tensor, point: tl.tensor
) -> tl.tensor:
    """Take one step of a binary search for the last request that starts at or before `point`."""
    exists = request + step < batch
    starts_by = tl.load(origins + request + step, exists, 0) <= point
    return tl.where(exists & starts_by, request + step, request)


@triton.jit
def read_partition(schedule: tl.tensor, partition: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return a partition's span `(begin, end, entries)`, and the range of its requests."""
    row = schedule + partition * COLUMNS
    span = tl.load(row + BEGIN), tl.load(row + END), tl.load(row + ENTRIES)
    return span, tl.load(row + FIRST_REQUEST), tl.load(row + END_REQUEST)


@triton.jit
def segment_of(start: tl.tensor, stop: tl.tensor, span: tl.tuple) -> tuple[tl.tensor, ...]:
    """Clip a request's entries to a partition's span.

    Returns the new start and stop, whether they include its first entry, and whether they include
    all.
    """
    begin, end, entries = span
    start, stop = _within(start, entries), _within(stop, entries)
    opens = start >= begin
    return tl.maximum(start, begin), tl.minimum(stop, end), opens, opens & (stop <= end)


@triton.jit
def scratch_row(partition: tl.tensor, opens_request: tl.tensor) -> tl.tensor:
    """Return the row of scratch for a segment: odd if it starts its request, and even if not."""
    return 2 * partition + tl.cast(opens_request, tl.int32)


@triton.jit
def statistics_index(row: tl.tensor, head: tl.tensor, rows: tl.tensor = None) -> tl.tensor:
    """Return the index of a segment's statistics, `[head, scratch row]`, as the merge reads them.

    By default there are two rows for each partition, and those are the grid's second axis.
    """
    return head * (2 * tl.num_programs(1) if rows is None else rows) + row
