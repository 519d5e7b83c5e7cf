"""What splitting a request may add to the error: next to nothing."""

from dataclasses import replace

import pytest
import torch

from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.ops.sparse.config import SplitConfig
from tests.helpers import (
    LAYOUTS_AND_KERNELS,
    SPLITS,
    assert_splitting_costs_little,
    cache_of,
    launch,
    on_gpu,
    problem_of,
    solve,
    zero_q,
)

pytestmark = pytest.mark.parametrize(("layout", "kernel"), LAYOUTS_AND_KERNELS)


@pytest.mark.full(sample=1)
def test_splitting_adds_under_5_percent_to_the_error(layout, kernel):
    batch, keys = (1, 128) if INTERPRETED else (4, 8_192)
    problem = problem_of([keys] * batch, heads=16, widths=(keys, 0), layout=layout)
    splits = [
        SplitConfig(4),
        SplitConfig(parts=3, one_launch=True),
        *on_gpu(SplitConfig(16), SplitConfig(64), SplitConfig(parts=132)),
    ]
    unsplit, *results = (
        solve(problem, kernel=kernel, split=split) for split in (SplitConfig(), *splits)
    )
    assert_splitting_costs_little(unsplit, results, problem.reference())


@pytest.mark.parametrize("value", [2.0**-30, 2.0**30])
def test_partial_results_reach_past_the_range_of_fp16(layout, kernel, value):
    cache = cache_of({1: 1.0}, [[1] * 128], [128], layout)
    if layout == "dsa":  # Its helper has one fixed scale.
        cache.pages.view(-1, 656)[1, 512:528].view(torch.float32).mul_(value)
    else:
        cache = replace(cache, pages=cache_of({1: value}, [[1]], [1], layout).pages)
    for split in (SPLITS["uniform"], *on_gpu(SPLITS["balanced+join"])):
        assert (launch(zero_q(layout=layout), [cache], kernel=kernel, split=split) == value).all()
