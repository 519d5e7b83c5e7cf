"""Decode through vLLM's own V4 layers, which take no backend from its registry."""

import pytest
import torch
from vllm.models.deepseek_v4.nvidia import flashinfer_sparse
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils import flashinfer

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.selftest import TOLERANCE, relative_error
from sglang_wavefill.ops.sparse import decoder, plan
from sglang_wavefill.planner.plan import Route
from tests.helpers import DEVICE, assert_matches

from . import engine, indexer_engine
from . import v4_engine as v4
from .indexer_engine import drafting

# Past the window and a C128 page, one key, and a graph's padding.
LENGTHS = [390, 1, 9, 0]
FLASHMLA, SM120 = DeepseekV4FlashMLAAttention, flashinfer_sparse.DeepseekV4FlashInferSM120Attention
deepgemm_calls, scorings = indexer_engine.deepgemm_calls, indexer_engine.scorings


@pytest.fixture
def launches(monkeypatch):
    return engine.spy(monkeypatch, decoder, "launch_sparse")


@pytest.fixture
def stock_decodes(monkeypatch):
    return engine.spy(monkeypatch, FLASHMLA, "_forward_decode", result=None)


@pytest.fixture
def kind(request, monkeypatch):
    """A class of layer, on the card that vLLM chooses it for."""
    if request.param is SM120:
        for probe in ("has_flashinfer_sparse_mla_sm120", "has_flashinfer_sparse_mla_sm120_config"):
            monkeypatch.setattr(flashinfer, probe, lambda *_: True, raising=False)
        monkeypatch.setattr(type(current_platform), "capability", DeviceCapability(12, 0))
        request.getfixturevalue("planned_for_sm120")
    return request.param


def on_each_card(on_sm90, on_sm120):
    """Return a test's parameters. Only a CPU can stand for sm120."""
    return [(FLASHMLA, each) for each in on_sm90] + [(SM120, on_sm120)] * (DEVICE == "cpu")


@pytest.mark.parametrize(("kind", "heads"), on_each_card([8, 64], 8), indirect=["kind"])
def test_each_kind_of_layer_matches_the_reference(
    tmp_path, monkeypatch, launches, wavefill_log, kind, heads
):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setenv("SGLANG_WAVEFILL_FUSED_BLOCK", "off")  # These layers are not a model.
    if heads == 64:  # Their start-up check would take the interpreter minutes.
        monkeypatch.setattr(decoder, "check_configs", lambda configs, *_, **__: (configs, 0.0))
    server = v4.v4_server(tmp_path, kind=kind, heads=heads).allocate_caches(v4.CACHE_BYTES)
    batch = server.batch(LENGTHS)
    for layer in server.layers:
        seen, q = v4.prepare(layer, batch), v4.queries(layer, len(LENGTHS))
        assert_matches(v4.attend(server, layer, batch, q), v4.reference(layer, q, seen))
    assert len(launches) == len(server.layers)

    active, planned = wavefill_log()
    assert f"{heads} heads within {kind.__name__}" in active and "indexer for 64 heads" in active
    assert planned.startswith("wavefill plan, batch 4: swa")
    assert [layer.layer for layer in publisher.status.plans[4]] == ["swa", "c4", "c128"]


@pytest.mark.parametrize(("kind", "tokens"), on_each_card([2], 8), indirect=["kind"])
def test_each_token_of_a_verify_is_a_row(tmp_path, launches, wavefill_log, kind, tokens):
    server = v4.v4_server(tmp_path, *drafting(tokens), kind=kind).allocate_caches(v4.CACHE_BYTES)
    batch = server.batch([40, 9], queries=[tokens] * 2)
    for layer in server.layers[:3]:
        seen, q = v4.prepare(layer, batch), v4.queries(layer, 2 * tokens)
        chosen = layer.topk_indices_buffer
        chosen[: 2 * tokens] = chosen[:2].repeat_interleave(tokens, 0)
        # The window's keys come first, and a token sees none that follow it.
        each_tokens = [
            torch.cat([keys[: length - later], keys[length:]])
            for keys, length in zip(seen, batch.lengths, strict=True)
            for later in reversed(range(tokens))
        ]
        assert_matches(v4.attend(server, layer, batch, q), v4.reference(layer, q, each_tokens))
    assert len(launches) == 3
    assert wavefill_log()[-1].startswith("wavefill plan, batch 2: ")
    assert wavefill_log()[-1].endswith(f"{tokens} rows to a request")


@pytest.mark.parametrize(("kind", "tokens"), on_each_card([1, 3], 8), indirect=["kind"])
def test_the_indexer_chooses_as_float64(
    tmp_path, monkeypatch, scorings, deepgemm_calls, kind, tokens
):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setattr(v4, "TOP_K", 32)
    server = v4.v4_server(tmp_path, *drafting(tokens), kind=kind).allocate_caches(v4.CACHE_BYTES)
    engine.spy(monkeypatch, decoder, "launch_sparse", result=None)  # Other tests check attention.
    queries = [tokens] * 3 + [0]
    batch = server.batch([390, max(tokens, 3), 9, 0], queries)
    for layer in server.layers:
        if layer.indexer:
            operator, index = layer.indexer.indexer_op, indexer_engine.queries(64, 4 * tokens)
            indexer_engine.fill_keys(operator)
            with server.running(batch):
                indexer_engine.choose(operator, *index)
            indexer_engine.assert_chooses_as_float64(operator, batch, queries, *index, ratio=4)
        v4.attend(server, layer, batch, v4.queries(layer, 4 * tokens))
    assert [params.tokens for params, *_ in scorings] == [tokens] * 2 and not deepgemm_calls

    server.finish_warming_up()
    assert [layer.layer for layer in publisher.status.plans[4]] == ["swa", "c4", "c128", "indexer"]


def test_a_mixed_batch_is_stocks(tmp_path, monkeypatch, launches, stock_decodes):
    engine.spy(monkeypatch, FLASHMLA, "_forward_prefill", result=None)
    server = v4.v4_server(tmp_path).allocate_caches(v4.CACHE_BYTES)
    layer = server.layers[0]
    v4.attend(server, layer, server.batch([30, 12], queries=[1, 5]), v4.queries(layer, 6))
    assert (len(stock_decodes), launches, publisher.status.state) == (1, [], "active")


def test_a_batch_that_the_plan_routes_to_stock_goes_there(
    tmp_path, monkeypatch, launches, stock_decodes, wavefill_log
):
    server = v4.v4_server(tmp_path).allocate_caches(v4.CACHE_BYTES)
    monkeypatch.setattr(plan, "choose_route", lambda *_: Route(False, "it is faster"))
    batch = server.batch([5])
    for layer in server.layers:
        v4.attend(server, layer, batch, v4.queries(layer, 1))
    assert (len(stock_decodes), launches) == (len(server.layers), [])
    assert "stock" in wavefill_log()[-1]
    assert "routes every layer to stock" in publisher.status.problem


def test_graphs_that_never_reached_our_hook_are_reported(tmp_path, monkeypatch):
    server = v4.v4_server(tmp_path)
    server.finish_warming_up()
    assert publisher.status.problem.endswith("decode 4 of 4 attention layers without calling us")
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    with pytest.raises(Unsupported, match="without calling us"):
        server.finish_warming_up()


def test_a_hook_with_other_arguments_is_left_alone(tmp_path, monkeypatch, wavefill_log):
    monkeypatch.setattr(FLASHMLA, "_forward_decode", lambda self, q, cache, output: None)
    server = v4.v4_server(tmp_path)
    assert {type(layer) for layer in server.layers} == {FLASHMLA}
    assert wavefill_log() == [
        "wavefill: keeping stock attention: this vLLM's V4 `_forward_decode` takes other "
        "arguments: ('q', 'cache', 'output')"
    ]


@pytest.mark.gpu
def test_a_graph_agrees_with_flashmla_on_later_steps(tmp_path, launches):
    server = v4.v4_server(tmp_path).allocate_caches(v4.CACHE_BYTES)
    layer, graph = server.layers[2], torch.cuda.CUDAGraph()
    q, batch = v4.queries(layer, 4).nan_to_num(), server.batch([1] * 4, capturing=True)
    v4.attend(server, layer, batch, q)
    with torch.cuda.graph(graph):
        out = v4.attend(server, layer, batch, q)
    batch = server.batch([engine.CONTEXT, 130, 5, 1])
    seen = v4.prepare(layer, batch)
    graph.replay()
    assert_matches(out, v4.reference(layer, q, seen))

    layer.__class__, ours = FLASHMLA, len(launches)
    assert relative_error(out, v4.attend(server, layer, batch, q).double()) <= 2 * TOLERANCE
    assert len(launches) == ours == 2
