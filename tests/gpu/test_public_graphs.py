"""The public API's block tables and tensor scales, in CUDA graphs that outlive their values."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from sglang_wavefill import DenseDecoder, DenseSpec, SparseDecoder, gqa_decode, mla_decode
from tests.helpers import DEVICE, ints
from tests.ops.calls import SCALE, assert_state, listed, paged

from .helpers import allocations_without_sync, capture

pytestmark = pytest.mark.gpu
GQA, MLA = DenseSpec(8, 2, 128, 128), DenseSpec(16, 1, 576, 512, mla=True)
OPTIONS = {"sm_scale": SCALE, "return_lse": True}
FULL, LATER = (700, 700, 700), [(1, 1, 1), (700, 0, 33), (0, 0, 0), (64, 699, 2)]
each_way = pytest.mark.parametrize("way", ["function", "class"])


def dense_step(way, layer, **scales):
    """Return a call that does one whole step of the layer."""
    spec = layer.spec
    if way == "function":
        function = mla_decode if spec.mla else partial(gqa_decode, window=spec.window)
        options = layer.table | OPTIONS | scales | {"draft_tokens": spec.tokens}
        return lambda: function(layer.q, *layer.caches, **options)
    decoder = DenseDecoder(spec, DEVICE)
    plan = decoder.plan(3)

    def step():
        meta = decoder.prepare(plan, **layer.table, cache=layer.k)
        return decoder.run(meta, layer.q, *layer.caches, **OPTIONS, **scales)

    return step


def shortened(layer, lengths):
    """Rewrite the lengths in place, and return the layer that they leave."""
    layer.seq_lens.copy_(ints(lengths))
    keys, values = (
        [rows[:n] for rows, n in zip(each, lengths, strict=True)]
        for each in (layer.keys, layer.values)
    )
    return replace(layer, keys=keys, values=values)


@each_way
@pytest.mark.parametrize("spec", [GQA, MLA, replace(GQA, window=100, tokens=3)], ids=str)
def test_a_captured_step_follows_the_block_table_and_its_lengths(way, spec):
    layer = paged(spec, FULL, 16)
    step = dense_step(way, layer)
    shortened(layer, LATER[0])
    step()
    allocations_without_sync(step)
    graph, state = capture(step)
    for lengths in LATER:
        layer.block_table.copy_(layer.block_table.flip(0))
        layer.keys, layer.values = layer.keys[::-1], layer.values[::-1]
        wanted = shortened(layer, lengths).answer()
        graph.replay()
        assert_state(state, wanted)


@each_way
@pytest.mark.parametrize("names", ["k_scale", "v_scale", "k_scale v_scale"])
def test_a_replay_reads_tensor_scales_afresh(way, names):
    layer = paged(replace(GQA, fp8=True), FULL, 16, cache=torch.float8_e4m3fn)
    scales = {name: torch.ones(1, device=DEVICE) for name in names.split()}
    step = dense_step(way, layer, **scales)
    step()
    graph, state = capture(step)
    for value in (0.5, 2.0):
        for scale in scales.values():
            scale.fill_(value)
        graph.replay()
        k_scale, v_scale = (value if name in scales else 1.0 for name in ("k_scale", "v_scale"))
        assert_state(state, layer.answer(SCALE * k_scale, v_scale))


@pytest.mark.parametrize("layout", ["v4", "dsa"])
def test_a_captured_sparse_step_follows_its_lengths(layout):
    def step():
        return decoder.run(decoder.prepare(plan, layer.caches), layer.q, layer.caches, **OPTIONS)

    layer = listed(layout, LATER[0], width=1_024)
    decoder = SparseDecoder(layer.spec, DEVICE)
    plan = decoder.plan(3)
    step()
    graph, state = capture(step)
    for lengths in LATER:
        layer.caches[0].lengths.copy_(ints(lengths))
        graph.replay()
        assert_state(state, layer.answer())


@each_way
def test_inductors_own_graphs_follow_the_lengths(way):
    torch.compiler.reset()
    layer = paged(GQA, FULL, 16)
    step = torch.compile(dense_step(way, layer), mode="reduce-overhead", fullgraph=True)
    for lengths in LATER:  # Torch warms up, then records, then replays.
        wanted = shortened(layer, lengths).answer()
        torch.compiler.cudagraph_mark_step_begin()
        assert_state(step(), wanted)
