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
from sglang_wavefill.planner.layers import Layer
from sglang_wavefill.planner.plan import Pins
from tests.helpers import assert_matches, cache_of, ints, problem_of, zero_q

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


def decode(decoder, problem):
    window, extra = problem.caches
    plan = decoder.plan(Layer(problem.q.shape[1], window.width, extra.width, 128), len(problem.q))
    return decoder.decode(plan, problem.q, problem.caches, problem.sinks, SM_SCALE)


def first_rows(problem, rows):
    caches = tuple(
        replace(c, indices=c.indices[:rows], lengths=c.lengths[:rows]) for c in problem.caches
    )
    return Problem(problem.q[:rows], caches, problem.sinks)


def c128(window, extra, width=8192):
    return problem_of(window, extra, heads=16, pages=(256, 2), widths=(128, width))


def test_stale_scratch_is_never_read():
    decoder, problem = serving(nsplit=8), c128((128, 128), (4096, 4096))
    graph, result = capture(lambda: decode(decoder, problem))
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
        rows: capture(partial(decode, decoder, first_rows(problem, rows))) for rows in (8, 4, 1)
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


def test_a_call_allocates_only_its_result_and_never_synchronises():
    decoder, problem = serving(), c128((128, 5), (900, 0))
    assert allocations_without_sync(partial(decode, decoder, problem)) == 1


def test_the_check_leaves_only_scratch_behind():
    before, random_state = torch.cuda.memory_allocated(), torch.cuda.get_rng_state()
    decoder = serving()
    assert torch.cuda.memory_allocated() - before <= decoder.scratch.nbytes
    assert decoder.tuned and torch.equal(torch.cuda.get_rng_state(), random_state)


def test_work_follows_the_request_and_not_the_context_limit():
    decoder, timer = serving(), Timer()
    problems = [c128((128,), (8,), width) for width in (64, 8192)]
    at_4k, at_1m = (
        min(timer.microseconds([partial(decode, decoder, problem)] * LAYERS) for _ in range(5))
        for problem in problems
    )
    assert at_1m < at_4k + 1.5  # Walking the wider list would take hundreds.


def test_batch_512_stays_within_scratch():
    decoder = serving(heads=64, nsplit=256, force_ours=True)
    floats = len(decoder.scratch)
    guarded = torch.full((floats + 4096,), 7.0, device="cuda")
    decoder.scratch = guarded[:floats]
    for batch, heads in ((512, 64), (512, 16), (100, 64)):
        problem = problem_of((128,) * batch, (64,) * batch, heads, (256, 2), (128, 8192))
        assert_matches(decode(decoder, problem)[-3:], problem.reference()[-3:])
    assert (guarded[floats:] == 7).all()


@pytest.mark.parametrize("through", ["decoder", "sparse_decode"])
def test_two_streams_share_nothing(through):
    calls = {}
    for value in (1.0, 2.0):
        cache = cache_of({1: value}, [[1] * 512] * 4, [512] * 4)
        problem = Problem(zero_q(4, 16), (cache, cache), torch.full((16,), -1e30, device="cuda"))
        calls[value] = partial(sparse_decode, problem.q, problem.caches, sm_scale=1.0, nsplit=8)
        if through == "decoder":
            calls[value] = partial(decode, serving(nsplit=8), problem)
    assert wrong_outputs_when_racing(calls) == [0, 0]


@pytest.mark.parametrize("nsplit", [1, 4])
def test_inputs_rewritten_by_the_kernel_just_before_are_used(nsplit):
    cache, q = cache_of({1: 1.0, 2: 5.0}, [[1] * 128], [1]), zero_q(1, 16)

    def step():
        cache.indices.fill_(1)
        cache.lengths.fill_(1)
        rewrite_late[(1,)](cache.indices, cache.lengths)
        return sparse_decode(q, [cache], sm_scale=1.0, nsplit=nsplit)

    assert (step() == 5).all()
    for result in replays(step, 20):
        assert (result == 5).all()


def test_a_merge_with_nothing_to_do_still_orders_the_next_kernel():
    decoder, problem = serving(), c128((128,) * 8, (4096,) * 8)
    plan = replace(decoder.plan(Layer(16, 128, 8192, 128), 8), nsplit=4, tiles_per_split=1000)

    def two_layers():
        first = decoder.decode(plan, problem.q, problem.caches, problem.sinks, SM_SCALE)
        return first, decoder.decode(plan, first, problem.caches, problem.sinks, SM_SCALE)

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
