"""Chains of draft tokens, which share their request's keys."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from sglang_wavefill import gqa_decode, mla_decode
from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.ops.dense.params import DenseParams, latent_and_rope
from sglang_wavefill.ops.dense.reference import dense_decode_reference, full_rows
from sglang_wavefill.ops.dense.selftest import check_packing
from tests.helpers import DEVICE, KERNELS, assert_matches, ints, on_gpu

from .helpers import (
    E4M3,
    E5M2,
    FP16,
    assert_right,
    by_public_function,
    drafting,
    each_key,
    gqa,
    mla,
    params_of,
    solve,
)

KEYS = {
    "16 queries": drafting(gqa(8, 2), 4),
    "a group of 7": drafting(gqa(14, 2, 64, sinks_dtype=torch.float32), 3),
    "a window": drafting(gqa(16, 2, 192, 128, capped=True), 5, window=20),
    "a narrow window": drafting(gqa(2, 2, 80, dtype=FP16), 4, window=2),
    "dim 256": drafting(gqa(8, 1, 256), 4),
    "dim 512": drafting(gqa(8, 1, 512), 4),
    "FP8": drafting(gqa(8, 1, cache=E4M3), 4),
    "FP8, dim 256": drafting(gqa(12, 2, 256, cache=E4M3, sinks_dtype=FP16, live_scales=True), 4),
    "FP8, a window": drafting(gqa(7, 1, 192, 80, FP16, E5M2, capped=True), 3, window=20),
    "FP8, 40 queries": drafting(gqa(8, 1, 256, cache=E4M3), 5),
    "MLA": drafting(mla(16), 4),
    "MLA past a head tile": drafting(mla(24, 128, 32), 3),
}
each_kernel = pytest.mark.parametrize("use_gluon", KERNELS)


@pytest.mark.full(sample=3)
@each_kernel
@pytest.mark.parametrize("parts", [1, 7])
@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_each_draft_token_matches_the_reference(key, parts, use_gluon):
    params = params_of(key, [150, 0, key.spec.tokens, 2, 66, 0])
    params.indices[3:140:7] = -1
    assert_right(solve(params, use_gluon, parts), params)


@pytest.mark.full
@each_kernel
@pytest.mark.parametrize("segments", [2, 3, 8, 9, 32, 33, 128, 129])
def test_each_level_of_the_tall_kernels_merge(segments, use_gluon):
    params = params_of(drafting(gqa(6, 1, 64, sinks_dtype=torch.float32), 3), [200])
    assert_right(solve(params, use_gluon, segments), params)


def test_the_reference_is_that_of_single_tokens_on_their_own_lists():
    params = params_of(drafting(gqa(4, 2, 32), 3, window=4), [9])
    lists = torch.cat([params.indices[3:7], params.indices[4:8], params.indices[5:9]])
    singles = replace(params, indptr=ints([0, 4, 8, 12]), indices=lists, tokens=1, window=0)
    assert torch.equal(dense_decode_reference(params), dense_decode_reference(singles))


@pytest.mark.full
@each_key(
    [
        *(drafting(gqa(heads, 1, 16), 4, window) for heads in (2, 8) for window in (0, 128)),
        drafting(gqa(2, 1, 16), 1, 128),
        *on_gpu(drafting(mla(), 4)),
    ]
)
@pytest.mark.parametrize("through", ["function", *on_gpu("plain")])
def test_each_row_is_the_mean_of_the_positions_that_it_may_see(key, through):
    spec, window = key.spec, key.spec.window
    prefixes, drafts = [0, 62, 4_096 if INTERPRETED else 131_072], spec.tokens
    lengths = [prefix + drafts for prefix in prefixes] + [0]  # The last request is padding.
    # Counted from each prefix's end and capped, so that one key too many shows in 16 bits.
    values = [(torch.arange(n + drafts) - n).clamp(min=-1).add(1) * 2.0**10 for n in prefixes]
    v = torch.cat(values).to(DEVICE, torch.bfloat16)[:, None, None].repeat(1, 1, spec.dim)
    q = v.new_zeros(len(lengths) * drafts, spec.heads, spec.dim)
    tensors = q, None, torch.zeros_like(v), v
    if spec.mla:
        tensors = *latent_and_rope(q, spec.v_dim), *latent_and_rope(v, spec.v_dim)
    lists = ints([0, *accumulate(lengths)]), ints(range(len(v)))
    params = DenseParams(*tensors, *lists, 1.0, tokens=drafts, window=window)
    result = by_public_function(params) if through == "function" else solve(params, False, 1)
    means = [
        each[: prefix + token + 1][-window:].double().mean()
        for prefix, each in zip(prefixes, values, strict=True)
        for token in range(drafts)
    ]
    expected = torch.tensor(means + [0] * drafts, device=DEVICE)
    assert_matches(result, expected[:, None, None].expand(params.out_shape))


def test_one_token_may_have_a_window_too():
    params = replace(params_of(gqa(), [40, 3]), window=5)
    lists = params.k, params.v_or_rope, params.indptr, params.indices
    assert_right(gqa_decode(params.q, *lists, sm_scale=params.scale, window=5), params)


def test_mla_decode_verifies_into_a_strided_out():
    params = params_of(drafting(mla(8), 3), [70, 5])
    out = params.q.new_full((6, 12, 512), torch.nan)
    mla_decode(
        full_rows(params.q, params.q_rope), full_rows(params.k, params.v_or_rope),
        params.indptr, params.indices,
        sm_scale=params.scale, draft_tokens=3, nsplit=2, out=out[:, :8],
    )  # fmt: skip
    assert_right(out[:, :8], params)
    assert out[:, 8:].isnan().all()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"draft_tokens": 0}, "draft_tokens"),
        ({"draft_tokens": 17}, "draft_tokens"),
        ({"draft_tokens": 3}, "draft_tokens=3 does not divide"),
        ({"draft_tokens": 2}, "kv_indptr"),
        ({"window": -1}, "window"),
    ],
)
def test_bad_options_are_refused_by_name(options, named):
    params = params_of(gqa(), [4] * 4)
    with pytest.raises(ValueError, match=named):
        gqa_decode(
            params.q,
            params.k,
            params.v_or_rope,
            params.indptr,
            params.indices,
            sm_scale=1,
            **options,
        )


@pytest.mark.parametrize("drafts", [1, 4])
def test_lists_are_packed_with_their_drafts(drafts):
    check_packing(torch.device(DEVICE), translated=True, drafts=drafts)  # It raises if they differ.
