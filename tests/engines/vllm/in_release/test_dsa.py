"""Decode and verify through vLLM's own DSA layers, from the indexer's logits to attention."""

import pytest
import torch
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils import flashinfer
from vllm.v1.attention.backends.mla import flashmla_sparse
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.vllm.backends.indexer import SCORES
from sglang_wavefill.engines.vllm.support_sparse import DSA_BACKENDS
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.selftest import TOLERANCE, relative_error
from sglang_wavefill.ops.indexer import scorer
from sglang_wavefill.ops.sparse import decoder, plan
from sglang_wavefill.planner.plan import Route
from tests.helpers import DEVICE, assert_matches

from . import dsa_engine as dsa
from . import engine, indexer_engine
from .dsa_engine import LAYERS
from .indexer_engine import drafting

FLASH_ATTN, FLASHMLA, SM120 = DSA_BACKENDS
FP8 = "--kv-cache-dtype", "fp8"
# Past the top-k, one key, under the top-k, and a graph's padding.
LENGTHS = [300, 1, 70, 0]
deepgemm_calls, scorings = indexer_engine.deepgemm_calls, indexer_engine.scorings


@pytest.fixture(autouse=True)
def flashmla_without_a_gpu(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(flashmla_sparse, "get_mla_metadata", lambda *_, **__: (None, None))
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)


@pytest.fixture
def launches(monkeypatch):
    return engine.spy(monkeypatch, decoder, "launch_sparse")


def stock_attention(monkeypatch, server):
    """Replaces the stock method under ours, and returns the list of its calls."""
    calls = []

    def forward_mqa(_, q, *__):
        calls.append(len(q[0]))
        return torch.zeros_like(q[0], memory_format=torch.contiguous_format), None

    monkeypatch.setattr(type(server.layers[0].impl).__bases__[1], "forward_mqa", forward_mqa)
    return calls


def assert_step_matches(server, lengths, queries):
    batch = server.batch(lengths, queries)
    rows = batch.metadata[server.layers[0].layer_name].num_actual_tokens
    with server.running(batch):
        for layer in server.layers:
            q, out, index = dsa.attend(layer, batch, rows)
            if index:
                operator = layer.indexer.indexer_op
                indexer_engine.assert_chooses_as_float64(operator, batch, queries, *index)
            assert_matches(out, dsa.reference(layer, batch, queries, q))


def run_step(server, lengths, queries):
    batch = server.batch(lengths, queries)
    with server.running(batch):
        for layer in server.layers:
            dsa.attend(layer, batch, sum(queries))


@pytest.mark.parametrize(
    ("backend", "flags", "rows", "model"),
    [
        pytest.param(FLASH_ATTN, (), "bf16", dsa.V32, id="default"),
        pytest.param(FLASH_ATTN, (), "bf16", dsa.V32_TP8, id="tp8", marks=pytest.mark.full),
        pytest.param(FLASH_ATTN, (), "bf16", dsa.GLM, id="glm"),
        pytest.param(FLASHMLA, (), "bf16", dsa.V32, id="flashmla"),
        pytest.param(FLASHMLA, FP8, "FP8", dsa.GLM, id="fp8"),
        *[pytest.param(SM120, (), "FP8", dsa.V32, id="sm120")] * (DEVICE == "cpu"),
    ],
)
def test_dsa_matches_the_reference(
    tmp_path, monkeypatch, launches, scorings, deepgemm_calls, wavefill_log, backend, flags, rows,
    model,
):  # fmt: skip
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    if backend == SM120:
        monkeypatch.setattr(flashinfer, "has_flashinfer_sparse_mla_sm120", lambda: True)
        monkeypatch.setattr(type(current_platform), "capability", DeviceCapability(12, 0))
    server = dsa.fill_caches(dsa.dsa_server(tmp_path, backend, *flags, model=model))
    assert_step_matches(server, LENGTHS, [1, 1, 1, 0])
    indexed = 1 if model is dsa.GLM else LAYERS
    assert (len(launches), len(scorings), deepgemm_calls) == (LAYERS, indexed, [])

    server.finish_warming_up()
    *unraced, active, planned = wavefill_log()
    has_no_baseline = (backend, rows) == (FLASHMLA, "bf16")
    assert ["cannot be raced" in line for line in unraced] == [True] * has_no_baseline
    assert f"{model['num_attention_heads']} heads of DSA on {rows} rows, within {backend}" in active
    assert f"indexer for {model['index_n_heads']} heads" in active
    assert planned.startswith("wavefill plan, batch 4: dsa NSPLIT")
    assert [layer.layer for layer in publisher.status.plans[4]] == ["dsa", "indexer"]


def test_each_step_has_its_own_lengths_and_pages_may_lie_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    server = dsa.fill_caches(dsa.dsa_server(tmp_path, FLASH_ATTN))
    for layer in server.layers:  # As in the layouts that keep all layers of a block together.
        layer.kv_cache = torch.stack([layer.kv_cache.flip(0), layer.kv_cache], 1)[:, 1]
    for lengths in ([3, 140], [90, 2]):
        assert_step_matches(server, lengths, [1, 1])


@pytest.mark.parametrize(
    ("flags", "tokens", "together"),
    [
        (drafting(3), 3, 3),
        (drafting(2), 2, 2),  # vLLM keeps these requests whole, where it flattens the others.
        ((*drafting(3), "-cc.cudagraph_mode=FULL"), 3, 1),
    ],
)
def test_each_token_of_a_verify_sees_its_own_keys(
    tmp_path, monkeypatch, launches, scorings, wavefill_log, flags, tokens, together
):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setenv("SGLANG_WAVEFILL_ROUTE", "ours")
    server = dsa.fill_caches(dsa.dsa_server(tmp_path, FLASH_ATTN, *flags))
    assert_step_matches(server, [193, 4], [tokens, tokens])
    assert (
        len(launches) == LAYERS
        and [params.tokens for params, *_ in scorings] == [together] * LAYERS
    )
    assert wavefill_log()[-1].startswith("wavefill plan, batch 2: dsa")
    assert wavefill_log()[-1].endswith(f"{tokens} rows to a request")


@pytest.mark.parametrize(("queries", "together"), [([3, 3, 0], 3), ([3, 1, 2], 1)])
def test_a_verify_with_padding_or_fewer_drafts(tmp_path, monkeypatch, scorings, queries, together):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    server = dsa.fill_caches(dsa.dsa_server(tmp_path, FLASH_ATTN, *drafting(3)))
    assert_step_matches(server, [200, 140, 9 * queries[-1]], queries)
    assert [params.tokens for params, *_ in scorings] == [together] * LAYERS


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (drafting(2), "DeepGEMM scores a request's 2 tokens together"),
        (("-ac.indexer_kv_dtype=mxfp4",), "its keys are FP4"),
    ],
)
def test_an_indexer_that_stays_stock_says_so(tmp_path, monkeypatch, wavefill_log, flags, reason):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    stock = getattr(sparse_attn_indexer, SCORES)
    dsa.dsa_server(tmp_path, FLASH_ATTN, *flags)
    kept, active = wavefill_log()
    assert kept.startswith(f"wavefill: keeping the stock indexer: {reason}")
    assert f"stock indexer ({reason}" in active and publisher.status.state == "active"
    assert getattr(sparse_attn_indexer, SCORES) is stock


def test_a_short_prompt_is_stocks(tmp_path, monkeypatch, launches, scorings, deepgemm_calls):
    server = dsa.fill_caches(dsa.dsa_server(tmp_path, FLASH_ATTN))
    stock, batch = stock_attention(monkeypatch, server), server.batch([30, 12], [1, 5])
    layer = server.layers[0]
    assert not batch.metadata[layer.layer_name].num_prefills
    batch.metadata[layer.indexer.k_cache.prefix].prefill.chunks.clear()  # Their kernels are CUDA.
    with server.running(batch):
        dsa.attend(layer, batch, 6)
    assert (stock, len(deepgemm_calls), launches, scorings) == ([6], 1, [], [])
    assert publisher.status.state == "active"


def test_a_draft_models_indexer_is_stocks(tmp_path, scorings, deepgemm_calls):
    server = dsa.fill_caches(dsa.dsa_server(tmp_path, FLASH_ATTN))
    operator = server.layers[0].indexer.indexer_op
    draft = torch.nn.Module()
    draft.prefix, draft.kv_cache = operator.k_cache.prefix, operator.k_cache.kv_cache.clone()
    operator.k_cache = draft
    with server.running(server.batch([30])):
        indexer_engine.choose(operator, *indexer_engine.queries(16, 1))
    assert (len(deepgemm_calls), scorings) == (1, [])


def test_a_batch_that_the_plan_routes_to_stock_keeps_our_indexer(
    tmp_path, monkeypatch, launches, scorings, wavefill_log
):
    server = dsa.fill_caches(dsa.dsa_server(tmp_path, FLASH_ATTN))
    stock = stock_attention(monkeypatch, server)
    monkeypatch.setattr(plan, "choose_route", lambda *_: Route(False, "it is faster"))
    run_step(server, [5], [1])
    assert (stock, launches, len(scorings)) == ([1] * LAYERS, [], LAYERS)
    assert "dsa stock (it is faster); indexer NSPLIT" in wavefill_log()[-1]


def test_calls_that_we_cannot_serve_go_to_stock(
    tmp_path, monkeypatch, deepgemm_calls, wavefill_log
):
    def refuse(*_):
        raise Unsupported("it is odd")

    server = dsa.fill_caches(dsa.dsa_server(tmp_path, FLASH_ATTN))
    stock = stock_attention(monkeypatch, server)
    monkeypatch.setattr(scorer, "expect_params", refuse)
    run_step(server, [5], [1])
    assert (stock, len(deepgemm_calls), publisher.status.state) == ([], LAYERS, "active")
    assert "stock indexer (a call cannot be served: it is odd)" in publisher.status.detail

    monkeypatch.setattr(decoder, "expect_layer", refuse)
    run_step(server, [5, 6], [1, 1])
    assert (stock, publisher.status.state) == ([2] * LAYERS, "stock")
    assert wavefill_log()[-1].endswith("a decode call cannot be served: it is odd")


def test_graphs_that_never_reached_our_indexer_are_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    server = dsa.fill_caches(dsa.dsa_server(tmp_path, FLASH_ATTN))
    with pytest.raises(Unsupported, match="decode 2 of 2 attention layers without calling us"):
        server.finish_warming_up()
    indexer_engine.spy_on_deepgemm(monkeypatch)  # As another plugin might replace the function.
    run_step(server, [5], [1])
    with pytest.raises(Unsupported, match="score their keys without calling us"):
        server.finish_warming_up()


@pytest.mark.parametrize(
    ("model", "flags", "reason"),
    [
        (dsa.V32, ("--dtype", "float16"), "not bfloat16"),
        (dsa.V32 | {"kv_lora_rank": 256}, (), "dimensions are (256, 64)"),
        (dsa.V32, (*FP8, "--kv-cache-dtype-skip-layers", "1"), "differ in their KV caches"),
    ],
)
def test_a_model_that_we_do_not_serve_is_left_whole(tmp_path, wavefill_log, model, flags, reason):
    stock = getattr(sparse_attn_indexer, SCORES)
    server = dsa.dsa_server(
        tmp_path, FLASHMLA if "fp8" in flags else FLASH_ATTN, *flags, model=model
    )
    (line,) = wavefill_log()
    assert line.startswith("wavefill: keeping stock attention: ") and reason in line
    assert not any("Wavefill" in type(layer.impl).__name__ for layer in server.layers)
    assert getattr(sparse_attn_indexer, SCORES) is stock


def test_the_caches_that_each_backend_takes_are_those_that_the_check_assumes():
    dtypes = "auto", "fp8", "fp8_e4m3", "fp8_ds_mla"
    taken = [
        [*filter(AttentionBackendEnum[name].get_class().supports_kv_cache_dtype, dtypes)]
        for name in DSA_BACKENDS
    ]
    assert taken == [["auto"], ["auto", "fp8", "fp8_ds_mla"], [*dtypes]]


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "flags"), [(FLASH_ATTN, ()), (FLASHMLA, FP8)])
def test_a_graph_agrees_with_stock_on_later_steps(tmp_path, launches, backend, flags):
    server = dsa.fill_caches(dsa.dsa_server(tmp_path, backend, *flags))
    layer, graph = server.layers[0], torch.cuda.CUDAGraph()
    with server.running(batch := server.batch([1] * 4, capturing=True)):
        dsa.attend(layer, batch, 4)
        with torch.cuda.graph(graph):
            q, out, index = dsa.attend(layer, batch, 4)
    batch = server.batch([engine.CONTEXT, 130, 5, 1])
    graph.replay()
    indexer_engine.assert_chooses_as_float64(layer.indexer.indexer_op, batch, [1] * 4, *index)
    assert_matches(out, dsa.reference(layer, batch, [1] * 4, q))

    stock, halves = type(layer.impl).__bases__[1], q.split([dsa.RANK, dsa.ROPE], -1)
    with server.running(batch):
        metadata = batch.metadata[layer.layer_name]
        theirs, _ = stock.forward_mqa(layer.impl, halves, layer.kv_cache, metadata, layer)
    assert relative_error(out, theirs.double()) <= 2 * TOLERANCE and len(launches) == 2
