"""`gqa_decode` and `mla_decode`, as a user calls them."""

import pytest
import torch

from sglang_wavefill import gqa_decode, mla_decode
from sglang_wavefill.ops.dense import decoder
from tests.helpers import DEVICE, assert_matches, ints

from .helpers import BF16, E4M3, FP16


def normal(*shape, dtype=BF16):
    generator = torch.Generator(DEVICE).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device=DEVICE).to(dtype)


def gqa_arguments(**changes):
    caches = {"k_cache": normal(60, 2, 128), "v_cache": normal(60, 2, 64)}
    lists = {"kv_indptr": ints([0, 50, 53]), "kv_indices": ints([*range(59, 6, -1)])}
    return {"q": normal(2, 8, 128), **caches, **lists, "sm_scale": 0.1} | changes


def mla_arguments(**changes):
    arguments = gqa_arguments(q=normal(2, 16, 576), kv_cache=normal(60, 1, 576), sm_scale=0.04)
    del arguments["k_cache"], arguments["v_cache"]
    return arguments | changes


def by_torch(q, k, v, kv_indptr, kv_indices, sm_scale):
    """Independent of our own reference."""
    rows = [
        torch.nn.functional.scaled_dot_product_attention(
            *(x.double().transpose(0, 1) for x in (query[None], k[slots], v[slots])),
            scale=sm_scale,
            enable_gqa=True,
        )[:, 0]
        for query, slots in zip(q, kv_indices.split(kv_indptr.diff().tolist()), strict=True)
    ]
    return torch.stack(rows)


@pytest.mark.full(sample=1)
@pytest.mark.parametrize("nsplit", [None, 1, 3])
def test_gqa_agrees_with_torch(nsplit):
    arguments = gqa_arguments()
    result = gqa_decode(**arguments, nsplit=nsplit)
    assert result.dtype == BF16
    assert_matches(result, by_torch(*arguments.values()))
    assert torch.equal(result, gqa_decode(**arguments, nsplit=nsplit))


def test_gqa_scales_an_fp8_cache():
    q, k, v, *rest = gqa_arguments().values()
    k, v = (k * 8).to(E4M3), (v * 30).to(E4M3)
    result = gqa_decode(q, k, v, *rest[:2], sm_scale=0.1, k_scale=0.125, v_scale=0.03)
    assert_matches(result, by_torch(q, k.double() * 0.125, v.double() * 0.03, *rest))


def test_the_cap_bends_scaled_logits_and_spares_the_sink():
    q, k = torch.ones(1, 1, 64, dtype=FP16, device=DEVICE), normal(2, 1, 64, dtype=FP16)
    k[0], k[1] = 1, 0
    options = {"sm_scale": 0.5, "k_scale": 0.25, "logit_cap": 3.0, "sinks": ints([4]).float()}
    result = gqa_decode(q, k, k, ints([0, 2]), ints([0, 1]), **options)
    logits = torch.stack([3 * torch.tensor(8 / 3).tanh(), *torch.tensor([0.0, 4.0])])
    assert result.unique().item() == pytest.approx(logits.softmax(0)[0].item(), rel=2e-3)


@pytest.mark.full(sample=1)
@pytest.mark.parametrize(("dtype", "kv_scale"), [(BF16, 1.0), (E4M3, 0.6)])
def test_mla_agrees_with_torch(dtype, kv_scale):
    given = mla_arguments(kv_cache=normal(60, 1, 576, dtype=dtype))
    keys = given["kv_cache"].double() * kv_scale
    wanted = by_torch(
        given["q"], keys, keys[..., :512], given["kv_indptr"], given["kv_indices"], 0.04
    )
    assert_matches(mla_decode(**given, kv_scale=kv_scale), wanted)


@pytest.mark.full
def test_out_may_be_a_view_and_nothing_beside_it_is_written():
    whole = torch.full((8, 3, 80), 7.0, dtype=BF16, device=DEVICE)
    out = whole.transpose(0, 1)[:2, :, :64]
    assert gqa_decode(**gqa_arguments(), out=out) is out
    assert torch.equal(out, gqa_decode(**gqa_arguments()))
    assert (whole[:, 2] == 7).all() and (whole[..., 64:] == 7).all()


def test_rows_that_are_not_aligned_are_served():
    arguments = gqa_arguments(k_cache=normal(60, 2, 131)[..., 3:])
    assert_matches(gqa_decode(**arguments), by_torch(*arguments.values()))


def test_no_requests_and_no_keys():
    none = gqa_decode(**gqa_arguments(q=normal(0, 8, 128), kv_indptr=ints([0])))
    empty = gqa_decode(**gqa_arguments(kv_indptr=ints([0, 0, 0]), kv_indices=ints([])))
    assert none.shape == (0, 8, 64) and empty.shape == (2, 8, 64) and (empty == 0).all()


def test_nsplit_sets_the_partitions(monkeypatch):
    launches = []
    monkeypatch.setattr(decoder, "launch_dense", lambda *a, **_: launches.append(a[4]))
    for nsplit in (1, 7, 10**6):
        gqa_decode(**gqa_arguments(), nsplit=nsplit)
    assert [plan.partitions for plan in launches[-3:]] == [2, 14, 256]


GQA_MISTAKES = [
    ("q", {"q": normal(2, 8, 128, dtype=torch.float32)}),
    ("q", {"q": normal(2, 1024)}),
    ("q", {"q": normal(2, 128, 8).transpose(1, 2)}),
    ("33 heads do not divide among 2", {"q": normal(2, 33, 128)}),
    ("k_cache", {"k_cache": normal(60, 2, 64)}),
    ("k_cache", {"k_cache": normal(60, 2, 128, dtype=FP16)}),
    ("k_cache is on meta", {"k_cache": normal(60, 2, 128).to("meta")}),
    ("v_cache", {"v_cache": normal(59, 2, 64)}),
    ("v_cache", {"v_cache": normal(60, 2, 64, dtype=E4M3)}),
    ("v_cache.*value dim 72", {"v_cache": normal(60, 2, 72)}),
    ("v_cache.*value dim 512", {"v_cache": normal(60, 2, 512)}),
    ("kv_indptr", {"kv_indptr": ints([0, 50])}),
    ("kv_indptr", {"kv_indptr": [0, 50, 53]}),
    ("kv_indices", {"kv_indices": ints([1]).float()}),
    ("kv_indices", {"kv_indices": ints([*range(9)])[::2]}),
    ("sinks", {"sinks": normal(2)}),
    ("sm_scale", {"sm_scale": float("nan")}),
    ("k_scale", {"k_scale": torch.ones(2, device=DEVICE)}),
    ("v_scale", {"v_scale": None}),
    ("logit_cap", {"logit_cap": -1}),
    ("logit_cap", {"logit_cap": 1e6}),
    ("nsplit", {"nsplit": 0}),
    ("out", {"out": normal(2, 8, 128)}),
    ("out", {"out": normal(1, 8, 64).expand(2, -1, -1)}),
]
MLA_MISTAKES = [
    ("kv_cache", {"kv_cache": normal(60, 2, 576)}),
    ("kv_cache", {"kv_cache": normal(60, 576)}),
    ("v_dim", {"v_dim": 600}),
    ("v_dim 576", {"v_dim": 576}),
    ("RoPE dim 320", {"v_dim": 256}),
    ("kv_scale", {"kv_scale": float("inf")}),
    ("512 heads", {"q": normal(2, 512, 576)}),
]


@pytest.mark.parametrize(("named", "change"), GQA_MISTAKES)
def test_gqa_names_a_bad_argument(named, change):
    with pytest.raises(ValueError, match=rf"(^|\W){named}\b"):
        gqa_decode(**gqa_arguments(**change))


@pytest.mark.parametrize(("named", "change"), MLA_MISTAKES)
def test_mla_names_a_bad_argument(named, change):
    with pytest.raises(ValueError, match=rf"(^|\W){named}\b"):
        mla_decode(**mla_arguments(**change))
