"""The dense start-up check, and the decoder that an engine holds."""

from dataclasses import replace

import pytest
import torch

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common import selftest as common_selftest
from sglang_wavefill.ops.dense import selftest as dense_selftest
from tests.helpers import DEVICE, KERNELS, on_gpu

from .helpers import (
    KEYS,
    assert_right,
    by_decoder,
    dense_decoder,
    drafting,
    each_key,
    gqa,
    params_of,
)

HERE = torch.device(DEVICE)
KEY = gqa(4, 1, 64, capped=True, sinks_dtype=torch.float32)


@pytest.mark.full(sample=2)
@pytest.mark.parametrize("use_gluon", KERNELS)
@each_key([KEY, *on_gpu(*KEYS[1:])])
@pytest.mark.parametrize("sms", [1, 7, 48, 188, 1_000])
def test_any_sm_count_gives_right_values(sms, key, use_gluon):
    decoder, params = dense_decoder(key, sms=sms, use_gluon=use_gluon), params_of(key, (300, 0, 41))
    assert 0 < decoder.checked_error <= common_selftest.TOLERANCE
    assert_right(by_decoder(decoder, params, key.spec), params)


@pytest.mark.parametrize("use_gluon", KERNELS)
@pytest.mark.parametrize("tokens", [1, *on_gpu(4)])
def test_each_layer_kind_has_its_own_plan_and_they_share_scratch(tokens, use_gluon):
    keys = [drafting(gqa(4, kv_heads, 64), tokens) for kv_heads in (1, 4)]
    decoder = dense_decoder(*keys, sms=2, use_gluon=use_gluon)
    assert [decoder.plan(1, key.spec).partitions for key in keys] == [4, 2]
    for key in keys:
        params = params_of(key, [200])
        assert_right(by_decoder(decoder, params, key.spec), params)


def test_the_check_leaves_the_random_stream_alone():
    before = torch.get_rng_state()
    dense_decoder(KEY)
    assert torch.equal(torch.get_rng_state(), before)


FAULTS = {
    "no sinks": lambda params: replace(params, sinks=None),
    "no cap": lambda params: replace(params, cap=None),
    "no value scale": lambda params: replace(params, v_scale=1.0),
    "-1 read as slot 0": lambda params: replace(params, indices=params.indices.clamp(min=0)),
    "values for keys": lambda params: replace(params, k=params.v_or_rope),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_check_catches(fault, monkeypatch):
    real = dense_selftest.launch_dense
    monkeypatch.setattr(
        dense_selftest, "launch_dense", lambda params, *rest, lse: real(fault(params), *rest)
    )
    with pytest.raises(Unsupported, match="4/1x64 failed the start-up check: relative error"):
        dense_decoder(KEY)


def test_the_check_catches_a_merge_that_does_nothing(monkeypatch):
    launcher = "sglang_wavefill.ops.dense.launch.merge_launcher"
    monkeypatch.setattr(launcher, lambda *_, **__: lambda *_: None)
    with pytest.raises(Unsupported, match="failed the start-up check"):
        dense_decoder(KEY)


@pytest.mark.parametrize("translated", [False, True])
def test_the_check_of_packing_catches_a_short_window(translated, monkeypatch):
    dense_selftest.check_packing(HERE, translated)
    real = dense_selftest.launch_packing
    monkeypatch.setattr(
        dense_selftest, "launch_packing", lambda *a, **k: real(*a[:3], a[3] - 1, *a[4:], **k)
    )
    with pytest.raises(Unsupported, match="packs index lists failed"):
        dense_selftest.check_packing(HERE, translated)


def test_a_kernel_key_that_was_not_announced_is_checked_before_it_serves(monkeypatch):
    decoder, params = dense_decoder(gqa(4, 1, 64), sms=1), params_of(KEY, [50])
    with monkeypatch.context() as patch:
        patch.setattr(dense_selftest, "launch_dense", lambda *_, lse: None)
        with pytest.raises(Unsupported, match="failed the start-up check"):
            by_decoder(decoder, params)
    assert_right(by_decoder(decoder, params), params)


def test_a_call_of_another_shape_than_its_schedule_is_refused():
    with pytest.raises(Unsupported, match=r"q must be \[1, 4, 64\], not \[1, 8, 128\]"):
        by_decoder(dense_decoder(KEY), params_of(gqa(), [5]))
