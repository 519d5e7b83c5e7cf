"""Turns a step's depths into work items, and schedules them if that beats reading every list.

Each level takes the runs of neighbours that still agree for a stretch, as far as a whole run does.
"""

import triton
import triton.language as tl

from sglang_wavefill.ops.common.scheduler import (
    COLUMNS,
    ENTRIES,
    MAX_PARTITIONS,
    cut_line,
    list_bounds,
    partition_of,
)
from sglang_wavefill.ops.common.triton_utils import wait_for_previous_kernel

from . import table as at
from .table import MAX_BATCH

LONGEST = tl.constexpr((1 << 31) - 1)
PARTITION_BITS = tl.constexpr(MAX_PARTITIONS.value.bit_length())


@triton.jit(
    do_not_specialize=[
        "indptr", "batch", "entries", "members", "scratch_rows", "min_stretch", "partitions",
        "min_keys", "change_keys", "item_bits",
    ]
)  # fmt: skip
def schedule_items(
    indptr: tl.tensor, table: tl.tensor, counters: tl.tensor, batch: tl.tensor, entries: tl.tensor,
    members: tl.tensor, scratch_rows: tl.tensor, min_stretch: tl.tensor,
    partitions: tl.tensor, min_keys: tl.tensor, change_keys: tl.tensor, item_bits: tl.tensor,
    tall_cost: tl.tensor, reread_cost: tl.tensor, fixed_cost: tl.tensor,
    RADIX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Fill the table in one CTA, and add the keys listed and the reads saved to `counters`."""
    position = tl.arange(0, BLOCK)
    live = position < batch
    wait_for_previous_kernel(START_NEXT=False)
    counted = tl.load(counters), tl.load(counters + 1)
    request = tl.load(table + at.ORDER + position, live, 0)
    depth = tl.load(table + at.DEPTHS + position, live, 0)
    next_depth = tl.load(table + at.DEPTHS + position + 1, position + 1 < batch, 0)
    start, stop = list_bounds(indptr, request, entries)
    length = tl.where(live, tl.maximum(stop - start, 0), 0)
    listed, lists = tl.sum(length, 0), (start, stop)

    # Each partition's first segment may add a row for each member, and each request needs its own.
    spare_rows = scratch_rows - partitions * tl.minimum(members, batch) - batch
    done, level, items, line, reread = tl.zeros_like(position), 0, 0, 0, 0
    follows, leads = depth >= min_stretch, next_depth >= min_stretch
    sharing = tl.sum((follows | leads).to(tl.int32), 0)
    while (sharing > 0) & (sharing <= spare_rows) & (level < at.MAX_LEVELS):
        run, reach = _runs(table, position, follows, leads, depth)
        stretch = done, tl.where(follows | leads, reach, done)
        items, line = _add_items(table, level, position, run, stretch, lists, members, items, line)
        reread += tl.sum(tl.where(follows, reach - done, 0), 0)
        done, level, spare_rows = stretch[1], level + 1, spare_rows - sharing
        # Levels are few, so each must go a good way further than the last.
        needed = done + tl.maximum(min_stretch, done // 4)
        follows, leads = follows & (depth >= needed), leads & (next_depth >= needed)
        sharing = tl.sum((follows | leads).to(tl.int32), 0)

    saved = 0
    if level > 0:
        alone, own = (position, position + 1), (done, length)
        items, line = _add_items(table, level, position, alone, own, lists, members, items, line)
        shared_cost = fixed_cost + tall_cost * (line + (items - batch) * change_keys)
        if shared_cost < listed - reread + reread_cost * reread:
            tl.store(table + at.ITEM_INDPTR, 0)
            tl.debug_barrier()
            cut = cut_line(
                table + at.ITEM_INDPTR, table + at.ITEM_SCHEDULE, items, item_bits, line,
                partitions, min_keys, change_keys,
            )  # fmt: skip
            _add_jobs(table, position, request, _assign_rows(table, position, level, cut), RADIX)
            _clear_ordinary_schedule(table)
            saved = listed - line
    tl.store(table + at.IS_SHARED, tl.cast(saved > 0, tl.int32))
    tl.store(counters, counted[0] + listed)
    tl.store(counters + 1, counted[1] + saved)


@triton.jit
def _runs(
    table: tl.tensor, position: tl.tensor, follows: tl.tensor, leads: tl.tensor, depth: tl.tensor
) -> tl.tuple:
    """Return the bounds of each position's run of neighbours, and the least depth within it."""
    first = tl.associative_scan(tl.where(follows, 0, position), 0, _larger)
    # A later run outweighs an earlier one, so this maximum starts afresh in each.
    ranked = (first.to(tl.int64) << 32) + tl.where(follows, LONGEST - depth, 0)
    least = LONGEST - tl.associative_scan(ranked, 0, _larger).to(tl.int32)
    tl.debug_barrier()
    tl.store(table + at.RUN_ENDS + first, position + 1, ~leads)
    tl.store(table + at.RUN_DEPTHS + first, least, ~leads)
    tl.debug_barrier()
    return (first, tl.load(table + at.RUN_ENDS + first)), tl.load(table + at.RUN_DEPTHS + first)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _add_items(
    table: tl.tensor, level: tl.tensor, position: tl.tensor, run: tl.tuple, stretch: tl.tuple,
    lists: tl.tuple, members: tl.tensor, items: tl.tensor, line: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Append a level's items, and return the new counts of items and of their keys.

    Until `_assign_rows`, `MEMBER_ROWS` holds each member's item, or -1.
    """
    is_member, index = stretch[1] > stretch[0], position + level * MAX_BATCH
    opens = is_member & ((position - run[0]) % members == 0)
    keys = tl.where(opens, stretch[1] - stretch[0], 0)
    item, end = items + tl.cumsum(opens.to(tl.int32), 0) - 1, line + tl.cumsum(keys, 0)
    tl.store(table + at.ITEM_INDPTR + item + 1, end, opens)
    tl.store(table + at.ITEM_OFFSETS + item, lists[0] + stretch[1] - end, opens)
    tl.store(table + at.ITEM_LIST_ENDS + item, lists[1], opens)
    tl.store(table + at.ITEM_FIRST_MEMBERS + item, index, opens)
    tl.store(table + at.ITEM_SIZES + item, tl.minimum(members, run[1] - position), opens)
    tl.store(table + at.MEMBER_ROWS + index, tl.where(is_member, item, -1))
    return tl.max(item, 0) + 1, tl.max(end, 0)


@triton.jit
def _assign_rows(
    table: tl.tensor, position: tl.tensor, last_level: tl.tensor, cut: tl.tuple
) -> tl.tensor:
    """Number each request's segments, level after level, and return how many it has."""
    origins, segments = table + at.ITEM_SCHEDULE + MAX_PARTITIONS * COLUMNS, tl.zeros_like(position)
    for level in range(last_level + 1):
        rows = table + at.MEMBER_ROWS + position + level * MAX_BATCH
        item = tl.load(rows)
        origin, bounds = tl.load(origins + item, item >= 0, 0), table + at.ITEM_INDPTR + item
        keys = tl.load(bounds + 1, item >= 0, 0) - tl.load(bounds, item >= 0, 0)
        first, last = partition_of(origin, *cut), partition_of(origin + keys - 1, *cut)
        tl.store(rows, segments - first)
        segments += tl.where(item >= 0, last - first + 1, 0)
    return segments


@triton.jit
def _add_jobs(
    table: tl.tensor, position: tl.tensor, request: tl.tensor, segments: tl.tensor,
    RADIX: tl.constexpr,
) -> None:  # fmt: skip
    """Give each request its rows of scratch, and as many shares of the merge as its level has."""
    first_row, shares = tl.cumsum(segments, 0) - segments, (segments > 0).to(tl.int32)
    tl.store(table + at.FIRST_ROWS + position, first_row)
    for _ in tl.static_range(PARTITION_BITS):
        shares = tl.where(shares * RADIX < segments, shares * RADIX, shares)
    jobs = table + at.JOBS + 2 * (tl.cumsum(shares, 0) - shares)
    for share in range(tl.max(shares, 0)):
        tl.store(jobs + 2 * share, request + share * 65_536, share < shares)
        tl.store(jobs + 2 * share + 1, first_row + segments * 65_536, share < shares)
    tl.store(table + at.JOB_COUNT, tl.sum(shares, 0))


@triton.jit
def _clear_ordinary_schedule(schedule: tl.tensor) -> None:
    cells = tl.arange(0, MAX_PARTITIONS * COLUMNS)
    tl.store(schedule + cells, 0, cells % COLUMNS != ENTRIES)
