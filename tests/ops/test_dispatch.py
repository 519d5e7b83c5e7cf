"""A decoder's later layers skip Triton's dispatch, and must launch just what it would."""

import json
from dataclasses import replace

import pytest

from sglang_wavefill.errors import Unsupported
from tests.helpers import overlay, run_python
from tests.ops.dense.helpers import assert_right, by_decoder, dense_decoder, gqa, params_of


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
    decoder, params = dense_decoder(gqa(), sms=2), params_of(gqa(), [40])
    shifted = params.q.new_zeros(params.q.numel() + 1)[1:].view_as(params.q)
    for q in (params.q, -params.q):
        assert_right(by_decoder(decoder, replace(params, q=q)), replace(params, q=q))
        with pytest.raises(Unsupported, match="aligned"):
            by_decoder(decoder, replace(params, q=shifted))
