"""Inputs that have broken other decode kernels. Those that need CUDA graphs are in tests/gpu."""

from dataclasses import replace

import pytest
import torch

from sglang_wavefill.ops.sparse.config import SplitConfig
from tests.helpers import (
    DEVICE,
    LAYOUTS_AND_KERNELS,
    SPARSE_KERNELS,
    SPLITS,
    assert_matches,
    cache_of,
    ints,
    launch,
    on_gpu,
    page_bytes,
    problem_of,
    solve,
    write_numbers,
    write_tokens,
    zero_q,
)

each_v4_kernel = pytest.mark.parametrize("kernel", SPARSE_KERNELS)
each_kernel = pytest.mark.parametrize(("layout", "kernel"), LAYOUTS_AND_KERNELS)
each_kernel_and_split = pytest.mark.parametrize(
    ("layout", "kernel", "split"),
    [
        pytest.param(layout, kernel, SPLITS[split], id=f"{layout}-{kernel}-{split}")
        for layout, kernel in LAYOUTS_AND_KERNELS
        for split in (SPLITS if layout == "v4" else on_gpu(*SPLITS) or ["unsplit"])
    ],
)


@pytest.mark.full(sample=3)
@each_kernel_and_split
@pytest.mark.parametrize("lengths", [(5, 7, 9, 0), (0, 0, 0, 0)])
def test_empty_rows_give_exact_zeros(layout, kernel, split, lengths):
    problem = problem_of(lengths, lengths, layout=layout)
    result = solve(problem, kernel=kernel, split=split)
    assert (result[3] == 0).all()
    assert_matches(result, problem.reference())


@each_v4_kernel
def test_one_key_at_twenty_splits(kernel):
    cache = cache_of({5: 3.0}, [[5] + [-1] * 639], [1])
    assert (launch(zero_q(), [cache], kernel=kernel, split=SplitConfig(20)) == 3).all()


@pytest.mark.full(sample=2)
@each_kernel_and_split
def test_splits_whose_keys_are_all_missing(layout, kernel, split):
    cache = cache_of({5: 3.0}, [[-1] * 300 + [5] + [-1] * 339, [-1] * 640], [640, 640], layout)
    result = launch(zero_q(2, layout=layout), [cache], kernel=kernel, split=split)
    assert (result[0] == 3).all() and (result[1] == 0).all()


@each_kernel
@pytest.mark.parametrize("junk", [0x7F, 0xFF])
def test_junk_beyond_the_length_changes_no_bit(layout, kernel, junk):
    problem = problem_of((13,), pages=(4, 4), layout=layout)
    (cache,) = problem.caches
    used = cache.indices[0, :13]
    results = []
    for filler, beyond in ((0, -1), (junk, 0)):
        pages = torch.full_like(cache.pages, filler)
        write_tokens(pages, 4, used, problem.q[0, :1].expand(13, -1) * used[:, None], layout)
        cache.indices[0, 13:] = beyond
        results.append(launch(problem.q, [replace(cache, pages=pages)], kernel=kernel))
    assert results[0].isfinite().all() and torch.equal(*results)


@each_kernel
@pytest.mark.parametrize("missing", [-1, -7, 8, 2**31 - 1, -(2**31)])
def test_an_index_outside_the_pool_is_no_key(layout, kernel, missing):
    cache = cache_of({5: 2.0}, [[5] + [missing] * 63, [missing] * 64], [64, 1], layout)
    result = launch(zero_q(2, layout=layout), [cache], kernel=kernel, split=SplitConfig(2))
    assert (result[0] == 2).all() and (result[1] == 0).all()


@pytest.mark.full(sample=2)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_kernel_and_split
def test_a_padded_row_gives_zeros_whatever_its_q(layout, kernel, split):
    cache = cache_of({5: 2.0}, [[5], [-1]] * 6, [1] * 12, layout)
    q = zero_q(12, layout=layout)
    q[1::2] = torch.nan
    result = launch(q, [cache], kernel=kernel, split=split)
    assert (result[::2] == 2).all() and (result[1::2] == 0).all()


@each_kernel_and_split
def test_lengths_are_held_within_the_list(layout, kernel, split):
    cache = cache_of({1: 1.0, 2: 3.0, 3: 8.0}, [[1, 2], [3, 3]], [1000, -5], layout)
    result = launch(zero_q(2, layout=layout), [cache], kernel=kernel, split=split)
    assert (result[0] == 2).all() and (result[1] == 0).all()


@pytest.mark.full(sample=3)
@each_v4_kernel
@pytest.mark.parametrize(
    "split", [*SPLITS.values(), *map(SplitConfig, (2, 8, 33)), SplitConfig(parts=33)], ids=str
)
def test_a_sink_counts_once(kernel, split):
    indices = [-1] * (33 * 32)
    indices[0], indices[500], indices[-1] = 1, 2, 3
    cache = cache_of({1: 1.0, 2: 1.0, 3: 1.0}, [indices], [len(indices)])
    sinks = torch.zeros(2, device=DEVICE)
    assert (launch(zero_q(), [cache], sinks, kernel=kernel, split=split) == 0.75).all()


@pytest.mark.big
@each_kernel
def test_a_key_past_two_gibibytes(layout, kernel):
    size = page_bytes(256, layout)
    pages = torch.empty(2**31 // size + 2, size, dtype=torch.uint8, device=DEVICE)
    last = len(pages) * 256 - 1
    write_numbers(pages, 256, {last: 7.0}, layout)
    cache = replace(cache_of({1: 1.0}, [[last]], [1], layout), pages=pages, page_size=256)
    assert (launch(zero_q(layout=layout), [cache], kernel=kernel) == 7).all()


@each_v4_kernel
def test_a_window_attends_exactly_its_128_keys(kernel):
    # Only the ends of the window, and the key just outside it, are not zero.
    values = dict.fromkeys(range(1, 201), 0.0) | {200: 128.0, 73: 256.0, 72: 1024.0}
    cache = cache_of(values, [[*range(200, 8, -1)]], [128])
    assert (launch(zero_q(), [cache], kernel=kernel, split=SplitConfig(2)) == 3).all()


@each_kernel
def test_each_draft_token_is_the_mean_of_its_own_list(layout, kernel):
    # The prefix is zeros, so that one draft too many or too few shows in 16 bits.
    values = {1: 0.0, 2: 128.0, 3: 256.0, 4: 512.0, 5: 1024.0}
    prefixes = [0, 62, *on_gpu(131_072)]
    lists = ints([1]).repeat(len(prefixes) + 1, prefixes[-1] + 4)  # The last request is padding.
    for listed, prefix in zip(lists, prefixes, strict=False):
        listed[prefix : prefix + 4] = ints([2, 3, 4, 5])
    lengths = [prefix + token + 1 for prefix in prefixes for token in range(4)]
    cache = cache_of(values, [], lengths + [0] * 4, layout)
    cache, q = (
        replace(cache, indices=lists.repeat_interleave(4, 0)),
        zero_q(4 * len(lists), 2, layout),
    )
    means = [sum(128 << i for i in range(row % 4 + 1)) / n for row, n in enumerate(lengths)]
    expected = torch.tensor(means + [0] * 4, device=DEVICE)[:, None, None].expand(-1, 2, 512)
    for split in (SplitConfig(), *on_gpu(SplitConfig(4))):
        assert_matches(launch(q, [cache], kernel=kernel, split=split), expected)


@pytest.mark.full(sample=1)
@each_kernel_and_split
def test_repeats_are_bit_equal(layout, kernel, split):
    problem = problem_of((128, 90), (300, 11), layout=layout)
    assert torch.equal(*(solve(problem, kernel=kernel, split=split) for _ in range(2)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_kernel
def test_one_requests_nan_does_not_reach_the_next_in_its_cta(layout, kernel):
    cache = cache_of({1: 3.0}, [[0] * 70, [1] * 70], [70, 5], layout)  # Slot 0 is NaN.
    q = zero_q(2, layout=layout)
    assert (launch(q, [cache], kernel=kernel, split=SplitConfig(parts=1))[1] == 3).all()
