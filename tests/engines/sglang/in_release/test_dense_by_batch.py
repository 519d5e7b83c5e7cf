"""Each kind of dense layer takes, at each batch size, the route that the tuned tables give it."""

from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch
import triton

from . import dense_engine
from .dense_engine import History, build, gqa_layer, make_runner, speculating, whole

# isort: split
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.sglang.backends import dense_build
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.dense.spec import DenseSpec
from tests.dense_tables import dense_entries, tune
from tests.helpers import assert_matches

LENGTHS, DRAFTS, SMS = (70, 5, 34), 4, 3
FULL = DenseSpec(4, 2, 64, 64)
WINDOW, VERIFY = replace(FULL, window=32), replace(FULL, tokens=DRAFTS)
OURS, STOCK = dict.fromkeys((1, 8), "ours"), dict.fromkeys((1, 8), "stock")
SMALL_IS_OURS = {1: "ours", 2: "ours", 3: "stock", 8: "stock"}


@pytest.fixture
def route(monkeypatch, tmp_path):
    def write(routes, stock="sglang_triton"):
        entries = [e for spec, each in routes.items() for e in dense_entries(spec, each, stock)]
        gpu = describe_gpu(torch.device("cpu"), SMS)
        tune(monkeypatch, tmp_path, gpu, entries, triton.__version__)

    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", str(SMS))
    torch.manual_seed(0)
    return write


def full_and_window():
    layers = [gqa_layer(0), gqa_layer(1, sliding_window_size=31)]
    return make_runner(layers, dense_engine.mha_pool())


@pytest.mark.parametrize("graphed", [False, True])
def test_a_layer_changes_kernel_with_the_batch_size(route, no_dense_check, graphed, monkeypatch):
    route({FULL: SMALL_IS_OURS, WINDOW: OURS})
    runner = full_and_window()
    backend, captured = build(runner), {}
    monkeypatch.setattr(backend.decoder, "run", ours := MagicMock(wraps=backend.decoder.run))
    batches = {n: whole(dense_engine.decode_batch(runner, LENGTHS[:n])) for n in (3, 2)}
    if graphed:
        backend.init_cuda_graph_state(4, 4)
        for size, batch in batches.items():
            capture = replace(batch, seq_lens=torch.ones(size).long(), seq_lens_sum=size)
            backend.init_forward_metadata_out_graph(capture, in_capture=True)
            backend.init_forward_metadata_in_graph(capture)
            captured[size] = backend.forward_metadata, backend._group_metadata

    for size, calls in (3, [0, 1]), (2, [1, 1]), (3, [0, 1]):
        if graphed:
            backend.init_forward_metadata_out_graph(batches[size])
            backend.forward_metadata, backend._group_metadata = captured[size]  # A graph's own.
        else:
            backend.init_forward_metadata(batches[size])
        assert (backend.forward_metadata is None) == all(calls), "only stock reads its metadata"
        for layer, keys, count in zip(runner.model, (None, 32), calls, strict=True):
            ours.reset_mock()
            history = History(runner, layer, LENGTHS[:size])
            q, k, v = history.inputs()
            result = backend.forward(q.flatten(1), k, v, layer, batches[size])
            assert_matches(result, history.attention(keys))
            assert ours.call_count == count
    plans = {n: [each.route for each in layers] for n, layers in publisher.status.plans.items()}
    assert plans == {3: ["stock", "ours"], 2: ["ours", "ours"]}


def test_only_a_verify_step_that_is_stocks_makes_its_calls(route, no_dense_check, monkeypatch):
    route({VERIFY: SMALL_IS_OURS})
    stock, runner = MagicMock(), speculating(make_runner(None, dense_engine.mha_pool()), DRAFTS)
    names = ["init_forward_metadata_out_graph", "init_forward_metadata_in_graph"]
    names += ["update_verify_buffers_to_fill_after_draft", "forward_extend"]
    for name in names:
        monkeypatch.setattr(TritonAttnBackend, name, getattr(stock, name))
    backend, (layer,) = build(runner), runner.model
    backend.init_cuda_graph_state(4, 4 * DRAFTS)
    assert backend.verify_mask.is_read

    for size, expected in (3, names), (2, []):
        stock.reset_mock()
        batch = dense_engine.verify_batch(runner, LENGTHS[:size], DRAFTS)
        backend.init_forward_metadata_out_graph(batch, in_capture=True)
        backend.init_forward_metadata_in_graph(batch)
        backend.update_verify_buffers_to_fill_after_draft(batch.spec_info, size)
        history = History(runner, layer, LENGTHS[:size], DRAFTS)
        result = backend.forward(*history.inputs(), layer, batch)
        assert [call[0] for call in stock.method_calls] == expected
    assert_matches(result, history.attention())


@pytest.mark.parametrize(("routes", "needed"), [(OURS, False), (SMALL_IS_OURS, True)])
def test_stock_has_its_mask_even_if_only_steps_too_large_for_a_graph_are_its(
    route, no_dense_check, routes, needed
):
    route({VERIFY: routes})
    backend = build(speculating(make_runner(), DRAFTS))
    backend.init_cuda_graph_state(2, 2 * DRAFTS)
    assert backend.verify_mask.is_read == hasattr(backend, "cuda_graph_attn_logits") == needed


def test_a_kind_that_lost_at_every_size_is_not_built(route, no_dense_check):
    route({FULL: STOCK, WINDOW: OURS})
    assert build(full_and_window()).decoder.specs == [WINDOW]
    ((reason, count),) = publisher.status.stock_layers.items()
    assert count == 1 and "no faster than sglang_triton" in reason


def test_strict_lets_a_server_run_stock_where_that_won_every_race(route, wavefill_log):
    route({FULL: STOCK})
    backend = build(make_runner())
    assert type(backend) is TritonAttnBackend and not backend.decoder.scratch.nbytes
    active, warning = wavefill_log()
    assert "stock runs them all" in active and "dense.json" in active
    assert "1 attention layer(s) stay stock: no faster than sglang_triton" in warning
    assert publisher.status.state == "active" and "to stock" in publisher.status.problem


@pytest.mark.parametrize("has_a_race", [True, False])
def test_a_result_against_another_kernel_does_not_decide(
    route, no_dense_check, monkeypatch, wavefill_log, has_a_race
):
    route({FULL: STOCK}, stock="fa3")
    if not has_a_race:
        monkeypatch.setattr(dense_build, "dense_races", lambda *_: [])
    assert build(make_runner()).decoder.plan(1).route.ours and not publisher.status.stock_layers
    assert ("we lack its stock call" in wavefill_log()[0]) != has_a_race
