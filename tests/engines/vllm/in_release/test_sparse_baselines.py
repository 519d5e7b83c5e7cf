"""The race hands each sparse stock kernel what vLLM's own layers hand it."""

import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils import deep_gemm, flashinfer

from sglang_wavefill import SparseCache
from sglang_wavefill.bench.indexer.baselines import BASELINES
from sglang_wavefill.bench.sparse import baselines_vllm, operands
from sglang_wavefill.bench.sparse.baselines import baseline_for
from sglang_wavefill.engines.common import sparse
from sglang_wavefill.engines.vllm.backends.indexer import SCORES
from sglang_wavefill.ops.indexer import plan as indexer_plan
from sglang_wavefill.ops.indexer.params import IndexerParams
from sglang_wavefill.ops.sparse import decoder, plan
from sglang_wavefill.ops.sparse.reference import Problem
from sglang_wavefill.planner.plan import Route
from tests.engines.stock_calls import assert_same_call, handed, recorder
from tests.helpers import ints

from . import dsa_engine as dsa
from . import engine, indexer_engine, test_dsa, test_v4
from . import v4_engine as v4

kind, flashmla_without_a_gpu = test_v4.kind, test_dsa.flashmla_without_a_gpu
deepgemm_calls = indexer_engine.deepgemm_calls
ONCE_A_STEP = "tile_scheduler_metadata", "schedule_metadata", "workspace_buffer"


@pytest.fixture(autouse=True)
def races(monkeypatch):
    """The races that the server has asked for. It then leaves all of its layers to stock."""
    for module in (plan, indexer_plan):
        monkeypatch.setattr(module, "decide_route", lambda *_: Route(False, "it is faster"))
    monkeypatch.setattr(decoder, "check_configs", lambda configs, *_, **__: (configs, 0.0))
    monkeypatch.setattr(baselines_vllm, "require_architecture", lambda *_: None)
    monkeypatch.setattr(baselines_vllm, "FLASHINFER_WORKSPACE_BYTES", 1)
    opened = engine.spy(monkeypatch, sparse, "open_tables")
    return lambda kind: [race for race in opened[0][0] if race.spec.kind == kind]


def record(patch, name, *owners):
    for owner in owners:
        patch.setattr(owner, name, recorder())


def flashmla_module(patch):
    module = import_module(baselines_vllm.FLASHMLA)
    patch.setattr(module, "get_mla_metadata", lambda: (None, None))
    return module


def with_scale(patch, scale):
    for module in (baselines_vllm, operands):
        patch.setattr(module, "SM_SCALE", scale)


@pytest.mark.parametrize("kind", [test_v4.FLASHMLA, test_v4.SM120], indirect=True)
def test_v4_attention(tmp_path, monkeypatch, races, kind):
    home = sys.modules[kind.__module__]
    if kind is test_v4.SM120:
        record(monkeypatch, "flashinfer_trtllm_batch_decode_sparse_mla_dsv4", home, flashinfer)
        monkeypatch.setattr(kind, "_get_workspace", staticmethod(lambda _: None))
    else:
        record(monkeypatch, "flash_mla_with_kvcache", home, flashmla_module(monkeypatch))
    server = v4.v4_server(tmp_path, kind=kind).allocate_caches(v4.CACHE_BYTES)
    batch = server.batch([390, 1, 9])
    for layer, name in zip(server.layers, ("swa", "c4", "c128"), strict=False):
        window = batch.metadata[layer.swa_cache_layer.prefix]
        for schedule in ("swaonly", "c4a", "c128a"):
            setattr(window, f"tile_sched_{schedule}", object())
        q = v4.queries(layer, 3)
        theirs = handed(v4.attend, server, layer, batch, q)

        (race,) = races(name)
        assert race.window_page == layer.swa_cache_layer.kv_cache.shape[1]
        widths = race.spec.window, race.spec.capacity
        if name == "c128":  # vLLM pads this list further than the spec does.
            widths = (
                widths[0],
                batch.metadata[layer.prefix].c128a_global_decode_topk_indices.shape[2],
            )
        stores = zip((layer.swa_cache_layer.kv_cache, layer.kv_cache), widths, strict=True)
        caches = tuple(
            SparseCache(pages.flatten(1), pages.shape[1], torch.zeros(3, n).int(), ints([1] * 3))
            for pages, n in stores
            if n
        )
        problem = Problem(q[:, : v4.HEADS], caches, layer.attn_sink[: v4.HEADS])
        with_scale(monkeypatch, layer.scale)
        ours = handed(baseline_for(race.stock, race.spec, "vllm")(problem), caches)
        ignored = *ONCE_A_STEP, *["out"] * (kind is test_v4.FLASHMLA)  # Ours lets it allocate that.
        assert_same_call(ours, theirs, ("attn_sink", "sinks"), ignored)


@pytest.mark.parametrize(
    ("backend", "model", "stock"),
    [
        (test_dsa.FLASH_ATTN, dsa.V32, "fa3"),
        (test_dsa.FLASHMLA, dsa.V32, "flashmla"),
        (test_dsa.FLASHMLA, dsa.V32 | {"num_attention_heads": 32}, "flashmla"),
        (test_dsa.SM120, dsa.V32, "flashinfer_pow2"),
        (test_dsa.SM120, dsa.GLM, "flashinfer"),
    ],
)
def test_dsa_attention(tmp_path, monkeypatch, races, backend, model, stock):
    if backend == test_dsa.SM120:
        monkeypatch.setattr(flashinfer, "has_flashinfer_sparse_mla_sm120", lambda: True)
        monkeypatch.setattr(type(current_platform), "capability", DeviceCapability(12, 0))
    flags = test_dsa.FP8 if backend == test_dsa.FLASHMLA else ()
    server = dsa.fill_caches(dsa.dsa_server(tmp_path, backend, *flags, model=model))
    layer, (race,) = server.layers[0], races("dsa")
    home = sys.modules[type(layer.impl).__bases__[1].__module__]
    if backend == test_dsa.SM120:
        record(monkeypatch, "flashinfer_trtllm_batch_decode_with_kv_cache_mla", flashinfer)
        layer.impl._workspace_buffer = torch.empty(0)
    elif backend == test_dsa.FLASHMLA:
        monkeypatch.setattr(home.ops, "concat_mla_q", lambda *_: None)
        record(monkeypatch, "flash_mla_with_kvcache", home, flashmla_module(monkeypatch))
    else:
        interface = import_module("vllm.vllm_flash_attn.flash_attn_interface")
        record(monkeypatch, "flash_attn_varlen_func", home, interface)
    with server.running(batch := server.batch([300, 1, 70])):
        theirs = handed(dsa.attend, layer, batch, 3)

    cache = SparseCache(*dsa.rows_of(layer), torch.zeros(3, dsa.TOP_K).int(), ints([1] * 3), "dsa")
    problem = Problem(torch.zeros(3, layer.num_heads, 576).bfloat16(), (cache,), None)
    with_scale(monkeypatch, layer.scale)
    ours = handed(baseline_for(race.stock, race.spec, "vllm")(problem), [cache])
    assert race.stock == stock
    assert_same_call(ours, theirs, ignored=ONCE_A_STEP)


@pytest.mark.parametrize(
    ("tokens", "stock"),
    [
        (1, "deepgemm"),
        (2, "deepgemm_together"),
        (3, "deepgemm"),
        (4, "deepgemm" if engine.OLDEST else "deepgemm_together"),
    ],
)
def test_the_indexer(tmp_path, monkeypatch, races, tokens, stock):
    kernel = recorder(indexer_engine.DEEPGEMM)
    for module in (sparse_attn_indexer, deep_gemm):
        monkeypatch.setattr(module, SCORES, kernel)
    if not engine.OLDEST:  # This is what it asks on an H100 that has DeepGEMM.
        builder = "vllm.v1.attention.backends.mla.indexer"
        monkeypatch.setattr(f"{builder}._supports_native_decode", deep_gemm.native_next_n_supported)
    flags = indexer_engine.drafting(tokens)
    server = dsa.fill_caches(dsa.dsa_server(tmp_path, test_dsa.FLASH_ATTN, *flags))
    operator, race = server.layers[0].indexer.indexer_op, races("indexer")[-1]
    q, weights = indexer_engine.queries(race.spec.heads, 2 * tokens)
    with server.running(server.batch([300, 70], [tokens] * 2)):
        theirs = handed(indexer_engine.choose, operator, q, weights)

    monkeypatch.setattr(deep_gemm, "get_paged_mqa_logits_metadata", lambda *_: None)
    card = SimpleNamespace(multi_processor_count=2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    lengths = ints([length - later for length in (300, 70) for later in reversed(range(tokens))])
    table = torch.zeros(2, race.context_limit // 64).int()
    step = IndexerParams(q, operator.k_cache.kv_cache.flatten(1), weights, lengths, table)
    ours = handed(BASELINES["vllm"][race.stock](step), step.pages)
    assert (race.stock, race.spec.tokens) == (stock, tokens)
    assert_same_call(ours, theirs, ["context_lens"], ONCE_A_STEP)
