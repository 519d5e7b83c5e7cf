"""What only a real GPU can show of dense decode: replay, streams and dependent launch."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest
import torch

from sglang_wavefill.bench.timing import LAYERS, Timer
from sglang_wavefill.ops.dense.sharing.table import table_size
from tests.helpers import KERNELS, ints
from tests.ops.dense.helpers import (
    FP8_KEYS,
    KEYS,
    assert_right,
    by_decoder,
    by_public_function,
    dense_decoder,
    drafting,
    each_key,
    flat_params,
    gqa,
    mla,
    params_of,
)

from .helpers import (
    allocations_without_sync,
    capture,
    replays,
    rewrite_late,
    wrong_outputs_when_racing,
)

pytestmark = pytest.mark.gpu
keys = each_key(KEYS)
each_kernel = pytest.mark.parametrize("use_gluon", KERNELS)
each_way_in = pytest.mark.parametrize("through", ["function", "tuned", "plain"])


def serving(key, use_gluon=True, sm_count=None, **overrides):
    """A function that does one whole step of one layer."""
    decoder = dense_decoder(key, sms=sm_count, use_gluon=use_gluon, **overrides)
    step = partial(by_decoder, decoder, schedule=ints([0] * table_size(4_096)))
    step.decoder = decoder
    return step


def way_in(key, through):
    return by_public_function if through == "function" else serving(key, through == "tuned")


def set_lengths(params, lengths):
    params.indptr.copy_(ints([0, *accumulate(lengths)]))


@each_kernel
@keys
def test_stale_scratch_is_never_read(key, use_gluon):
    step, params = serving(key, use_gluon, nsplit=8), params_of(key, (4_096, 4_096))
    graph, result = capture(partial(step, params))
    for lengths in ((4_096, 4_096), (1, 0), (0, 0), (33, 700)):
        set_lengths(params, lengths)
        graph.replay()
        assert_right(result, params)


@pytest.mark.big
@each_kernel
@keys
def test_graphs_captured_at_length_one_follow_any_lengths(key, use_gluon, compiles):
    step, params = serving(key, use_gluon), params_of(key, (131_072,) + (1_024,) * 8)
    address = step.decoder.scratch.data_ptr()
    compiles.clear()
    set_lengths(params, [1] * 9)
    graphs = {rows: capture(partial(step, params.requests(0, rows))) for rows in (8, 4, 1)}
    for rows, longest in ((1, 131_072), (8, 5), (1, 0), (4, 40_000)):
        set_lengths(params, [longest, 1_024, 0, 1, 33, 700, 64, 1_024, 9])
        graph, result = graphs[rows]
        graph.replay()
        assert_right(result, params.requests(0, rows))
        assert_right(step(params), params)
    assert not compiles and step.decoder.scratch.data_ptr() == address


@each_key(KEYS + FP8_KEYS[:2])
def test_replays_with_random_lengths_are_right_and_repeat_bit_for_bit(key):
    generator = torch.Generator().manual_seed(0)
    step, params = serving(key), params_of(key, [1_000] * 200)
    graph, result = capture(partial(step, params))
    for longest in (2, 40, 150, 1_000):
        set_lengths(params, torch.randint(0, longest, (200,), generator=generator).tolist())
        graph.replay()
        first = result.clone()
        assert_right(first, params)
        for _ in range(200):
            graph.replay()
            assert torch.equal(result, first)


@each_kernel
@keys
def test_a_step_allocates_only_its_result_and_never_synchronises(key, use_gluon):
    step, params = serving(key, use_gluon), params_of(key, (900, 0))
    assert allocations_without_sync(partial(step, params)) == 1


@pytest.mark.timing
@keys
def test_work_follows_the_request_and_not_the_index_buffers_size(key):
    step, timer, params = serving(key), Timer(), params_of(key, [1_024])
    roomy = (replace(params, indices=params.indices.repeat(times)) for times in (4, 1_024))
    at_4k, at_1m = (
        min(timer.microseconds([partial(step, each)] * LAYERS) for _ in range(5)) for each in roomy
    )
    assert at_1m < at_4k + 1.5


@each_kernel
@each_key([gqa(32, 2, 256), drafting(gqa(32, 2, 256), 4), mla(), drafting(gqa(), 4)])
def test_512_wide_rows_on_188_sms_stay_within_scratch(key, use_gluon):
    step = serving(key, use_gluon, 188, nsplit=256)  # Unbounded, scratch could pass 2 GiB.
    params = params_of(key, [i % 97 for i in range(512)])
    size = len(step.decoder.scratch)
    guarded = torch.full((size + 4_096,), 7, dtype=torch.uint8, device="cuda")
    step.decoder.scratch = guarded[:size]
    assert_right(step(params), params)
    assert (guarded[size:] == 7).all()


@each_way_in
@keys
def test_two_streams_share_nothing(key, through):
    calls = {
        value: partial(way_in(key, through), flat_params(key, {1: value}, [[1] * 512] * 4))
        for value in (1.0, 2.0)
    }
    assert wrong_outputs_when_racing(calls) == [0, 0]


@each_way_in
@keys
def test_inputs_rewritten_by_the_kernel_just_before_are_used(key, through):
    decode, params = way_in(key, through), flat_params(key, {1: 1.0, 2: 5.0}, [[1] * 128])

    def step():
        params.indices.fill_(1)
        params.indptr[1:].fill_(0)
        rewrite_late[(1,)](params.indices, params.indptr[1:])
        return decode(params)

    assert (step() == 5).all()
    for result in replays(step, 20):
        assert (result == 5).all()


def test_a_merge_with_nothing_to_do_still_orders_the_next_kernel():
    step, params = serving(gqa(), nsplit=1), params_of(gqa(), [4_096] * 8)

    def two_layers():
        first = step(params)
        return first, step(replace(params, q=first))

    graph, (first, second) = capture(two_layers)
    first.fill_(torch.nan)
    graph.replay()
    assert_right(second, replace(params, q=first))
