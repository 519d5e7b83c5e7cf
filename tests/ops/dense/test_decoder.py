"""The dense start-up check, and the decoder that an engine holds."""

from dataclasses import replace

import pytest
import torch

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common import selftest as verdict
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.common.scheduler import table_size
from sglang_wavefill.ops.dense import selftest as check
from sglang_wavefill.ops.dense.api import DenseDecoder
from sglang_wavefill.planner.overrides import Overrides
from tests.helpers import DEVICE, KERNELS, ints, on_gpu, with_kernel

from .helpers import KINDS, assert_right, call_of, drafting, each_kind, gqa

HERE = torch.device(DEVICE)
KIND = gqa(4, 1, 64, capped=True, sinks_dtype=torch.float32)


def build(*kinds, sms=None, tuned=KERNELS[-1], **overrides):
    return with_kernel(
        tuned, DenseDecoder, describe_gpu(HERE, sms), HERE, kinds, Overrides(**overrides)
    )


def decode(decoder, call, layer=KIND.layer):
    table, plan = ints([-1] * table_size(call.batch)), decoder.plan(layer, call.batch)
    return decoder.decode(decoder.schedule(plan, call.indptr, len(call.indices), table), call)


@pytest.mark.full(sample=2)
@pytest.mark.parametrize("tuned", KERNELS)
@each_kind([KIND, *on_gpu(*KINDS[1:])])
@pytest.mark.parametrize("sms", [1, 7, 48, 188, 1_000])
def test_any_sm_count_gives_right_values(sms, kind, tuned):
    decoder, call = build(kind, sms=sms, tuned=tuned), call_of(kind, (300, 0, 41))
    assert 0 < decoder.checked_error <= verdict.TOLERANCE
    assert_right(decode(decoder, call, kind.layer), call)


@pytest.mark.parametrize("tuned", KERNELS)
@pytest.mark.parametrize("tokens", [1, *on_gpu(4)])
def test_each_layer_kind_has_its_own_plan_and_they_share_scratch(tokens, tuned):
    kinds = [drafting(gqa(4, kv_heads, 64), tokens) for kv_heads in (1, 4)]
    decoder = build(*kinds, sms=2, tuned=tuned)
    assert [decoder.plan(kind.layer, 1).parts for kind in kinds] == [4, 2]
    for kind in kinds:
        call = call_of(kind, [200])
        assert_right(decode(decoder, call, kind.layer), call)


def test_the_check_leaves_the_random_stream_alone():
    before = torch.get_rng_state()
    build(KIND)
    assert torch.equal(torch.get_rng_state(), before)


FAULTS = {
    "no sinks": lambda call: replace(call, sinks=None),
    "no cap": lambda call: replace(call, cap=None),
    "no value scale": lambda call: replace(call, v_scale=1.0),
    "-1 read as slot 0": lambda call: replace(call, indices=call.indices.clamp(min=0)),
    "values for keys": lambda call: replace(call, k=call.v_or_rope),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_check_catches(fault, monkeypatch):
    real = check.launch_dense
    monkeypatch.setattr(check, "launch_dense", lambda call, *rest: real(fault(call), *rest))
    with pytest.raises(Unsupported, match="4/1x64 failed the start-up check: relative error"):
        build(KIND)


def test_the_check_catches_a_merge_that_does_nothing(monkeypatch):
    launcher = "sglang_wavefill.ops.dense.launch.merge_launcher"
    monkeypatch.setattr(launcher, lambda *_, **__: lambda *_: None)
    with pytest.raises(Unsupported, match="failed the start-up check"):
        build(KIND)


@pytest.mark.parametrize("translated", [False, True])
def test_the_check_of_packing_catches_a_short_window(translated, monkeypatch):
    check.check_packing(HERE, translated)
    real = check.launch_packing
    monkeypatch.setattr(
        check, "launch_packing", lambda *a, **k: real(*a[:3], a[3] - 1, *a[4:], **k)
    )
    with pytest.raises(Unsupported, match="packs index lists failed"):
        check.check_packing(HERE, translated)


def test_a_kind_that_was_not_announced_is_checked_before_it_serves(monkeypatch):
    decoder, call = build(gqa(4, 1, 64), sms=1), call_of(KIND, [50])
    with monkeypatch.context() as patch:
        patch.setattr(check, "launch_dense", lambda *_: None)
        with pytest.raises(Unsupported, match="failed the start-up check"):
            decode(decoder, call)
    assert_right(decode(decoder, call), call)


def test_a_call_of_another_shape_than_its_schedule_is_refused():
    with pytest.raises(Unsupported, match="8/2x128, not 1 of 4/1x64"):
        decode(build(KIND), call_of(gqa(), [5]))
