"""What only a real GPU can show: graph replay, streams and dependent launch."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import triton

from sglang_wavefill import sparse_decode
from sglang_wavefill.bench.timing import LAYERS, Timer
from sglang_wavefill.decode.decoder import SparseDecoder
from sglang_wavefill.decode.device import describe_gpu
from sglang_wavefill.decode.synthetic import SM_SCALE, Problem
from sglang_wavefill.planner.grid import Cut
from sglang_wavefill.planner.layers import Layer
from sglang_wavefill.planner.pins import Pins
from tests.helpers import assert_matches, cache_of, each_cut, ints, problem_of, zero_q

from .helpers import (
    allocations_without_sync,
    capture,
    replays,
    rewrite_late,
    wrong_outputs_when_racing,
)

pytestmark = pytest.mark.gpu


def serving(heads=16, **pins):
    device = torch.device("cuda", 0)
    return SparseDecoder(describe_gpu(device), device, heads, (256, 2), Pins(**pins))


def decode(decoder, problem, cut=None, same_lengths=False):
    """With the planner's cut, or the one given."""
    window, extra = problem.caches
    plan = decoder.plan(Layer(problem.q.shape[1], window.width, extra.width, 128), len(problem.q))
    grid = replace(plan.grid, cut=cut) if cut else plan.grid  # A copy would be scheduled anew.
    return decoder.decode(grid, problem.q, problem.caches, problem.sinks, SM_SCALE, same_lengths)


def c128(window, extra, width=8192):
    return problem_of(window, extra, heads=16, pages=(256, 2), widths=(128, width))


@each_cut
def test_stale_scratch_is_never_read(cut):
    decoder, problem = serving(), c128((128, 128), (4096, 4096))
    graph, result = capture(lambda: decode(decoder, problem, cut))
    for window, extra in (((128, 128), (4096, 4096)), ((1, 0), (0, 0)), ((128, 33), (0, 70))):
        problem.caches[0].lengths.copy_(ints(window))
        problem.caches[1].lengths.copy_(ints(extra))
        graph.replay()
        assert_matches(result, problem.reference())


def test_graphs_captured_at_length_one_follow_any_lengths(monkeypatch):
    decoder, problem = serving(), c128((128,) * 9, (131_072,) + (1024,) * 8, width=131_072)
    compiles = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **k: compiles.append(k)
    )
    for cache in problem.caches:
        cache.lengths.fill_(1)
    graphs = {
        rows: capture(partial(decode, decoder, problem.requests(slice(rows)))) for rows in (8, 4, 1)
    }
    problem.caches[0].lengths.fill_(128)
    for rows, longest in ((1, 131_072), (8, 5), (1, 0), (4, 40_000)):
        problem.caches[1].lengths.copy_(ints([longest, 1024, 0, 1, 33, 700, 64, 1024, 9]))
        graph, result = graphs[rows]
        graph.replay()
        reference = problem.reference()
        assert_matches(result, reference[:rows])
        assert_matches(decode(decoder, problem), reference)
    assert not compiles


@each_cut
def test_a_call_allocates_only_its_result_and_never_synchronises(cut):
    decoder, problem = serving(), c128((128, 5), (900, 0))
    assert allocations_without_sync(partial(decode, decoder, problem, cut)) == 1


def test_the_check_leaves_only_scratch_behind():
    before, random_state = torch.cuda.memory_allocated(), torch.cuda.get_rng_state()
    decoder = serving()
    assert torch.cuda.memory_allocated() - before <= decoder.scratch.nbytes + (1 << 19)
    assert decoder.tuned and torch.equal(torch.cuda.get_rng_state(), random_state)


def test_work_follows_the_request_and_not_the_context_limit():
    decoder, timer = serving(), Timer()

    def per_layer(width):
        """As in a server, the step's first layer makes the schedule and the rest share it."""
        problem = c128((128,), (8,), width)
        step = [partial(decode, decoder, problem, same_lengths=i > 0) for i in range(LAYERS)]
        return min(timer.microseconds(step) for _ in range(5))

    at_4k, at_1m = per_layer(64), per_layer(8192)
    assert at_1m < at_4k + 1.5  # Walking the wider list would take hundreds.


def test_batch_512_stays_within_scratch():
    decoder = serving(heads=64, nsplit=256, force_ours=True)
    size = len(decoder.scratch)
    guarded = decoder.scratch.new_full((size + 4096,), 7)
    decoder.scratch = guarded[:size]
    for batch, heads in ((512, 64), (512, 16), (100, 64)):
        problem = problem_of((128,) * batch, (64,) * batch, heads, (256, 2), (128, 8192))
        assert_matches(decode(decoder, problem)[-3:], problem.reference()[-3:])
    assert (guarded[size:] == 7).all()


@pytest.mark.parametrize("cut", [None, Cut(8), Cut(parts=9, one_launch=True)], ids=str)
def test_two_streams_share_nothing(cut):
    calls = {}
    for value in (1.0, 2.0):
        cache = cache_of({1: value}, [[1] * 512] * 4, [512] * 4)
        problem = Problem(zero_q(4, 16), (cache, cache), torch.full((16,), -1e30, device="cuda"))
        calls[value] = partial(sparse_decode, problem.q, problem.caches, sm_scale=1.0, nsplit=8)
        if cut:
            calls[value] = partial(decode, serving(), problem, cut)
    assert wrong_outputs_when_racing(calls) == [0, 0]


@each_cut
def test_inputs_rewritten_by_the_kernel_just_before_are_used(cut):
    cache, decoder = cache_of({1: 1.0, 2: 5.0}, [[1] * 128], [1]), serving()
    problem = Problem(zero_q(1, 16), (cache, cache), torch.full((16,), -1e30, device="cuda"))

    def step():
        cache.indices.fill_(1)
        cache.lengths.fill_(1)
        rewrite_late[(1,)](cache.indices, cache.lengths)
        return decode(decoder, problem, cut)

    assert (step() == 5).all()
    for result in replays(step, 20):
        assert (result == 5).all()


@pytest.mark.parametrize("cut", [Cut(4, 1000), Cut(parts=8)], ids=str)
def test_a_merge_with_nothing_to_do_still_orders_the_next_kernel(cut):
    decoder, problem = serving(), c128((128,) * 8, (4096,) * 8)
    grid = replace(decoder.plan(Layer(16, 128, 8192, 128), 8).grid, cut=cut)

    def two_layers():
        first = decoder.decode(grid, problem.q, problem.caches, problem.sinks, SM_SCALE)
        return first, decoder.decode(grid, first, problem.caches, problem.sinks, SM_SCALE, True)

    graph, (first, second) = capture(two_layers)
    first.fill_(torch.nan)
    graph.replay()
    assert_matches(second, replace(problem, q=first).reference())


def test_the_plain_kernel_announces_itself_once(caplog):
    problem = problem_of((40,))
    for _ in range(2):
        sparse_decode(problem.q.half(), problem.caches, sm_scale=SM_SCALE)
    (warning,) = caplog.messages
    assert "plain kernel" in warning and "bf16" in warning
