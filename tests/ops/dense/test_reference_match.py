"""Both dense kernels, and the merge, against float64 on random data."""

import math
from dataclasses import replace

import pytest
import torch

from sglang_wavefill.ops.dense.reference import dense_decode_reference
from tests.helpers import KERNELS

from .helpers import E4M3, E5M2, FAMILIES, FP16, assert_right, gqa, mla, params_of, solve, usual

pytestmark = pytest.mark.parametrize("use_gluon", KERNELS)
LENGTHS = (150, 1, 0, 33, 64, 7)
KEYS = [
    *(gqa(4, 2, dim) for dim in (16, 64, 80, 96, 128, 192, 256, 512)),
    *(gqa(4, 2, dim, cache=E4M3) for dim in (64, 80, 128, 256, 512)),
    gqa(4, 2, 192, 128),
    gqa(16, 1, 192, 128, cache=E4M3),
    gqa(2, 2, 64, 256),
    gqa(dtype=FP16),
    gqa(dtype=FP16, cache=E5M2),
    gqa(cache=E5M2, live_scales=True),
    gqa(capped=True, sinks_dtype=torch.float32),
    gqa(dim=64, cache=E4M3, sinks_dtype=torch.bfloat16),
    *(mla(heads) for heads in (8, 16, 20, 128)),
    mla(dtype=FP16),
    mla(cache=E4M3),
    mla(8, dtype=FP16, cache=E5M2),
    mla(4, v_dim=32, rope=0),
    mla(40, v_dim=256, rope=32),
]


@pytest.mark.full(sample=8)
@pytest.mark.parametrize("key", KEYS, ids=lambda key: f"{key.spec} {key.cache_dtype}")
def test_every_shape_and_dtype_split_and_unsplit(key, use_gluon):
    params = replace(params_of(key, LENGTHS), v_scale=0.3)
    for parts in (1, 5):
        assert_right(solve(params, use_gluon, parts), params)


@pytest.mark.parametrize("segments", [2, 4, 5, 16, 17, 64, 65])
def test_each_level_of_the_merge_to_its_edge(segments, use_gluon):
    params = params_of(gqa(2, 1, 64, sinks_dtype=torch.float32), [200])
    assert_right(solve(params, use_gluon, segments), params)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_many_short_requests_share_tiles(family, use_gluon):
    params = params_of(usual(family), [3, 1, 0, 0, 17, 2, 40, 1, 1, 90, 5, 16, 32, 0])
    for parts in (1, 3):
        assert_right(solve(params, use_gluon, parts), params)


@pytest.mark.parametrize(("family", "block_h"), [("gqa", 16), ("mla", 8)])
def test_a_pinned_head_tile(family, block_h, use_gluon):
    params = params_of(usual(family), LENGTHS)
    assert_right(solve(params, use_gluon, 3, block_h=block_h), params)


@pytest.mark.parametrize("capped", [False, True])
def test_logits_far_from_zero(capped, use_gluon):
    params = params_of(gqa(capped=capped, sinks_dtype=torch.float32), LENGTHS)
    params = replace(params, scale=30.0, cap=50.0 if capped else None)
    params.sinks[0], params.sinks[1] = 1e4, -math.inf
    assert_right(solve(params, use_gluon, 4), params)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_finite_fp8_value_is_exact(dtype, use_gluon):
    params = params_of(gqa(4, 2, 256, cache=dtype), [1])
    every = torch.arange(256, dtype=torch.uint8, device=params.q.device)
    params.v_or_rope.view(torch.uint8)[1] = every * every.view(dtype).float().isfinite()
    assert torch.equal(solve(params, use_gluon, 1).double(), dense_decode_reference(params))
