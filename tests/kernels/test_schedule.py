"""The kernels' own schedule functions, on seeded random lengths."""

import random

import torch
import triton
import triton.language as tl

from sglang_wavefill.kernels.sparse.schedule import split_range, splits_in_use
from sglang_wavefill.planner.cost import Grid
from sglang_wavefill.planner.variants import VARIANTS
from tests.helpers import ints

CASES, MOST_SPLITS = 256, 256


@triton.jit
def cut(tiles, nsplits, tiles_per_split, counts, begins, ends, SPLITS: tl.constexpr):
    case, split = tl.program_id(0), tl.arange(0, SPLITS)
    total = tl.load(tiles + case)
    splits = splits_in_use(total, tl.load(nsplits + case), tl.load(tiles_per_split + case))
    begin, end = split_range(total, split, splits)
    tl.store(counts + case, splits)
    tl.store(begins + case * SPLITS + split, begin)
    tl.store(ends + case * SPLITS + split, end)


def test_splits_cover_every_tile_once_evenly_and_as_the_planner_expects():
    draw = random.Random(0).randint
    cases = [(0, 20, 1), (1, 20, 1), (1 << 20, MOST_SPLITS, 1)]  # The last is the widest allowed.
    cases += [(draw(0, 300), draw(1, MOST_SPLITS), draw(1, 9)) for _ in range(CASES - 3)]
    counts, begins = ints([0] * CASES), ints([[0] * MOST_SPLITS] * CASES)
    ends = torch.zeros_like(begins)
    cut[(CASES,)](*map(ints, zip(*cases, strict=True)), counts, begins, ends, MOST_SPLITS)

    for case, (tiles, nsplit, per_split) in enumerate(cases):
        count = int(counts[case])
        begin, end = begins[case, :count].tolist(), ends[case, :count].tolist()
        assert count == Grid(VARIANTS[0], 1, 1, 1, nsplit, per_split).splits_in_use(tiles)
        assert [*begin, tiles] == [0, *end]
        sizes = {stop - start for start, stop in zip(begin, end, strict=True)}
        assert max(sizes) - min(sizes) <= 1 and (min(sizes) > 0 or tiles == 0)
