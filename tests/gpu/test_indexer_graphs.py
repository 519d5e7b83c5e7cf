"""What only a real GPU can show of the indexer: replay, side streams and dependent launch."""

import math
import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from sglang_wavefill.bench.timing import LAYERS, Timer
from sglang_wavefill.ops.common.selftest import TOLERANCE
from sglang_wavefill.ops.indexer.plan import plan_indexer
from sglang_wavefill.ops.indexer.reference import indexer_reference
from sglang_wavefill.ops.indexer.scorer import IndexerScorer
from sglang_wavefill.ops.indexer.selftest import run_poisoned
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.planner.devices import GPUS
from tests.helpers import DEVICE, ints
from tests.ops.indexer.test_logits import assert_right, params_of

from .helpers import allocations_without_sync, capture, rewrite_late, wrong_outputs_when_racing

pytestmark = pytest.mark.gpu


def serving(tokens=1):
    scorer = IndexerScorer(IndexerSpec(64, tokens), DEVICE)
    scorer.check_every_plan()

    def score(params):
        plan = scorer.plan(len(params.page_table))
        meta = scorer.prepare(plan, params.lengths, params.page_table)
        return scorer.run(meta, params.q, params.pages, params.weights)

    return score


def assert_each_logit_right(result, params):
    """Against the typical logit. A row of one key has no such scale: its heads may cancel."""
    reference = indexer_reference(params)
    written = ~reference.isnan()
    assert torch.equal(~result.isnan(), written)
    typical = reference[written].square().mean().sqrt()
    assert ((result - reference)[written].abs() <= TOLERANCE * typical).all()


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize("batch", [3, 300])
def test_a_graph_captured_at_length_one_follows_any_lengths(batch, tokens, compiles):
    score, params, draw = (
        serving(tokens),
        params_of([4_096] * batch, tokens=tokens),
        random.Random(0),
    )
    compiles.clear()
    params.lengths.fill_(1)
    graph, result = capture(partial(score, params))
    for _ in range(3):
        params.lengths.copy_(ints([int(2 ** draw.uniform(-2, 12)) for _ in params.lengths]))
        result.fill_(math.nan)
        graph.replay()
        assert_each_logit_right(result, params)
    assert not compiles


@pytest.mark.parametrize("tokens", [1, 4])
def test_graphs_of_several_batches_take_turns_with_an_eager_one(tokens, compiles):
    score, params = serving(tokens), params_of([131_072] + [1_024] * 8, tokens=tokens)
    compiles.clear()
    params.lengths.fill_(1)
    graphs = {rows: capture(partial(score, params.requests(0, rows))) for rows in (8, 4, 1)}
    for rows, longest in ((1, 131_072), (8, 5), (1, 0), (4, 40_000)):
        lengths = ints([longest, 1_024, 0, 1, 33, 700, 64, 1_024, 9])
        params.lengths.copy_(lengths.repeat_interleave(tokens))
        graph, result = graphs[rows]
        result.fill_(math.nan)
        graph.replay()
        assert_each_logit_right(result, params.requests(0, rows))
        written = torch.arange(params.max_keys, device=DEVICE) < params.lengths[:, None]
        assert_each_logit_right(score(params).where(written, math.nan), params)
    assert not compiles


@pytest.mark.timing
def test_work_follows_the_request_and_not_the_width_of_the_table():
    score, timer = serving(), Timer()
    calls = (params_of([1_024], width=limit // 64) for limit in (1 << 12, 1 << 20))
    at_4k, at_1m = (
        min(timer.microseconds([partial(score, params)] * LAYERS) for _ in range(5))
        for params in calls
    )
    assert at_1m < at_4k + 1.5


def test_a_call_allocates_only_its_result_and_never_synchronises():
    assert allocations_without_sync(partial(serving(), params_of([700, 3]))) == 1


def test_two_streams_share_one_scorer_and_repeat_bit_for_bit():
    score, calls = serving(), [params_of([2_048] * batch) for batch in (5, 70)]

    def offset_by_drift(value, params, expected):
        return (score(params) != expected) + value

    racing = {
        i: partial(offset_by_drift, i, params, score(params)) for i, params in enumerate(calls)
    }
    assert wrong_outputs_when_racing(racing) == [0, 0]


def test_inputs_are_read_only_after_the_previous_kernel():
    score, params = serving(), params_of([128], width=128)
    params.page_table[0, :2], params.lengths[0] = 1, 5

    def step():
        rewrite_late[(1,)](params.page_table, params.lengths)
        return score(params)

    rewrite_late[(1,)](params.page_table.clone(), params.lengths.clone())
    graph, result = capture(step)
    result.fill_(math.nan)
    graph.replay()
    assert params.lengths.item() == 128
    assert_right(result, params)


@pytest.mark.parametrize("tokens", [1, 4])
def test_the_launch_for_sm120_is_right_on_this_card(tokens):
    params = params_of([5, 0, 9_000, 64, 257], tokens=tokens)
    plan = plan_indexer(GPUS["rtx-pro-6000"], IndexerSpec(64, tokens), 5)
    assert plan.gpu.architecture.name == "sm120"  # So it does not use wgmma.
    for parts in (2, plan.partitions):
        assert_right(run_poisoned(params, replace(plan, forced_partitions=parts)), params)
