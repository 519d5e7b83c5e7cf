"""What only a real GPU can show of dense decode: replay, streams and dependent launch."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest
import torch
import triton

from sglang_wavefill import gqa_decode
from sglang_wavefill.bench.timing import LAYERS, Timer
from sglang_wavefill.decode.dense.decoder import DenseDecoder
from sglang_wavefill.decode.device import describe_gpu
from sglang_wavefill.kernels.balanced.schedule import table_size
from sglang_wavefill.planner.pins import Pins
from tests.dense.helpers import (
    E4M3,
    FAMILIES,
    assert_right,
    call_of,
    drafting,
    flat_call,
    gqa,
    usual,
)
from tests.helpers import ints

from .helpers import (
    allocations_without_sync,
    capture,
    replays,
    rewrite_late,
    wrong_outputs_when_racing,
)

pytestmark = pytest.mark.gpu
KINDS = {f"{family} x {n}": drafting(usual(family), n) for family in FAMILIES for n in (1, 4)}
KINDS["wide gqa x 4"] = drafting(gqa(8, 1), 4)
kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def serving(kind, sm_count=None, **pins):
    """A function that does one whole step of one layer."""
    device = torch.device("cuda", 0)
    decoder = DenseDecoder(describe_gpu(device, sm_count), device, [kind], Pins(**pins))
    table = torch.empty(table_size(4_096), dtype=torch.int32, device=device)

    def step(call):
        plan = decoder.plan(kind.layer, call.batch)
        return decoder.decode(decoder.schedule(plan, call.indptr, len(call.indices), table), call)

    step.decoder = decoder
    return step


def set_lengths(call, lengths):
    call.indptr.copy_(ints([0, *accumulate(lengths)]))


@kinds
def test_stale_scratch_is_never_read(kind):
    step, call = serving(kind, nsplit=8), call_of(kind, (4_096, 4_096))
    graph, result = capture(partial(step, call))
    for lengths in ((4_096, 4_096), (1, 0), (0, 0), (33, 700)):
        set_lengths(call, lengths)
        graph.replay()
        assert_right(result, call)


@kinds
def test_graphs_captured_at_length_one_follow_any_lengths(kind, monkeypatch):
    step, call = serving(kind), call_of(kind, (131_072,) + (1_024,) * 8)
    compiles = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **k: compiles.append(k)
    )
    set_lengths(call, [1] * 9)
    graphs = {rows: capture(partial(step, call.requests(0, rows))) for rows in (8, 4, 1)}
    for rows, longest in ((1, 131_072), (8, 5), (1, 0), (4, 40_000)):
        set_lengths(call, [longest, 1_024, 0, 1, 33, 700, 64, 1_024, 9])
        graph, result = graphs[rows]
        graph.replay()
        assert_right(result, call.requests(0, rows))
        assert_right(step(call), call)
    assert not compiles


@pytest.mark.parametrize("kind", [*KINDS.values(), *(usual(each, cache=E4M3) for each in FAMILIES)])
def test_replays_with_random_lengths_are_right_and_repeat_bit_for_bit(kind):
    generator = torch.Generator().manual_seed(0)
    step, call = serving(kind), call_of(kind, [1_000] * 200)
    graph, result = capture(partial(step, call))
    for longest in (2, 40, 150, 1_000):
        set_lengths(call, torch.randint(0, longest, (200,), generator=generator).tolist())
        graph.replay()
        first = result.clone()
        assert_right(first, call)
        for _ in range(200):
            graph.replay()
            assert torch.equal(result, first)


def test_a_step_allocates_only_its_result_and_never_synchronises():
    step, call = serving(gqa()), call_of(gqa(), (900, 0))
    assert allocations_without_sync(partial(step, call)) == 1


def test_work_follows_the_request_and_not_the_room_for_indices():
    step, timer, call = serving(gqa()), Timer(), call_of(gqa(), [1_024])
    roomy = (replace(call, indices=call.indices.repeat(times)) for times in (4, 1_024))
    at_4k, at_1m = (
        min(timer.microseconds([partial(step, each)] * LAYERS) for _ in range(5)) for each in roomy
    )
    assert at_1m < at_4k + 1.5


def test_512_wide_rows_on_188_sms_stay_within_scratch():
    kind = gqa(32, 2, 256)
    step, call = serving(kind, 188, nsplit=256), call_of(kind, [i % 97 for i in range(512)])
    size = len(step.decoder.scratch)
    guarded = torch.full((size + 4_096,), 7, dtype=torch.uint8, device="cuda")
    step.decoder.scratch = guarded[:size]
    assert_right(step(call), call)
    assert (guarded[size:] == 7).all()


@pytest.mark.parametrize("through", ["decoder", "gqa_decode"])
def test_two_streams_share_nothing(through):
    calls = {}
    for value in (1.0, 2.0):
        call = flat_call(gqa(), {1: value}, [[1] * 512] * 4)
        tensors = call.q, call.first, call.second, call.indptr, call.indices
        calls[value] = partial(gqa_decode, *tensors, sm_scale=1.0)
        if through == "decoder":
            calls[value] = partial(serving(gqa()), call)
    assert wrong_outputs_when_racing(calls) == [0, 0]


def test_two_streams_that_verify_share_nothing():
    kind, calls = KINDS["wide gqa x 4"], {}
    for value in (1.0, 2.0):
        call = flat_call(kind, {1: value}, [[1] * 512] * 4)
        calls[value] = partial(serving(kind), replace(call, q=call.q.repeat(4, 1, 1), tokens=4))
    assert wrong_outputs_when_racing(calls) == [0, 0]


def test_inputs_rewritten_by_the_kernel_just_before_are_used():
    call = flat_call(gqa(), {1: 1.0, 2: 5.0}, [[1] * 128])

    def step():
        call.indices.fill_(1)
        call.indptr[1:].fill_(0)
        rewrite_late[(1,)](call.indices, call.indptr[1:])
        return gqa_decode(call.q, call.first, call.second, call.indptr, call.indices, sm_scale=1.0)

    assert (step() == 5).all()
    for result in replays(step, 20):
        assert (result == 5).all()


def test_a_merge_with_nothing_to_do_still_orders_the_next_kernel():
    step, call = serving(gqa(), nsplit=1), call_of(gqa(), [4_096] * 8)

    def two_layers():
        first = step(call)
        return first, step(replace(call, q=first))

    graph, (first, second) = capture(two_layers)
    first.fill_(torch.nan)
    graph.replay()
    assert_right(second, replace(call, q=first))
