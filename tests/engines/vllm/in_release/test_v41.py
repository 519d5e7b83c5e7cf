"""Decode through vLLM's own V4.1 layers, which it has from 0.35."""

import sys
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils import flashinfer

from sglang_wavefill import SparseCache
from sglang_wavefill.bench.sparse import baselines_vllm
from sglang_wavefill.bench.sparse.baselines import baseline_for
from sglang_wavefill.engines.common import sparse
from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.sparse import decoder, plan
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.reference import Problem
from sglang_wavefill.planner.plan import Route
from tests.engines.stock_calls import assert_same_call, handed, recorder
from tests.helpers import assert_matches, ints

from . import engine, test_v4
from . import v4_engine as v4
from . import v41_engine as v41
from .indexer_engine import drafting

launches = test_v4.launches
HOPPER, SM120 = "DeepseekV41HopperAttention", "DeepseekV4FlashInferSM120Attention"
on_each_card = pytest.mark.parametrize("card", [HOPPER, SM120], indirect=True)
# The second indexer of a cache picks fewer keys than the first.
CHOSEN = {1: 34, 3: 5, 4: 70}


@pytest.fixture
def card(request, monkeypatch):
    """The card on which vLLM should choose the class of this name."""
    if request.param == SM120:
        monkeypatch.setattr(flashinfer, "has_flashinfer_sparse_mla_sm120_config", lambda *_: True)
        monkeypatch.setattr(type(current_platform), "capability", DeviceCapability(12, 0))
        request.getfixturevalue("planned_for_sm120")
    return request.param


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(decoder, "check_configs", lambda configs, *_, **__: (configs, 0.0))


@pytest.fixture
def stock_decodes(monkeypatch):
    hopper = v41.import_without_cute(f"{v41.HOPPER}.attention")
    return engine.spy(monkeypatch, hopper, "sparse_mla", result=None)


def assert_a_pass_matches(server, batch, chosen):
    for layer, seen in v41.prepare(server, batch, chosen):
        q = v4.queries(layer, len(seen))
        assert_matches(v41.attend(layer, q), v4.reference(layer, q, seen))


@on_each_card
def test_each_layer_matches_the_reference(tmp_path, monkeypatch, launches, wavefill_log, card):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    server = v41.v41_server(tmp_path).allocate_caches(v4.CACHE_BYTES)
    with server.running(batch := server.batch([70, 1, 0])):
        assert_a_pass_matches(server, batch, CHOSEN)
    server.finish_warming_up()
    assert len(launches) == len(server.layers) and publisher.status.state == "active"

    indexer, block, active, *_ = wavefill_log()
    assert "keeping the stock indexer: V4.1" in indexer and "keeping the stock block" in block
    assert f"8 heads within {card}" in active  # Our flag did not change vLLM's choice.
    assert {layer.layer for layer in publisher.status.plans[3]} == {"swa", "c1", "c2"}


def test_each_choice_of_keys_has_its_own_schedule(tmp_path, monkeypatch):
    real, schedules = plan.cheapest_launch, engine.spy(monkeypatch, decoder, "launch_balance")
    monkeypatch.setattr(
        plan, "cheapest_launch", lambda *a: replace(real(*a), split=SplitConfig(parts=3))
    )
    server = v41.v41_server(tmp_path).allocate_caches(v4.CACHE_BYTES)
    # vLLM warms a graph up and captures it with the same metadata.
    with server.running(batch := server.batch([18, 4])):
        for chosen in (CHOSEN, {1: 3, 3: 8, 4: 1}):
            assert_a_pass_matches(server, batch, chosen)
    assert len(schedules) == 2 * (1 + len(v41.INDEX_SOURCES))


def test_each_token_of_a_verify_is_a_row(tmp_path, launches, wavefill_log):
    server = v41.v41_server(tmp_path, *drafting(3)).allocate_caches(v4.CACHE_BYTES)
    with server.running(batch := server.batch([9, 4], queries=[3, 3])):
        assert_a_pass_matches(server, batch, CHOSEN)
    assert len(launches) == len(server.layers) and wavefill_log()[-1].endswith(
        "3 rows to a request"
    )


@pytest.mark.usefixtures("unchecked")
def test_a_replay_batch_is_stocks(tmp_path, monkeypatch, stock_decodes):
    launches = engine.spy(monkeypatch, decoder, "launch_sparse", result=None)
    module = import_module(f"{v41.PACKAGE}.decoder_replay_layers")
    replay = module.DecoderReplayLayers(v4.WINDOW, None, None, set(), "")
    monkeypatch.setattr(v41.Model, "decoder_replay_layers", replay)
    server = v41.v41_server(tmp_path).allocate_caches(v4.CACHE_BYTES)
    layer, batch = server.layers[4], server.batch([30, 12])
    for replay.replay_batch, ours in ((module.ReplayBatch(ints([0, 1]), None), 0), (None, 1)):
        v4.attend(server, layer, batch, v4.queries(layer, 2))
        assert (len(stock_decodes), len(launches)) == (1, ours)
    assert publisher.status.state == "active"


def test_v41s_own_rows_stay_stock(tmp_path, monkeypatch, wavefill_log):
    attention = import_module(f"{v41.PACKAGE}.attention")
    monkeypatch.setattr(attention, "_use_v41_mxfp8_kv_record", lambda: True)
    for dtype, reason in (("fp8", "rows of 528 bytes"), ("nvfp4_ds_mla", "is nvfp4_ds_mla")):
        server = v41.v41_server(tmp_path, "--kv-cache-dtype", dtype)
        assert {type(layer).__name__ for layer in server.layers} == {HOPPER}
        assert "keeping stock attention" in wavefill_log()[-1] and reason in wavefill_log()[-1]


def test_another_class_of_layer_stays_stock(tmp_path):
    kind = import_module(f"{v41.PACKAGE}.nvidia.flashmla").DeepseekV4FlashMLAAttention
    assert {type(layer) for layer in v41.v41_server(tmp_path, kind=kind).layers} == {kind}
    assert "DeepseekV4FlashMLAAttention, which we do not extend" in publisher.status.problem


@pytest.mark.usefixtures("unchecked")
def test_strict_stops_a_server_that_insists_on_the_block(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setenv("SGLANG_WAVEFILL_FUSED_BLOCK", "on")
    with pytest.raises(Unsupported, match=r"its layers are V4\.1's"):
        v41.v41_server(tmp_path)


@on_each_card
@pytest.mark.usefixtures("unchecked")
def test_the_race_calls_stock_as_the_layer_does(tmp_path, monkeypatch, card):
    monkeypatch.setattr(plan, "decide_route", lambda *_: Route(False, "it is faster"))
    monkeypatch.setattr(baselines_vllm, "require_architecture", lambda *_: None)
    opened = engine.spy(monkeypatch, sparse, "open_tables")
    server = v41.v41_server(tmp_path).allocate_caches(v4.CACHE_BYTES)
    kind = type(server.layers[0]).__bases__[1]
    if card == SM120:
        name, owner, kernel = (
            "flashinfer_trtllm_batch_decode_sparse_mla_dsv4",
            flashinfer,
            recorder(),
        )
        monkeypatch.setattr(kind, "_get_workspace", staticmethod(lambda _: None))
    else:
        name, owner = "sparse_mla", sys.modules[baselines_vllm.V41_KERNEL]
        kernel = recorder(owner.sparse_mla)
    for module in (owner, sys.modules[kind.__module__]):
        monkeypatch.setattr(module, name, kernel)

    batch, (swa, top_k) = server.batch([390, 1, 9]), opened[0][0]
    assert swa.stock == top_k.stock == ("vllm_flashinfer" if card == SM120 else "vllm_v41")
    for layer, race in ((server.layers[0], swa), (server.layers[4], top_k)):
        q, window = v4.queries(layer, 3), layer.swa_cache_layer.kv_cache
        theirs = handed(v4.attend, server, layer, batch, q)
        stores = zip((window, layer.kv_cache), (race.spec.window, race.spec.capacity), strict=True)
        caches = tuple(
            SparseCache(pages.flatten(1), pages.shape[1], torch.zeros(3, n).int(), ints([1] * 3))
            for pages, n in stores
            if n
        )
        monkeypatch.setattr(baselines_vllm, "SM_SCALE", layer.scale)
        problem = Problem(q[:, : v4.HEADS], caches, layer.attn_sink[: v4.HEADS])
        ours = handed(baseline_for(race.stock, race.spec, "vllm")(problem), caches)
        assert_same_call(ours, theirs, ("sink", "sinks"), ["workspace_buffer"])
        assert race.batches and race.window_page == window.shape[1]
