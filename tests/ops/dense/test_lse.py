"""The dense kernels' log-sum-exp, and the merge's, against float64."""

import math
from dataclasses import replace

import pytest
import torch

from sglang_wavefill.ops.dense.reference import dense_decode_reference, moved
from tests.helpers import KERNELS, assert_lse_matches, assert_matches, on_gpu

from .helpers import E4M3, E5M2, FP16, drafting, gqa, mla, params_of, solve

pytestmark = pytest.mark.parametrize("use_gluon", KERNELS)
SINKS = {"sinks_dtype": torch.float32}
# Draft tokens that make more than 16 queries take the tall kernel.
KEYS = [
    gqa(2, 1, 64, cache=E4M3),
    drafting(gqa(2, 1, 64, dtype=FP16, capped=True, sinks_dtype=FP16), 3),
    *on_gpu(
        gqa(),
        gqa(40, 2, 64, dtype=FP16, **SINKS),
        gqa(16, 1, 256, cache=E5M2, capped=True, live_scales=True, **SINKS),
        mla(20),
        mla(cache=E4M3),
        drafting(gqa(16, 2, **SINKS), 4),
        drafting(gqa(12, 1, dtype=FP16), 3, window=20),
        drafting(mla(20), 4),
    ),
]


def check(params, use_gluon, parts):
    lse = params.q.new_full(params.out_shape[:2], math.nan, dtype=torch.float32)
    out = solve(params, use_gluon, parts, lse=lse)
    expected, expected_lse = dense_decode_reference(moved(params, "cpu"), return_lse=True)
    assert_lse_matches(lse.cpu(), expected_lse)
    assert_matches(out.cpu(), expected)
    return lse


@pytest.mark.parametrize("key", KEYS, ids=lambda key: f"{key.spec} {key.dtype}")
def test_whole_and_split_requests_with_and_without_keys(key, use_gluon):
    """Request 1 is empty, 2 lists only -1, and 3 has a key for its last draft token alone."""
    params = replace(params_of(key, (70, 0, 60, 1, 9)), v_scale=0.3)
    params.indices[70:130] = -1
    tokens = params.tokens
    for parts in (1, 5, *on_gpu(40)):
        without_keys = check(params, use_gluon, parts)[tokens : 4 * tokens - 1]
        assert (without_keys == (-math.inf if params.sinks is None else params.sinks.float())).all()


@pytest.mark.parametrize("key", [KEYS[0], *on_gpu(*KEYS[2:])], ids=lambda key: str(key.spec))
def test_each_level_of_the_merge(key, use_gluon):
    params = params_of(key, [300])
    for parts in (17, *on_gpu(2, 3, 5, 9, 33, 65, 129)):
        check(params, use_gluon, parts)


@pytest.mark.parametrize(
    "key",
    [gqa(4, 1, 64, **SINKS), *on_gpu(gqa(dtype=FP16, **SINKS), drafting(gqa(16, 2, **SINKS), 4))],
    ids=lambda key: str(key.spec),
)
def test_logits_and_sinks_far_from_zero(key, use_gluon):
    params = replace(params_of(key, (40, 0, 5)), scale=3.0)
    params.sinks[:3] = torch.tensor([1e4, -math.inf, -1e4])
    for parts in (1, 3):
        check(params, use_gluon, parts)


def test_nan_logits_are_not_taken_for_a_row_without_keys(use_gluon):
    """`merge_states` ignores the output of such a row, and would hide the NaN."""
    params = params_of(KEYS[0], [40])
    params.q.fill_(math.nan)
    for parts in (1, 2):
        lse = params.q.new_full(params.out_shape[:2], -math.inf, dtype=torch.float32)
        assert solve(params, use_gluon, parts, lse=lse).isnan().all()
        assert not lse.isneginf().any()
