"""What only a real GPU can show: graph replay, streams and dependent launch."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from sglang_wavefill import sparse_decode
from sglang_wavefill.bench.timing import LAYERS, Timer
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.kernels.scheduler import schedule_size
from sglang_wavefill.ops.sparse.reference import SM_SCALE, Problem
from tests.helpers import (
    DSA_LAYOUTS,
    KERNELS,
    SPLITS,
    assert_matches,
    cache_of,
    each_split,
    ints,
    problem_of,
    run_layer,
    sparse_decoder,
    spec_of,
    with_split,
    zero_q,
)

from .helpers import (
    allocations_without_sync,
    capture,
    replays,
    rewrite_late,
    wrong_outputs_when_racing,
)

pytestmark = pytest.mark.gpu
each_layout = pytest.mark.parametrize("layout", ["v4", *DSA_LAYOUTS])
each_kernel = pytest.mark.parametrize("use_gluon", KERNELS)


def prepare(decoder, problem, split=None, buffer=None):
    """With the planner's split, or the one given."""
    plan = with_split(decoder, decoder.plan(len(problem.q), spec_of(problem)), split)
    return decoder.prepare(plan, problem.caches, buffer=buffer)


def decode(decoder, problem, split=None, buffer=None):
    return run_layer(decoder, prepare(decoder, problem, split, buffer), problem)


def c128(window, extra, width=8192, layout="v4", heads=16):
    """DSA has no window."""
    return problem_of(
        window if layout == "v4" else None, extra, heads, (256, 2), (128, width), layout
    )


def flat_problem(values, indices, lengths, layout):
    cache = cache_of(values, indices, lengths, layout)
    sinks = torch.full((16,), -1e30, device=cache.pages.device) if layout == "v4" else None
    return Problem(zero_q(len(lengths), 16, layout), (cache, cache), sinks)


@each_kernel
@each_layout
def test_stale_scratch_is_never_read(layout, use_gluon):
    decoder, problem = (
        sparse_decoder(layout, use_gluon),
        c128((128, 128), (4096, 4096), layout=layout),
    )
    steps = ((128, 128), (4096, 4096)), ((1, 0), (0, 0)), ((0, 0), (1, 0)), ((128, 33), (0, 70))
    for split in (SplitConfig(8), *SPLITS.values()):
        graph, result = capture(partial(decode, decoder, problem, split))
        for lengths in steps:
            for cache, each in zip(problem.caches[::-1], lengths[::-1], strict=False):
                cache.lengths.copy_(ints(each))
            graph.replay()
            assert_matches(result, problem.reference())


@pytest.mark.big
@each_kernel
@each_layout
def test_graphs_captured_at_length_one_follow_any_lengths(layout, use_gluon, compiles):
    decoder = sparse_decoder(layout, use_gluon)
    problem = c128((128,) * 9, (131_072,) + (1024,) * 8, 131_072, layout)
    address = decoder.scratch.data_ptr()
    compiles.clear()
    for cache in problem.caches:
        cache.lengths.fill_(1)
    graphs = {
        rows: capture(partial(decode, decoder, problem.requests(slice(rows)))) for rows in (8, 4, 1)
    }
    problem.caches[0].lengths.fill_(128)
    for rows, longest in ((1, 131_072), (8, 5), (1, 0), (4, 40_000)):
        problem.caches[-1].lengths.copy_(ints([longest, 1024, 0, 1, 33, 700, 64, 1024, 9]))
        graph, result = graphs[rows]
        graph.replay()
        reference = problem.reference()
        assert_matches(result, reference[:rows])
        assert_matches(decode(decoder, problem), reference)
    assert not compiles and decoder.scratch.data_ptr() == address


@each_kernel
@each_layout
def test_a_call_allocates_only_its_result_and_never_synchronises(layout, use_gluon):
    decoder, problem = sparse_decoder(layout, use_gluon), c128((128, 5), (900, 0), layout=layout)
    buffer = ints([0] * schedule_size(2))
    for split in SPLITS.values():
        assert allocations_without_sync(partial(decode, decoder, problem, split, buffer)) == 1, (
            split
        )


def test_the_check_leaves_only_scratch_behind():
    before, random_state = torch.cuda.memory_allocated(), torch.cuda.get_rng_state()
    decoder = sparse_decoder()
    assert torch.cuda.memory_allocated() - before <= decoder.scratch.nbytes + (1 << 19)
    assert decoder.use_gluon and torch.equal(torch.cuda.get_rng_state(), random_state)


@pytest.mark.timing
def test_work_follows_the_request_and_not_the_context_limit():
    decoder, timer = sparse_decoder(), Timer()

    def per_layer(width):
        """As in a server, the step's first layer makes the schedule and the rest share it."""
        problem = c128((128,), (8,), width)
        buffer = ints([0] * schedule_size(1))
        later = partial(run_layer, decoder, prepare(decoder, problem, buffer=buffer), problem)
        step = [partial(decode, decoder, problem, buffer=buffer), *[later] * (LAYERS - 1)]
        return min(timer.microseconds(step) for _ in range(5))

    at_4k, at_1m = per_layer(64), per_layer(8192)
    assert at_1m < at_4k + 1.5  # Walking the wider list would take hundreds.


@each_kernel
@each_layout
@pytest.mark.parametrize("nsplit", [None, 256])  # Unbounded, 256 would take 8 GiB of scratch.
def test_batch_512_on_188_sms_stays_within_scratch(nsplit, layout, use_gluon):
    decoder = sparse_decoder(layout, use_gluon, heads=64, sms=188, nsplit=nsplit, force_ours=True)
    size = len(decoder.scratch)
    guarded = decoder.scratch.new_full((size + 4096,), 7)
    decoder.scratch = guarded[:size]
    for batch, heads in ((512, 64), (512, 16), (100, 64)):
        problem = c128((128,) * batch, (64,) * batch, layout=layout, heads=heads)
        assert_matches(decode(decoder, problem)[-3:], problem.requests(slice(-3, None)).reference())
    assert (guarded[size:] == 7).all()


@each_layout
def test_two_streams_that_call_the_function_share_nothing(layout):
    calls = {}
    for value in (1.0, 2.0):
        problem = flat_problem({1: value}, [[1] * 512] * 4, [512] * 4, layout)
        calls[value] = partial(sparse_decode, problem.q, problem.caches, sm_scale=1.0, nsplit=8)
    assert wrong_outputs_when_racing(calls) == [0, 0]


@each_kernel
@each_layout
def test_two_streams_share_nothing(layout, use_gluon):
    lanes = {
        value: (
            sparse_decoder(layout, use_gluon),
            flat_problem({1: value}, [[1] * 512] * 4, [512] * 4, layout),
        )
        for value in (1.0, 2.0)
    }
    for split in (SplitConfig(8), SplitConfig(parts=9, one_launch=True)):
        calls = {value: partial(decode, *lane, split) for value, lane in lanes.items()}
        assert wrong_outputs_when_racing(calls) == [0, 0], split


@each_split
@each_kernel
@each_layout
def test_inputs_rewritten_by_the_kernel_just_before_are_used(layout, use_gluon, split):
    problem = flat_problem({1: 1.0, 2: 5.0}, [[1] * 128], [1], layout)
    cache, decoder = problem.caches[0], sparse_decoder(layout, use_gluon)

    def step():
        cache.indices.fill_(1)
        cache.lengths.fill_(1)
        rewrite_late[(1,)](cache.indices, cache.lengths)
        return decode(decoder, problem, split)

    assert (step() == 5).all()
    for result in replays(step, 20):
        assert (result == 5).all()


@pytest.mark.parametrize("split", [SplitConfig(4, 1000), SplitConfig(parts=8)], ids=str)
def test_a_merge_with_nothing_to_do_still_orders_the_next_kernel(split):
    decoder, problem = sparse_decoder(), c128((128,) * 8, (4096,) * 8)

    def two_layers():
        meta = prepare(decoder, problem, split)
        first = run_layer(decoder, meta, problem)
        return first, run_layer(decoder, meta, replace(problem, q=first))

    graph, (first, second) = capture(two_layers)
    first.fill_(torch.nan)
    graph.replay()
    assert_matches(second, replace(problem, q=first).reference())


def test_the_portable_kernel_announces_itself_once(caplog):
    problem = problem_of((40,))
    for _ in range(2):
        sparse_decode(problem.q.half(), problem.caches, sm_scale=SM_SCALE)
    (warning,) = caplog.messages
    assert "plain kernel" in warning and "bf16" in warning
