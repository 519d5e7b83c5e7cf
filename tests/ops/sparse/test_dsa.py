"""DSA's two kinds of row, through the same kernels and schedules as V4's."""

from dataclasses import replace

import pytest
import torch

from sglang_wavefill import SparseCache, sparse_decode
from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.dsa_layout import write_tokens
from sglang_wavefill.ops.sparse.reference import SM_SCALE, ListShape, random_problem
from tests.helpers import (
    DEVICE,
    DSA_KERNELS,
    DSA_LAYOUTS,
    assert_matches,
    cache_of,
    each_split,
    ints,
    launch,
    solve,
    zero_q,
)

each_kernel = pytest.mark.parametrize(("layout", "kernel"), DSA_KERNELS)
each_layout = pytest.mark.parametrize("layout", DSA_LAYOUTS)


def problem_of(layout, lengths, heads=4, page_size=64):
    return random_problem(heads, [ListShape(page_size, 2_048, lengths)], DEVICE, layout=layout)


def test_a_row_is_512_bytes_then_four_scales_then_the_rope_values():
    fp8 = torch.full((512,), 2.0).to(torch.float8_e4m3fn)
    pieces = fp8, torch.tensor([0.3, 1.7, 5.0, 0.011]), torch.arange(64.0).bfloat16()
    row = torch.cat([piece.view(torch.uint8) for piece in pieces])[None].to(DEVICE)
    cache = SparseCache(row, 1, ints([[0]]), ints([1]), "dsa")
    q = zero_q(layout="dsa")
    value = (2 * pieces[1]).repeat_interleave(128).to(DEVICE)
    assert cache.read(ints([0])).tolist() == [value.tolist() + list(range(64))]
    assert_matches(sparse_decode(q, [cache], sm_scale=1), value.expand(1, 2, 512))


@pytest.mark.full(sample=3)
@each_split
@each_kernel
def test_ragged_empty_and_padded_rows_match_the_reference(layout, kernel, split):
    problem = problem_of(layout, [5, 0, 130, 1, 1], heads=20, page_size=3)
    problem.caches[0].indices[2, 3::7] = -1
    problem.caches[0].indices[0, 5:] = 0  # Poison, past the length.
    problem.caches[0].indices[4] = -1
    assert_matches(solve(problem, kernel=kernel, split=split), problem.reference())


@pytest.mark.full
@each_kernel
def test_a_full_top_k_matches_the_reference(layout, kernel):
    problem = problem_of(layout, [2_048], heads=4 if INTERPRETED else 128)
    assert_matches(solve(problem, kernel=kernel, split=SplitConfig(3)), problem.reference())


@each_kernel
@pytest.mark.parametrize("magnitude", [1e-5, 1e5])
def test_keys_far_from_one_keep_their_precision(layout, kernel, magnitude):
    problem = problem_of(layout, [70])
    (cache,) = problem.caches
    slots = cache.indices[0, :70]
    write_tokens(cache.pages, 64, slots, cache.read(slots) * magnitude)
    problem = replace(problem, q=problem.q / magnitude)
    assert_matches(solve(problem, kernel=kernel), problem.reference())


@each_kernel
def test_one_key_among_missing_ones_gives_its_value_at_20_splits(layout, kernel):
    cache = cache_of({5: 7.0}, [[5] + [-1] * 63, [-1] * 64], [64, 1], layout)
    result = launch(zero_q(2, layout=layout), [cache], kernel=kernel, split=SplitConfig(20))
    assert (result[0] == 7).all()
    assert (result[1] == 0).all()


@each_kernel
@pytest.mark.parametrize("nsplit", [1, 2, 8, 33])
def test_a_sink_counts_once(layout, kernel, nsplit):
    listed = [1, *[-1] * 70, 2, *[-1] * 70, 3]
    cache = cache_of(dict.fromkeys((1, 2, 3), 448.0), [listed], [len(listed)], layout)
    q, sinks = zero_q(layout=layout), torch.zeros(2, device=DEVICE)
    assert (launch(q, [cache], sinks, kernel=kernel, split=SplitConfig(nsplit)) == 0.75 * 448).all()


@each_layout
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_public_function_takes_two_caches_and_any_float(layout, dtype):
    problem = random_problem(
        3, [ListShape(1, 8, [8, 0]), ListShape(64, 64, [33, 2])], DEVICE, 0, layout
    )
    result = sparse_decode(problem.q.to(dtype), problem.caches, sm_scale=SM_SCALE)
    assert result.dtype == dtype
    assert_matches(result, problem.reference())


def test_what_could_be_misread_is_refused_by_name():
    fp8, wide = (cache_of({1: 1.0}, [[1]], [1], layout) for layout in DSA_LAYOUTS)
    q = zero_q(layout="dsa")
    refused = [
        (q[..., :512], [fp8], r"q must be \[1, 2, 576\]"),
        (q, [fp8, wide], "caches must have the same"),
        (q, [replace(fp8, pages=fp8.pages[:, : 4 * 576])], "needs 2624 for FP8 rows"),
        (q, [replace(wide, page_size=2)], "needs 1312 for FP8 rows or 2304"),
        (q, [replace(wide, page_size=5)], "has 4608 bytes to a page"),
        (q, [replace(wide, pages=wide.pages[:, 2 : 2 + 4 * 656])], "aligned to 4 bytes"),
    ]
    for queries, caches, message in refused:
        with pytest.raises(ValueError, match=message):
            sparse_decode(queries, caches, sm_scale=1)
