"""The kernels' own schedules on seeded random lengths, and the planner's twin of them."""

import random
from collections import Counter, defaultdict

import pytest
import torch
import triton
import triton.language as tl

from sglang_wavefill import SparseCache
from sglang_wavefill.ops.common.scheduler import MAX_PARTITIONS
from sglang_wavefill.ops.sparse import cost
from sglang_wavefill.ops.sparse.config import V4_CONFIGS, LaunchConfig, SplitConfig
from sglang_wavefill.ops.sparse.kernels.scheduler import (
    CHANGE_TILES,
    find_partition,
    lists_of_lengths,
    next_segment,
    partial_row,
    partitions_of_request,
    schedule_size,
    segment_tiles,
)
from sglang_wavefill.ops.sparse.launch import launch_balance
from sglang_wavefill.ops.sparse.spec import Lengths, SparseSpec
from sglang_wavefill.planner import plan
from tests.helpers import DEVICE, ints, launch_for

TILE, WIDTH = 32, 1 << 24


@triton.jit(do_not_specialize=["balanced", "whole", "nsplit", "least", "batch"])
def walk(lengths, schedule, balanced, whole, nsplit, least, rows, batch, WIDTH: tl.constexpr):
    """Writes down each part's segments, as an attention kernel meets them."""
    lists = lists_of_lengths(WIDTH, lengths, 0, lengths)
    part, segment = find_partition(
        (tl.program_id(0), schedule, balanced, whole, nsplit, least), lists, 32
    )
    while segment.left > 0:
        first, count = partitions_of_request(part, segment, 32)
        scratch = partial_row(balanced, part.index, segment.tile == 0)
        values = (segment_tiles(segment, 32), segment.tile, part.index, first, count, scratch)
        for i in tl.static_range(6):
            tl.store(rows + (tl.program_id(0) * batch + segment.request) * 6 + i, values[i])
        segment = next_segment(segment, lists, 32)


def segments_of(lengths, split):
    """Rows of CTA, request, tiles, first tile, part, request's first part, its parts, scratch."""
    batch, lengths = len(lengths), ints(lengths)
    ctas = split.parts or split.whole + (batch - split.whole) * split.nsplit
    schedule = ints([-1] * schedule_size(batch))
    if split.parts:
        indices = torch.empty(1, 1, dtype=torch.int32, device=DEVICE).expand(batch, WIDTH)
        launch_balance(
            [SparseCache(None, 1, indices, lengths)], schedule, launch_for("plain", split)
        )
    rows = torch.zeros(ctas, batch, 6, dtype=torch.int32, device=DEVICE)
    place = (split.parts, split.whole, split.nsplit, split.tiles_per_split)
    walk[(ctas,)](lengths, schedule, *place, rows, batch, WIDTH)
    return torch.cat([(rows[..., 0] > 0).nonzero(), rows[rows[..., 0] > 0]], dim=1).tolist()


def random_split(draw, batch):
    if draw(0, 1):
        return SplitConfig(tiles_per_split=draw(1, 6), parts=draw(1, 40))
    return SplitConfig(draw(1, 7), draw(1, 6), draw(0, 1) * draw(0, batch - 1))


@pytest.mark.full(sample=8)
@pytest.mark.parametrize("seed", range(40))
def test_segments_cover_each_request_once_and_agree_on_who_shares_it(seed):
    draw = random.Random(seed).randint
    lengths = [draw(0, (1, 100, 700, 30_000, WIDTH)[draw(0, 9) // 2]) for _ in range(draw(1, 12))]
    by_request, scratch = defaultdict(list), []
    for _, request, *segment in segments_of(lengths, random_split(draw, len(lengths))):
        by_request[request].append(segment)
    for request, keys in enumerate(lengths):
        tiles, starts, parts, firsts, counts, rows = zip(*by_request[request], strict=True)
        ends = [start + count for start, count in zip(starts, tiles, strict=True)]
        assert [*starts, max(-(-keys // TILE), 1)] == [0, *ends]
        if len(parts) > 1:
            assert {*firsts} == {parts[0]} and {*counts} == {len(parts)}
            assert [*parts] == [*range(parts[0], parts[-1] + 1)]
            scratch += rows
    assert len(scratch) == len({*scratch})


@pytest.mark.full(sample=6)
@pytest.mark.parametrize("seed", range(30))
def test_the_planner_expects_what_even_lengths_get(seed):
    draw = random.Random(seed).randint
    batch, keys = draw(1, 20), draw(1, 700)
    split = random_split(draw, batch)
    tiles = Counter()
    for cta, _, count, *_ in segments_of([keys] * batch, split):
        tiles[cta] += count
    planned = LaunchConfig(V4_CONFIGS["mma16"], 1, SparseSpec(16, WIDTH), batch, split)
    expected = cost.divide(planned, Lengths(keys, keys))
    assert sum(group.size for group in expected.groups) == len(tiles)
    assert expected.longest_partition == max(tiles.values())


def test_one_long_request_is_spread_over_the_card():
    tiles = Counter()
    for cta, _, count, *_ in segments_of([8_320] + [160] * 63, SplitConfig(parts=132)):
        tiles[cta] += count
    assert max(tiles.values()) <= 5  # Of 575.


@pytest.mark.host_only
def test_the_planner_and_the_kernels_agree_on_their_constants():
    assert (MAX_PARTITIONS.value, CHANGE_TILES.value) == (plan.MAX_PARTITIONS, cost.CHANGE_TILES)
