"""What splitting a request, and computing in float16, may add to the error: next to nothing."""

from dataclasses import replace

import pytest
import torch

from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.ops.dense.reference import dense_decode_reference, with_caches
from tests.helpers import KERNELS, assert_splitting_costs_little, on_gpu

from .helpers import (
    E4M3,
    E5M2,
    FP8_KEYS,
    FP16,
    KEYS,
    assert_right,
    drafting,
    each_key,
    flat_params,
    gqa,
    mla,
    params_of,
    solve,
)

pytestmark = pytest.mark.parametrize("use_gluon", KERNELS)
FP16_KEYS = [gqa(dtype=FP16), *on_gpu(mla(dtype=FP16), drafting(gqa(8, 1, dtype=FP16), 4))]
SPLIT_KEYS = [gqa(32, 8), mla(), *FP16_KEYS, *on_gpu(*KEYS[2:], *FP8_KEYS)]
SPLIT_KEYS += on_gpu(gqa(dtype=FP16, cache=E4M3))


@pytest.mark.full
@each_key(SPLIT_KEYS)
def test_splitting_adds_under_5_percent_to_the_error(key, use_gluon):
    lengths, splits = ([128] * 2, [4]) if INTERPRETED else ([8_192] * 4, [16, 64])
    params = params_of(key, lengths)
    unsplit, *split = (solve(params, use_gluon, len(lengths) * nsplit) for nsplit in (1, *splits))
    assert_splitting_costs_little(unsplit, split, dense_decode_reference(params))


@each_key(on_gpu(*KEYS) or [gqa()])
@pytest.mark.parametrize("size", [2.0**-60, 2.0**60])
def test_partial_results_have_the_range_of_bf16(key, size, use_gluon):
    params = params_of(key, [70, 9])
    params = replace(with_caches(params, lambda cache: cache * size), scale=params.scale / size)
    assert_right(solve(params, use_gluon, 4), params)


@each_key(FP16_KEYS)
def test_a_nan_survives_in_a_partial_result_of_integers(key, use_gluon):
    params = flat_params(key, {1: 1.0, 2: 1.0}, [[1] * 40 + [2]])
    params.values[2, :, 5] = torch.nan
    assert solve(params, use_gluon, 2)[..., 5].isnan().all()


@pytest.mark.full(sample=1)
@each_key([*FP8_KEYS, gqa(cache=E5M2)])
def test_one_channel_of_a_query_may_be_past_the_range_of_fp16(key, use_gluon):
    params = replace(params_of(key, [70, 9]), scale=1e-4)
    params.q[:, 1, 3] = 1e5
    if params.q_rope is not None:
        params.q_rope[:, 2, 3] = -1e5
    for parts in (1, 4):
        assert_right(solve(params, use_gluon, parts), params)


@each_key(FP8_KEYS)
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_a_whole_query_may_be_outside_the_range_of_fp16(key, size, use_gluon):
    params = params_of(key, [70, 9])
    for q in (params.q, params.q_rope)[: 1 + key.spec.mla]:
        q *= size
    params = replace(params, scale=params.scale / size)
    assert_right(solve(params, use_gluon, 1), params)


@each_key(FP8_KEYS)
def test_one_huge_head_leaves_the_others_their_precision(key, use_gluon):
    params = params_of(key, [70])
    params.q[:, 0] *= 2.0**40
    assert_right(solve(params, use_gluon, 1), params)


@each_key([*FP16_KEYS, *on_gpu(*FP8_KEYS)])
def test_many_faint_keys_still_count(key, use_gluon):
    """The first key scores 18 nats above the rest, and its value is far smaller than theirs."""
    keys, first_value = (2_048, 1 / 4_096) if INTERPRETED else (131_072, 1 / 64)
    params = flat_params(key, {1: first_value, 2: 1.0}, [[1] + [2] * (keys - 1)])
    q, scored = (params.q_rope, params.v_or_rope) if key.spec.mla else (params.q, params.k)
    q[..., 0] = 18
    scored[1:3, :, 0] = torch.tensor([[1.0], [0.0]]).to(scored)
    assert_right(solve(params, use_gluon, 1), params)
