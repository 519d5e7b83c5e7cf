"""Inputs that have broken other decode kernels. Outputs, scratch and unused slots hold NaN."""

from dataclasses import replace

import pytest
import torch

from sglang_wavefill.ops.dense.params import latent_and_rope
from sglang_wavefill.ops.dense.reference import with_caches
from tests.helpers import DEVICE, KERNELS, ints, on_gpu

from .helpers import (
    BF16,
    E4M3,
    FAMILIES,
    FP8_KEYS,
    KEYS,
    assert_right,
    drafting,
    each_key,
    flat_params,
    gqa,
    mla,
    params_of,
    solve,
    usual,
)

pytestmark = pytest.mark.parametrize("use_gluon", KERNELS)
families = pytest.mark.parametrize("family", FAMILIES)


@pytest.mark.full(sample=2)
@each_key(KEYS)
@pytest.mark.parametrize("lengths", [(5, 7, 9, 0), (0, 0, 5, 0, 0, 7)])
def test_empty_rows_are_exact_zeros(key, lengths, use_gluon):
    params = params_of(key, lengths)
    for parts in (1, 4):
        result = solve(params, use_gluon, parts)
        assert_right(result, params)
        assert (result[ints(lengths).repeat_interleave(params.tokens) == 0] == 0).all()


@each_key(KEYS)
def test_a_batch_with_no_keys_at_all(key, use_gluon):
    params = replace(params_of(key, (5, 7)), indptr=ints([0, 0, 0]))
    assert (solve(params, use_gluon, 3) == 0).all()


@each_key(KEYS)
def test_one_key_on_twenty_partitions(key, use_gluon):
    assert (solve(flat_params(key, {3: 2.5}, [[3]]), use_gluon, 20) == 2.5).all()


@pytest.mark.full(sample=2)
@each_key(KEYS + FP8_KEYS)
@pytest.mark.parametrize("junk", [0xFF, *on_gpu(0x7F)])
def test_junk_beyond_the_length_changes_no_bit(key, junk, use_gluon):
    dirty, clean = (params_of(key, [13], page_size=4, unused=byte) for byte in (junk, 0))
    dirty = replace(dirty, indices=torch.cat([dirty.indices, ints([0] * 40)]))
    assert torch.equal(solve(dirty, use_gluon, 2), solve(clean, use_gluon, 2))


@pytest.mark.full(sample=2)
@each_key(KEYS)
@pytest.mark.parametrize("absent", [-1, 6, 1 << 30])
def test_an_index_outside_the_cache_is_no_key(key, absent, use_gluon):
    params = flat_params(key, {5: 3.0}, [[5] + [absent] * 63, [absent]])
    for parts in (1, 4):
        first, second = solve(params, use_gluon, parts).chunk(2)
        assert (first == 3).all() and (second == 0).all()


@pytest.mark.full(sample=1)
@each_key(KEYS)
def test_repeats_are_bit_equal(key, use_gluon):
    params = params_of(key, (150, 11))
    assert torch.equal(solve(params, use_gluon, 3), solve(params, use_gluon, 3))


def test_an_int64_index_does_not_wrap_into_the_cache(use_gluon):
    params = flat_params(gqa(), {1: 1.0, 5: 3.0}, [[5, 1]])
    params = replace(params, indptr=params.indptr.long(), indices=params.indices.long())
    params.indices[1] += 1 << 32
    assert (solve(params, use_gluon, 1) == 3).all()


@each_key(on_gpu(*KEYS) or [gqa()])
@pytest.mark.parametrize("parts", [1, 2, 8, 33])
def test_a_sink_counts_once(key, parts, use_gluon):
    params = flat_params(key, {1: 1.0}, [[1, 1, 1]])
    params = replace(params, sinks=torch.zeros(key.spec.heads, device=DEVICE))
    assert (solve(params, use_gluon, parts) == 0.75).all()


@pytest.mark.full(sample=3)
@pytest.mark.parametrize("tokens", [1, *on_gpu(4)])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("group", [1, 3, 5, 6, 7, 12, 32])
def test_each_head_reads_its_own_kv_head(group, dim, tokens, use_gluon):
    params = flat_params(drafting(gqa(4 * group, 4, dim), tokens), {1: 0.0}, [[1] * 9])
    numbers = torch.arange(4, device=DEVICE)
    params.v_or_rope[1] = numbers[:, None]
    for parts in (1, 2):
        assert (solve(params, use_gluon, parts) == numbers.repeat_interleave(group)[:, None]).all()


@pytest.mark.parametrize("heads", [7, *on_gpu(3, 5, 6, 12, 32)])
def test_each_head_of_mla_has_its_own_result(heads, use_gluon):
    params = params_of(mla(heads), [9, 2])
    for parts in (1, 3):
        assert_right(solve(params, use_gluon, parts), params)


@pytest.mark.full(sample=1)
@families
@pytest.mark.parametrize("cache", [BF16, E4M3])
def test_one_requests_nan_stays_out_of_its_neighbours(family, cache, use_gluon):
    params = flat_params(
        usual(family, cache=cache), {1: 1.0, 2: torch.nan, 3: 3.0}, [[1] * 5, [2] * 3, [3] * 40]
    )
    for parts in (1, 2):
        before, spoilt, after = solve(params, use_gluon, parts)
        assert (before == 1).all() and spoilt.isnan().all() and (after == 3).all()


@pytest.mark.big
@each_key(FP8_KEYS + on_gpu(*KEYS))
def test_a_key_past_two_to_the_31_elements(key, use_gluon):
    params = flat_params(key, {2: 3.0}, [[2]])
    pool = params.k.new_empty((1 << 31) + 4_096)  # Barely touched.

    def spread(cache):
        return pool.as_strided(cache.shape, (1 << 30, *cache.stride()[1:])).copy_(cache)

    assert (solve(with_caches(params, spread), use_gluon, 1) == 3).all()


@families
def test_caches_and_queries_may_have_any_strides(family, use_gluon):
    params = params_of(usual(family), (40, 3, 70))

    def head_major(rows):
        wide = rows.new_full((rows.shape[1], len(rows) + 1, rows.shape[2] + 32), torch.nan)
        return wide.transpose(0, 1)[1:, :, 16:-16].copy_(rows)

    strided = replace(with_caches(params, head_major), q=head_major(params.q))
    assert torch.equal(solve(strided, use_gluon, 3), solve(params, use_gluon, 3))


def test_the_lists_need_not_start_at_zero(use_gluon):
    params = params_of(gqa(), (9, 40, 3))
    params = params.requests(1, 3)
    assert_right(solve(params, use_gluon, 3), params)


@pytest.mark.parametrize(
    ("indptr", "means"),
    [
        ([0, 900, 901], [1, 0]),
        ([-50, 3, 6], [1, 1]),
        ([5, 0, 5], [0, 1]),
        ([0, 1 << 30, 2], [1, 0]),
    ],
)
def test_a_wrong_indptr_reads_nothing_outside_the_indices(indptr, means, use_gluon):
    params = flat_params(gqa(), {1: 1.0, 2: 9.0}, [[2] * 60, [1] * 5, [2] * 900])
    params = replace(params, q=params.q[:2], indptr=ints(indptr), indices=params.indices[60:65])
    for parts in (1, 3):
        assert (solve(params, use_gluon, parts) == ints(means)[:, None, None]).all()


def test_mla_queries_may_come_in_two_tensors(use_gluon):
    params = params_of(usual("mla"), (40, 3))
    rope = latent_and_rope(torch.cat([params.q[..., :128], params.q_rope], -1), 128)[1]
    assert_right(solve(replace(params, q=params.q.clone(), q_rope=rope), use_gluon, 2), params)
