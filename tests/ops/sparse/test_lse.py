"""The sparse kernels' log-sum-exp, and that of each way to merge, against float64."""

import math
from dataclasses import replace

import pytest
import torch

from sglang_wavefill.ops.common.merge_states import launch_merge_states
from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.reference import SM_SCALE, sparse_decode_reference
from tests.helpers import (
    LAYOUTS_AND_KERNELS,
    SPARSE_KERNELS,
    SPLITS,
    assert_lse_matches,
    assert_matches,
    each_split,
    on_gpu,
    problem_of,
    solve,
)

# Requests left whole before the split ones, and the merges' larger sizes.
MORE_SPLITS = on_gpu(
    SplitConfig(3, whole=1), SplitConfig(7), SplitConfig(20), SplitConfig(parts=40)
)


def solve_with_lse(problem, **how):
    lse = problem.q.new_full(problem.q.shape[:2], math.nan, dtype=torch.float32)
    return solve(problem, lse=lse, **how), lse


def assert_right(out, lse, problem):
    problem = problem.to("cpu")
    expected, expected_lse = sparse_decode_reference(
        problem.q, problem.caches, sm_scale=SM_SCALE, sinks=problem.sinks, return_lse=True
    )
    # The wgmma and portable kernels round DSA's scaled FP8 keys to bf16.
    tolerance = 1e-2 if problem.caches[0].stored_as == "dsa" else 1e-3
    assert_lse_matches(lse.cpu(), expected_lse, tolerance)
    assert_matches(out.cpu(), expected)


@pytest.mark.parametrize(
    ("layout", "kernel"), on_gpu(*LAYOUTS_AND_KERNELS) or [("v4", "plain"), ("dsa", "plain")]
)
@pytest.mark.parametrize("split", [*SPLITS.values(), *MORE_SPLITS], ids=str)
def test_whole_and_split_requests_with_and_without_keys(layout, kernel, split):
    """Request 1 is empty, and 2 lists only -1. V4 has sinks, and DSA has none."""
    heads, window, extra = (3, 30, 10) if INTERPRETED else (70, 128, 512)
    problem = problem_of((window, 0, window, 5), (extra, 0, extra, 0), heads, layout=layout)
    for cache in problem.caches:
        cache.indices[2] = -1
    out, lse = solve_with_lse(problem, kernel=kernel, split=split)
    assert_right(out, lse, problem)
    assert (lse[1:3] == (-math.inf if problem.sinks is None else problem.sinks)).all()


@pytest.mark.parametrize("kernel", SPARSE_KERNELS)
@each_split
def test_logits_and_sinks_far_from_zero(kernel, split):
    problem = problem_of((70, 0))
    problem.q.mul_(16)
    problem.sinks.copy_(torch.tensor([-torch.inf, -1e30, 40.0, 1e4]))
    assert_right(*solve_with_lse(problem, kernel=kernel, split=split), problem)


@pytest.mark.parametrize("kernel", SPARSE_KERNELS[:2])
def test_merging_a_call_on_each_cache_equals_one_call_on_both(kernel):
    problem = problem_of((40, 0, 7, 0), (9, 12, 0, 0))
    window, extra = problem.caches
    out, lse = solve_with_lse(replace(problem, caches=(window,)), kernel=kernel)
    other = solve_with_lse(replace(problem, caches=(extra,), sinks=None), kernel=kernel)
    launch_merge_states(out, lse, *other, out, lse)
    assert_right(out, lse, problem)
