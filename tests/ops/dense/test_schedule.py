"""Seeded properties of the balanced schedule, read from the table that the kernel writes."""

import math
import random
from itertools import accumulate, pairwise

import pytest
import torch

from sglang_wavefill.ops.common.kv_indices import Paging, launch_packing, launch_page_packing
from sglang_wavefill.ops.common.merge import COARSE, FINE, MEDIUM
from sglang_wavefill.ops.common.scheduler import (
    COLUMNS,
    MAX_PARTITIONS,
    SchedulerConfig,
    launch_schedule,
    schedule_size,
)
from sglang_wavefill.ops.dense import plan, selftest
from tests.helpers import DEVICE, ints


def schedule(lengths, config):
    """Each partition's row, and its segments as (request, start, stop)."""
    indptr = [0, *accumulate(lengths)]
    table = torch.full((schedule_size(len(lengths)),), -1, dtype=torch.int32, device=DEVICE)
    launch_schedule(ints(indptr), indptr[-1], table, config)
    rows = table[: config.partitions * COLUMNS.value].view(config.partitions, -1)[:, :6].tolist()
    segments = [
        [
            (request, max(begin, indptr[request]), min(end, indptr[request + 1]))
            for request in range(first, last)
            if lengths[request]
        ]
        for begin, end, first, last, *_ in rows
    ]
    return rows, segments


def loads(segments):
    return [sum(stop - start for _, start, stop in partition) for partition in segments]


@pytest.mark.parametrize("seed", range(40))
def test_every_key_is_in_one_partition_and_the_merge_finds_every_segment(seed):
    draw = random.Random(seed)
    scale = draw.choice([3, 100, 5_000, 1 << 20])
    lengths = [
        draw.choice([0, 1, scale, draw.randint(1, scale)])
        for _ in range(draw.choice([1, 2, 9, 255, 256, 257, 700]))
    ]
    config = SchedulerConfig(
        draw.choice([1, 2, 33, 132, 256]), draw.choice([1, 32]), draw.choice([0, 48])
    )
    rows, segments = schedule(lengths, config)

    in_order = [segment for partition in segments for segment in partition]
    assert all(start < stop for _, start, stop in in_order)
    assert all(a[2] == b[1] for a, b in pairwise(in_order)) and sum(loads(segments)) == sum(lengths)
    holders = {}
    for number, partition in enumerate(segments):
        for request, *_ in partition:
            holders.setdefault(request, []).append(number)
    for number, (_, _, request, _, first_partition, last_partition) in enumerate(rows):
        if segments[number]:
            assert holders[request] == [*range(first_partition, last_partition + 1)]
        else:
            assert not first_partition < number <= last_partition

    gap, live = config.change_keys, sum(map(bool, lengths))
    fair_share = (sum(lengths) + gap * live) / (0.9 * config.partitions)
    for partition, load in zip(segments, loads(segments), strict=True):
        charged = load + gap * (len(partition) - 1) * (len({*lengths} - {0}) > 1)
        assert charged <= max(fair_share, config.min_keys / 0.9) + 1


def test_equal_lengths_are_split_evenly_and_only_inside_requests():
    _, segments = schedule([2_048] * 64, SchedulerConfig(132, 32, 48))
    assert loads(segments) == [1_024] * 128 + [0] * 4 and max(map(len, segments)) == 1


def test_nearly_equal_lengths_leave_no_slivers():
    _, segments = schedule([2_048 + i * 7 % 11 for i in range(64)], SchedulerConfig(64, 32, 48))
    assert [len(partition) for partition in segments] == [1] * 64


def test_padded_rows_change_nothing():
    lengths, config = [5_000, 17, 900], SchedulerConfig(33, 32, 48)
    assert schedule(lengths + [0] * 300, config) == schedule(lengths, config)


def test_a_small_batch_leaves_partitions_empty():
    assert loads(schedule([100], SchedulerConfig(132, 32, 48))[1]) == [25] * 4 + [0] * 128


def test_the_planner_asks_for_no_more_partitions_than_the_kernels_take():
    assert MAX_PARTITIONS.value == plan.MAX_PARTITIONS
    with pytest.raises(ValueError, match="257 parts"):
        schedule([5], SchedulerConfig(257))


@pytest.mark.parametrize(("window", "translated"), [(0, False), (3, False), (2_100, True)])
def test_packing_lists_each_requests_last_slots(window, translated):
    table = torch.randperm(4 * 4_200, device=DEVICE).int().view(4, -1)
    mapping = torch.randperm(table.numel(), device=DEVICE) if translated else None
    rows, lengths = [0, 3, 1, 2, 0, 0], [1, 4_200, 2, 0, 1, 1]
    indptr, indices, newest = ints([-1] * 7), ints([-1] * 4_300), ints([-1] * 6).long()
    launch_packing(table, ints(rows), ints(lengths), window, mapping, indptr, indices, newest)

    slots = mapping[table] if translated else table
    wanted = [slots[row, :n][-window:].tolist() for row, n in zip(rows[:4], lengths, strict=False)]
    wanted += [[], []]
    assert [indices[a:b].tolist() for a, b in pairwise(indptr.tolist())] == wanted
    assert newest.tolist() == [listed[-1] if listed else 0 for listed in wanted]
    assert (indices[indptr[-1] :] == -1).all()


@pytest.mark.parametrize("seed", range(6))
def test_page_packing_lists_each_requests_last_slots(seed):
    draw = random.Random(seed)
    size, window = draw.choice([1, 16, 48, 64]), draw.choice([0, 0, 3, 128, 2_100])
    paging = Paging(
        size, page_stride=size * 3 + draw.randrange(9), token_stride=draw.choice([1, 3])
    )
    lengths = [4_200, 0, 1, *(draw.randrange(300) for _ in range(3)), 0]
    table = torch.randperm(7 * 4_300, device=DEVICE).int().view(7, -1)[:, : -(-4_200 // size)]
    indptr, indices = ints([-2] * 8), ints([-2] * 5_200)
    launch_page_packing(table, ints(lengths), window, paging, indptr, indices)

    wanted = [
        [row[p // size] * paging.page_stride + p % size * paging.token_stride for p in range(n)]
        for row, n in zip(table.tolist(), lengths, strict=True)
    ]
    listed = [indices[a:b].tolist() for a, b in pairwise(indptr.tolist())]
    assert listed == [slots[-window:] for slots in wanted]
    assert (indices[indptr[-1] :] == -2).all()


def test_page_packing_stays_within_the_table_and_the_lists():
    indptr, guarded = ints([0] * 3), ints([-2] * 9)
    table = ints([[5, -1, 9], [7, 7, 9]])[:, :2]
    launch_page_packing(table, ints([6, 4]), 0, Paging(2, 2, 1), indptr, guarded[:7])
    assert guarded.tolist() == [10, 11, -1, -1, -1, -1, 14, -2, -2]


@pytest.mark.parametrize("merge_config", [FINE, MEDIUM, COARSE])
def test_the_start_up_check_reaches_every_level_of_the_merge(merge_config):
    levels = set()
    for partitions in selftest._GPU_PARTITIONS:
        _, segments = schedule(selftest._LENGTHS, SchedulerConfig(partitions, 1, plan.CHANGE_KEYS))
        of_the_longest = sum(request == 0 for partition in segments for request, *_ in partition)
        levels.add(math.ceil(math.log(of_the_longest, merge_config.radix)))
    assert levels == {*range(merge_config.levels + 1)}
