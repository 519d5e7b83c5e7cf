"""What only a real GPU can show of DSA's rows: replay and side streams."""

import random
from functools import partial

import pytest

from sglang_wavefill.ops.sparse.decoder import SparseDecoder
from sglang_wavefill.ops.sparse.spec import dsa_spec
from tests.helpers import assert_matches, each_split, ints, run_layer, with_split
from tests.ops.sparse.test_dsa import each_layout, problem_of

from .helpers import capture, wrong_outputs_when_racing

pytestmark = pytest.mark.gpu


def serving(problem, split=None):
    batch, heads, _ = problem.q.shape
    spec = dsa_spec(heads, 2_048, fp8=problem.caches[0].stored_as == "dsa")
    decoder = SparseDecoder(spec, problem.q.device)
    decoder.check([decoder.usual_key])
    plan = with_split(decoder, decoder.plan(batch), split)
    return lambda: run_layer(decoder, decoder.prepare(plan, problem.caches), problem)


@each_split
@each_layout
def test_a_graph_captured_at_length_one_follows_any_lengths(layout, split):
    problem, draw = problem_of(layout, [2_048] * 5, heads=16), random.Random(0)
    lengths = problem.caches[0].lengths.fill_(1)
    step = serving(problem, split)  # It owns the scratch, and so must outlive the graph.
    graph, result = capture(step)
    for longest in (2_048, 1, 40, 2_048):  # The short ones find the long ones' segments in scratch.
        lengths.copy_(ints([draw.randint(0, longest) for _ in lengths]))
        graph.replay()
        assert_matches(result, problem.reference())


@each_layout
def test_two_streams_share_nothing_and_repeat_bit_for_bit(layout):
    def offset_by_drift(value, step, expected):
        return (step() != expected) + value

    steps = [serving(problem_of(layout, [2_048] * batch, heads=16)) for batch in (3, 9)]
    racing = {i: partial(offset_by_drift, i, step, step()) for i, step in enumerate(steps)}
    assert wrong_outputs_when_racing(racing) == [0, 0]
