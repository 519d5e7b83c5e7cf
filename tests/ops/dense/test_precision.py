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
    FP8_KINDS,
    FP16,
    KINDS,
    assert_right,
    call_of,
    drafting,
    each_kind,
    flat_call,
    gqa,
    mla,
    solve,
)

pytestmark = pytest.mark.parametrize("tuned", KERNELS)
FP16_KINDS = [gqa(dtype=FP16), *on_gpu(mla(dtype=FP16), drafting(gqa(8, 1, dtype=FP16), 4))]
SPLIT_KINDS = [gqa(32, 8), mla(), *FP16_KINDS, *on_gpu(*KINDS[2:], *FP8_KINDS)]
SPLIT_KINDS += on_gpu(gqa(dtype=FP16, cache=E4M3))


@pytest.mark.full
@each_kind(SPLIT_KINDS)
def test_splitting_adds_under_5_percent_to_the_error(kind, tuned):
    lengths, splits = ([128] * 2, [4]) if INTERPRETED else ([8_192] * 4, [16, 64])
    call = call_of(kind, lengths)
    unsplit, *split = (solve(call, tuned, len(lengths) * nsplit) for nsplit in (1, *splits))
    assert_splitting_costs_little(unsplit, split, dense_decode_reference(call))


@each_kind(on_gpu(*KINDS) or [gqa()])
@pytest.mark.parametrize("size", [2.0**-60, 2.0**60])
def test_partial_results_have_the_range_of_bf16(kind, size, tuned):
    call = call_of(kind, [70, 9])
    call = replace(with_caches(call, lambda cache: cache * size), scale=call.scale / size)
    assert_right(solve(call, tuned, 4), call)


@each_kind(FP16_KINDS)
def test_a_nan_survives_in_a_partial_result_of_integers(kind, tuned):
    call = flat_call(kind, {1: 1.0, 2: 1.0}, [[1] * 40 + [2]])
    call.values[2, :, 5] = torch.nan
    assert solve(call, tuned, 2)[..., 5].isnan().all()


@pytest.mark.full(sample=1)
@each_kind([*FP8_KINDS, gqa(cache=E5M2)])
def test_one_channel_of_a_query_may_be_past_the_range_of_fp16(kind, tuned):
    call = replace(call_of(kind, [70, 9]), scale=1e-4)
    call.q[:, 1, 3] = 1e5
    if call.q_rope is not None:
        call.q_rope[:, 2, 3] = -1e5
    for parts in (1, 4):
        assert_right(solve(call, tuned, parts), call)


@each_kind(FP8_KINDS)
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_a_whole_query_may_be_outside_the_range_of_fp16(kind, size, tuned):
    call = call_of(kind, [70, 9])
    for q in (call.q, call.q_rope)[: 1 + kind.layer.mla]:
        q *= size
    call = replace(call, scale=call.scale / size)
    assert_right(solve(call, tuned, 1), call)


@each_kind(FP8_KINDS)
def test_one_huge_head_leaves_the_others_their_precision(kind, tuned):
    call = call_of(kind, [70])
    call.q[:, 0] *= 2.0**40
    assert_right(solve(call, tuned, 1), call)


@each_kind([*FP16_KINDS, *on_gpu(*FP8_KINDS)])
def test_many_faint_keys_still_count(kind, tuned):
    """The first key scores 18 nats above the rest, and its value is far smaller than theirs."""
    keys, first_value = (2_048, 1 / 4_096) if INTERPRETED else (131_072, 1 / 64)
    call = flat_call(kind, {1: first_value, 2: 1.0}, [[1] + [2] * (keys - 1)])
    q, scored = (call.q_rope, call.v_or_rope) if kind.layer.mla else (call.q, call.k)
    q[..., 0] = 18
    scored[1:3, :, 0] = torch.tensor([[1.0], [0.0]]).to(scored)
    assert_right(solve(call, tuned, 1), call)
