"""Both kernels against the float64 reference, on random data."""

import pytest
import torch

from sglang_wavefill.ops.sparse.cache import page_divider
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.reference import SM_SCALE, sparse_decode_reference
from sglang_wavefill.ops.sparse.v4_layout import read_tokens
from tests.helpers import (
    DEVICE,
    LAYOUTS_AND_KERNELS,
    ON_SM90,
    SPARSE_KERNELS,
    SPLITS,
    assert_matches,
    each_split,
    launch,
    on_gpu,
    problem_of,
    solve,
)

each_kernel = pytest.mark.parametrize("kernel", SPARSE_KERNELS)


@pytest.mark.full(sample=8)
@pytest.mark.parametrize("kernel", [*SPARSE_KERNELS, "plain mma8", *["plain wgmma16"] * ON_SM90])
@pytest.mark.parametrize(
    "split",
    [
        *SPLITS.values(), SplitConfig(7), SplitConfig(20), SplitConfig(3, whole=1),
        SplitConfig(3, whole=2, one_launch=True), SplitConfig(parts=1),
        SplitConfig(parts=2, one_launch=True), SplitConfig(parts=40),
        SplitConfig(tiles_per_split=3, parts=9),
    ],
    ids=str,
)  # fmt: skip
def test_every_config_and_split_on_a_c4_layer(kernel, split):
    problem = problem_of((33, 0, 128), (8, 0, 512), heads=9)
    assert_matches(solve(problem, kernel=kernel, split=split), problem.reference())


@pytest.mark.full(sample=8)
@pytest.mark.parametrize(("layout", "kernel"), on_gpu(*LAYOUTS_AND_KERNELS) or [("v4", "plain")])
@pytest.mark.parametrize("heads", [1, 3, 5, 6, 7, 12, 32, 33, 128])
@pytest.mark.parametrize(
    "split", [SplitConfig(), SplitConfig(2), SplitConfig(parts=2, one_launch=True)], ids=str
)
def test_any_head_count(layout, kernel, heads, split):
    problem = problem_of((60,), (10,), heads=heads, layout=layout)
    assert_matches(solve(problem, kernel=kernel, split=split), problem.reference())


@each_kernel
@pytest.mark.parametrize("pages", [(1, 1), (3, 7), (256, 2), (128, 64), (1000, 5)])
def test_any_page_size(kernel, pages):
    problem = problem_of((70, 2), (45, 31), pages=pages)
    assert_matches(solve(problem, kernel=kernel, split=SplitConfig(2)), problem.reference())


@each_kernel
@each_split
def test_one_cache_and_no_sinks(kernel, split):
    problem = problem_of((128, 0, 17))
    reference = sparse_decode_reference(problem.q, problem.caches, sm_scale=SM_SCALE)
    assert_matches(launch(problem.q, problem.caches, kernel=kernel, split=split), reference)


@pytest.mark.full
@each_kernel
def test_short_requests_drop_splits_beside_a_long_one(kernel):
    problem = problem_of((128, 128, 5), (1200, 64, 0), heads=2, widths=(128, 8192))
    for split in (
        SplitConfig(40),
        SplitConfig(8, 6),
        SplitConfig(4, 100),
        SplitConfig(8, 6, one_launch=True),
        SplitConfig(parts=30),
    ):
        assert_matches(solve(problem, kernel=kernel, split=split), problem.reference())


@each_kernel
@each_split
def test_extreme_scores_and_sinks(kernel, split):
    problem = problem_of((128, 60), (100, 0))
    problem.q.mul_(16)
    problem.sinks.copy_(torch.tensor([-torch.inf, -1e30, 40.0, 1e4]))
    assert_matches(solve(problem, kernel=kernel, split=split), problem.reference())


@each_kernel
@each_split
def test_an_infinite_sink_takes_all_the_weight(kernel, split):
    problem = problem_of((128,))
    problem.sinks.fill_(torch.inf)
    assert solve(problem, kernel=kernel, split=split).abs().max() < 1e-30


@each_kernel
def test_every_finite_fp8_byte_is_unpacked_exactly(kernel):
    problem = problem_of((1,), pages=(2, 2))
    (cache,) = problem.caches
    cache.indices[0, 0] = 0
    finite = torch.tensor([b for b in range(256) if b & 0x7F != 0x7F], dtype=torch.uint8)
    cache.pages[0, :448] = finite.repeat(2)[:448]
    cache.pages[0, 448:576] = 0
    cache.pages[0, 2 * 576 : 2 * 576 + 7] = torch.tensor([127, 100, 120, 135, 97, 127, 140])
    result = launch(problem.q * 0, problem.caches, kernel=kernel)
    assert torch.equal(result[0, 0].double(), read_tokens(cache.pages, 2, cache.indices[0, :1])[0])


@pytest.mark.host_only
def test_the_reference_reads_the_documented_layout():
    pages = torch.zeros(2, 1728, dtype=torch.uint8, device=DEVICE)
    pages[1, 576 + 64] = 0x3C  # Slot 3's value 64 is 1.5 in e4m3,
    pages[1, 2 * 576 + 8 + 1] = 129  # its group's scale is 4,
    pages[1, 576 + 448 + 2 : 576 + 448 + 4] = torch.tensor([0x00, 0xC0])  # and RoPE value 1 is -2.
    (row,) = read_tokens(pages, 2, torch.tensor([3], device=DEVICE))
    assert {i: row[i].item() for i in row.nonzero().flatten().tolist()} == {64: 6.0, 449: -2.0}


@pytest.mark.host_only
@pytest.mark.parametrize("page_size", [1, 2, 3, 7, 64, 255, 256, 1000, (1 << 20) - 1, 1 << 20])
def test_the_page_divider_is_exact_at_page_edges(page_size):
    multiplier, shift = page_divider(page_size)
    top = (2**31 - 1) // page_size * page_size
    assert multiplier < 2**32
    for slot in (0, page_size - 1, page_size, top - 1, top, 2**31 - 1):
        assert (2 * slot * multiplier >> 32) >> shift == slot // page_size
