"""A decoder's later layers skip Triton's dispatch, and must launch just what it would."""

import json
from dataclasses import replace

import pytest
import torch

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.common.scheduler import table_size
from sglang_wavefill.ops.dense.api import DenseDecoder
from sglang_wavefill.planner.overrides import NO_OVERRIDES
from tests.helpers import DEVICE, overlay, run_python
from tests.ops.dense.helpers import assert_right, call_of, gqa


@pytest.mark.full
@pytest.mark.host_only
@pytest.mark.parametrize("triton", ["triton-3.6", "triton-3.8", "triton-newest"])
def test_a_repeat_launches_the_same_without_dispatch_and_other_strides_do_not(triton):
    done = run_python(
        "-m", "tests.ops.direct_launches", path=[overlay(triton)], TRITON_INTERPRET=None
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [*map(len, report.pop("eager_steps"))] == [5, 0]
    for name, (first, repeat, spread) in report.items():
        assert len(first["dispatched"]) == len(first["launched"]) > 0, name
        assert not repeat["dispatched"] and repeat["launched"] == first["launched"], name
        assert spread["dispatched"] == first["dispatched"], name


def test_a_call_like_the_last_in_all_but_alignment_is_still_refused():
    device, call = torch.device(DEVICE), call_of(kind := gqa(), [40])
    decoder = DenseDecoder(describe_gpu(device, 2), device, [kind], NO_OVERRIDES)
    table = call.indptr.new_empty(table_size(1))
    schedule = decoder.schedule(decoder.plan(kind.layer, 1), call.indptr, 40, table)
    shifted = call.q.new_zeros(call.q.numel() + 1)[1:].view_as(call.q)
    for q in (call.q, -call.q):
        assert_right(decoder.decode(schedule, replace(call, q=q)), replace(call, q=q))
        with pytest.raises(Unsupported, match="aligned"):
            decoder.decode(schedule, replace(call, q=shifted))
