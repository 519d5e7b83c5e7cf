"""One captured step, replayed 10,000 times with lengths that change, for each variant."""

import random

import pytest
import torch

from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.launch import launch_balance, launch_sparse, scratch_for
from sglang_wavefill.ops.sparse.reference import SM_SCALE
from tests.helpers import SPARSE_KERNELS, assert_matches, ints, is_gluon, launch_for, problem_of

from .helpers import capture

pytestmark = pytest.mark.gpu

REPLAYS, LENGTH_SETS, BATCH, WIDTH = 10_000, 12, 20, 1_500
SPLITS = (
    SplitConfig(),
    SplitConfig(9),
    SplitConfig(16, whole=3, one_launch=True),
    SplitConfig(parts=132),
    SplitConfig(parts=7, one_launch=True),
    SplitConfig(parts=256, one_launch=True),
)


@pytest.fixture(scope="module")
def steps():
    """A problem, and lengths for its two caches with the reference that each gives."""
    problem = problem_of((128,) * BATCH, (WIDTH,) * BATCH, heads=64, widths=(128, WIDTH))
    draw, sets = random.Random(0), []
    for _ in range(LENGTH_SETS):
        for cache in problem.caches:
            most = (draw.choice((0, 1, cache.width // 9, cache.width)) for _ in range(BATCH))
            cache.lengths.copy_(ints([draw.randint(0, each) for each in most]))
        sets.append(([cache.lengths.clone() for cache in problem.caches], problem.reference()))
    return problem, sets


@pytest.mark.parametrize("kernel", SPARSE_KERNELS)
def test_every_replay_is_right_and_has_the_same_bits(kernel, steps):
    problem, sets = steps
    launches = [launch_for(kernel, split) for split in SPLITS]
    scratch = scratch_for(problem.q, launches[-1])  # The largest, which all share as layers do.
    outs = problem.q.new_empty(len(SPLITS), *problem.q.shape)

    def step():
        outs.fill_(torch.nan)
        for launch, out in zip(launches, outs, strict=True):
            if launch.split.parts:
                launch_balance(problem.caches, scratch.schedule, launch)
            tensors = problem.q, problem.caches, problem.sinks, out, scratch
            launch_sparse(*tensors, SM_SCALE, launch, is_gluon(kernel))

    def replay(lengths):
        for cache, each in zip(problem.caches, lengths, strict=True):
            cache.lengths.copy_(each)
        graph.replay()
        return outs

    step()
    graph, _ = capture(step)
    firsts = [replay(lengths).clone() for lengths, _ in sets]
    for first, (_, reference) in zip(firsts, sets, strict=True):
        for out in first:
            assert_matches(out, reference)

    draw, changed = random.Random(1), torch.zeros((), dtype=torch.bool, device="cuda")
    for turn in (draw.randrange(LENGTH_SETS) for _ in range(REPLAYS)):
        changed |= (replay(sets[turn][0]) != firsts[turn]).any()
    assert not changed and not scratch.counters.any()
