"""Chains of drafts through vLLM's own GQA and MLA layers, caches and metadata builders."""

import json

import pytest
import torch
from vllm.v1.attention.backend import AttentionCGSupport

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense import decoder
from tests.helpers import assert_matches

from . import dense_engine as dense
from . import engine

TOKENS = 4
# Drafts that cross a page's end, a request of nothing else, and a graph's padding.
LENGTHS = [130, TOKENS, 66, 0]
QUERIES = [TOKENS, TOKENS, TOKENS, 0]


def speculating(**options):
    ngram = {"method": "ngram", "num_speculative_tokens": TOKENS - 1, "prompt_lookup_max": 2}
    return "--speculative-config", json.dumps(ngram | options)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    return engine.spy(monkeypatch, decoder, "launch_dense")


@pytest.mark.parametrize(
    ("backend", "flags"), [("TRITON_ATTN", ()), ("FLASH_ATTN", ("--kv-cache-dtype", "fp8"))]
)
def test_full_and_window_layers_match_the_reference(
    tmp_path, monkeypatch, launches, backend, flags
):
    flags, layers = (*dense.within(backend), *flags), ({}, {"per_layer_sliding_window": 64})
    server = dense.fill_caches(dense.gqa_server(tmp_path, *speculating(), *flags, layers=layers))
    assert server.graphs.min_cg_support == AttentionCGSupport.UNIFORM_BATCH
    batch = server.batch(LENGTHS, QUERIES)
    for layer in server.layers:
        calls = engine.spy(monkeypatch, layer.impl, "forward")
        with server.running(batch):
            out = layer(*dense.gqa_inputs(server, len(LENGTHS) * TOKENS))
        reference = dense.gqa_reference(layer, batch, calls[0][1], TOKENS)
        assert_matches(out.view_as(reference), reference)
    assert len(launches) == 2


def test_mla_matches_the_reference_unless_vllm_prefills_its_drafts(tmp_path, monkeypatch, launches):
    flags = *speculating(), *dense.within("TRITON_MLA")
    if engine.OLDEST:
        with pytest.raises(Unsupported, match="TritonMLABackend verifies drafts as prefill"):
            dense.mla_server(tmp_path, *flags)
        return
    server = dense.fill_caches(dense.mla_server(tmp_path, *flags))
    layer, batch, rows = server.layers[0], server.batch(LENGTHS[:3], QUERIES[:3]), 3 * TOKENS
    calls = engine.spy(monkeypatch, layer.impl, "forward_mqa")
    q = dense.normal(server, rows, dense.MLA_HEADS, dense.NOPE + dense.ROPE)
    new = dense.normal(server, rows, dense.RANK), dense.normal(server, rows, 1, dense.ROPE)
    with server.running(batch):
        layer(q, *new, output_shape=(rows, dense.MLA_HEADS * dense.NOPE))
    assert_matches(launches[-1][1], dense.mla_reference(layer, batch, calls[0][0], TOKENS))


@pytest.mark.parametrize("queries", [[TOKENS, 2], [1, 1], [TOKENS, 9]])
def test_a_step_with_other_counts_of_tokens_is_stocks(tmp_path, launches, queries):
    server = dense.fill_caches(dense.gqa_server(tmp_path, *speculating(), *dense.EXACT_STOCK))
    layer, batch = server.layers[0], server.batch([30, 12], queries)
    inputs, last_rows = dense.gqa_inputs(server, sum(queries)), torch.tensor(queries).cumsum(0) - 1
    with server.running(batch):
        out = layer(*inputs)
    q = inputs[0][last_rows].unflatten(1, (dense.HEADS, -1))
    reference = dense.gqa_reference(layer, batch, q)
    assert_matches(out[last_rows].view_as(reference), reference)
    assert not launches and publisher.status.state == "active"


def test_a_draft_models_layers_stay_stock(tmp_path):
    def without_the_last(layers):
        return torch.nn.ModuleList([*layers][:-1])

    server = dense.gqa_server(tmp_path, *speculating(), holder=without_the_last).allocate_caches()
    target, draft = server.config.compilation_config.static_forward_context.values()
    assert "Wavefill" in type(target.impl).__name__
    assert "Wavefill" not in type(draft.impl).__name__ + draft.attn_backend.__name__
    assert len(server.groups[0]) == 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_speculative_tokens_per_batch_size": [[1, 4, 3], [5, 8, 1]]}, "a varying number"),
        ({"num_speculative_tokens": 40}, "past the limit"),
    ],
)
def test_other_speculation_is_refused_by_name(tmp_path, options, reason):
    with pytest.raises(Unsupported, match=reason):
        dense.gqa_server(tmp_path, *speculating(**options))


@pytest.mark.gpu
def test_a_graph_that_was_captured_at_its_shortest_follows_later_steps(tmp_path):
    server = dense.fill_caches(dense.gqa_server(tmp_path, *speculating()))
    layer, graph = server.layers[0], torch.cuda.CUDAGraph()
    inputs = dense.gqa_inputs(server, TOKENS)
    with server.running(server.batch([TOKENS], [TOKENS], capturing=True)):
        layer(*inputs)
        with torch.cuda.graph(graph):
            out = layer(*inputs)
    batch = server.batch([engine.CONTEXT], [TOKENS])
    graph.replay()
    reference = dense.gqa_reference(layer, batch, inputs[0].unflatten(1, (dense.HEADS, -1)), TOKENS)
    assert_matches(out.view_as(reference), reference)
