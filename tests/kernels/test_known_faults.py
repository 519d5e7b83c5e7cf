"""Inputs that have broken other decode kernels. Those that need CUDA graphs are in tests/gpu."""

from dataclasses import replace

import pytest
import torch

from sglang_wavefill import SparseCache
from sglang_wavefill.kernels.sparse.v4_layout import page_bytes, write_tokens
from sglang_wavefill.planner.grid import Cut
from tests.helpers import (
    CUTS,
    DEVICE,
    SPARSE_KERNELS,
    assert_matches,
    cache_of,
    each_cut,
    ints,
    launch,
    problem_of,
    solve,
    zero_q,
)

pytestmark = pytest.mark.parametrize("kernel", SPARSE_KERNELS)


@each_cut
@pytest.mark.parametrize("lengths", [(5, 7, 9, 0), (0, 0, 0, 0)])
def test_empty_rows_give_exact_zeros(kernel, cut, lengths):
    problem = problem_of(lengths, lengths)
    result = solve(problem, kernel=kernel, cut=cut)
    assert (result[3] == 0).all()
    assert_matches(result, problem.reference())


def test_one_key_at_twenty_splits(kernel):
    cache = cache_of({5: 3.0}, [[5] + [-1] * 639], [1])
    assert (launch(zero_q(), [cache], kernel=kernel, cut=Cut(20)) == 3).all()


@each_cut
def test_splits_whose_keys_are_all_missing(kernel, cut):
    cache = cache_of({5: 3.0}, [[-1] * 300 + [5] + [-1] * 339, [-1] * 640], [640, 640])
    result = launch(zero_q(2), [cache], kernel=kernel, cut=cut)
    assert (result[0] == 3).all() and (result[1] == 0).all()


@pytest.mark.parametrize("junk", [0x7F, 0xFF])
def test_junk_beyond_the_length_changes_no_bit(kernel, junk):
    problem = problem_of((13,), pages=(4, 4))
    (cache,) = problem.caches
    used = cache.indices[0, :13]
    results = []
    for filler, beyond in ((0, -1), (junk, 0)):
        pages = torch.full_like(cache.pages, filler)
        write_tokens(pages, 4, used, problem.q[0, :1].expand(13, -1) * used[:, None])
        cache.indices[0, 13:] = beyond
        results.append(launch(problem.q, [replace(cache, pages=pages)], kernel=kernel))
    assert results[0].isfinite().all() and torch.equal(*results)


@pytest.mark.parametrize("missing", [-1, -7, 8, 2**31 - 1, -(2**31)])
def test_an_index_outside_the_pool_is_no_key(kernel, missing):
    cache = cache_of({5: 2.0}, [[5] + [missing] * 63, [missing] * 64], [64, 1])
    result = launch(zero_q(2), [cache], kernel=kernel, cut=Cut(2))
    assert (result[0] == 2).all() and (result[1] == 0).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_cut
def test_a_padded_row_gives_zeros_whatever_its_q(kernel, cut):
    cache = cache_of({5: 2.0}, [[5], [-1]] * 6, [1] * 12)
    q = zero_q(12)
    q[1::2] = torch.nan
    result = launch(q, [cache], kernel=kernel, cut=cut)
    assert (result[::2] == 2).all() and (result[1::2] == 0).all()


@each_cut
def test_lengths_are_held_within_the_list(kernel, cut):
    cache = cache_of({1: 1.0, 2: 3.0, 3: 8.0}, [[1, 2], [3, 3]], [1000, -5])
    result = launch(zero_q(2), [cache], kernel=kernel, cut=cut)
    assert (result[0] == 2).all() and (result[1] == 0).all()


@pytest.mark.parametrize("cut", [*CUTS.values(), Cut(33), Cut(parts=33)], ids=str)
def test_a_sink_counts_once(kernel, cut):
    indices = [-1] * (33 * 32)
    indices[0], indices[500], indices[-1] = 1, 2, 3
    cache = cache_of({1: 1.0, 2: 1.0, 3: 1.0}, [indices], [len(indices)])
    sinks = torch.zeros(2, device=DEVICE)
    assert (launch(zero_q(), [cache], sinks, kernel=kernel, cut=cut) == 0.75).all()


def test_a_key_past_two_gibibytes(kernel):
    page_count = 2**31 // page_bytes(256) + 2
    pages = torch.empty(page_count, page_bytes(256), dtype=torch.uint8, device=DEVICE)
    last = ints([page_count * 256 - 1])
    write_tokens(pages, 256, last, torch.full((1, 512), 7.0, device=DEVICE))
    cache = SparseCache(pages, 256, last[None], ints([1]))
    assert (launch(zero_q(), [cache], kernel=kernel) == 7).all()


def test_a_window_attends_exactly_its_128_keys(kernel):
    # Only the ends of the window, and the key just outside it, are not zero.
    values = dict.fromkeys(range(1, 201), 0.0) | {200: 128.0, 73: 256.0, 72: 1024.0}
    cache = cache_of(values, [[*range(200, 8, -1)]], [128])
    assert (launch(zero_q(), [cache], kernel=kernel, cut=Cut(2)) == 3).all()


@each_cut
def test_repeats_are_bit_equal(kernel, cut):
    problem = problem_of((128, 90), (300, 11))
    assert torch.equal(*(solve(problem, kernel=kernel, cut=cut) for _ in range(2)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_one_requests_nan_does_not_reach_the_next_in_its_cta(kernel):
    cache = cache_of({1: 3.0}, [[0] * 70, [1] * 70], [70, 5])  # Slot 0 is NaN.
    assert (launch(zero_q(2), [cache], kernel=kernel, cut=Cut(parts=1))[1] == 3).all()
