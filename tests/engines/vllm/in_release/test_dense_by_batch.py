"""Each kind of dense layer takes, at each batch size, the route that the tuned tables give it."""

from dataclasses import replace

import pytest
import torch
import triton
from vllm.config import ParallelConfig
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.dense import decoder
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.settings import load_settings
from tests.dense_tables import dense_entries, tune
from tests.helpers import DEVICE, assert_matches

from . import dense_engine as dense
from . import engine

FULL = DenseSpec(dense.HEADS, dense.KV_HEADS, dense.DIM, dense.DIM)
WINDOW = replace(FULL, window=64)
OURS, STOCK = dict.fromkeys((1, 8), "ours"), dict.fromkeys((1, 8), "stock")
SMALL_IS_OURS = {1: "ours", 2: "ours", 4: "stock", 8: "stock"}


@pytest.fixture
def start(monkeypatch, tmp_path):
    def run(routes, *flags):
        entries = [e for s, each in routes.items() for e in dense_entries(s, each, "vllm_triton")]
        gpu = describe_gpu(torch.device(DEVICE), load_settings().sm_count)
        tune(monkeypatch, tmp_path, gpu, entries, triton.__version__)
        layers = [{"per_layer_sliding_window": spec.window or None} for spec in routes]
        server = dense.gqa_server(tmp_path, *dense.EXACT_STOCK, *flags, layers=layers)
        return dense.fill_caches(server)

    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setattr(decoder, "check_key", lambda *_, **__: 0.0)  # It takes half a minute.
    return run


def launches_by_layer(server, monkeypatch, lengths):
    """Run a step, check each layer's result, and return how often each launched our kernel."""
    batch, counts = server.batch(lengths), []
    for layer in server.layers:
        launches = engine.spy(monkeypatch, decoder, "launch_dense")
        inputs = dense.gqa_inputs(server, len(lengths))
        with server.running(batch):
            out = layer(*inputs)
        reference = dense.gqa_reference(layer, batch, inputs[0].unflatten(1, (dense.HEADS, -1)))
        assert_matches(out.view_as(reference), reference)
        counts.append(len(launches))
    return counts


def test_a_layer_changes_kernel_with_the_batch_size(start, monkeypatch):
    # One builder then has both kinds of layer.
    server = start({FULL: SMALL_IS_OURS, WINDOW: OURS}, "--disable-hybrid-kv-cache-manager")
    server.batch([9])
    fast, build = [], TritonAttentionMetadataBuilder.build

    def noting(*arguments, fast_build):
        fast.append(fast_build)
        return build(*arguments, fast_build=fast_build)

    monkeypatch.setattr(TritonAttentionMetadataBuilder, "build", noting)
    for lengths, counts in ([70, 5, 34], [0, 1]), ([70, 5], [1, 1]):
        fast.clear()
        assert launches_by_layer(server, monkeypatch, lengths) == counts
        assert all(fast) == all(counts), "stock's kernel needs the schedule of a full build"
    plans = {n: [each.route for each in layers] for n, layers in publisher.status.plans.items()}
    assert plans == {3: ["stock", "ours"], 2: ["ours", "ours"]}


def test_graphs_that_are_all_routed_to_stock_did_not_bypass_us(start, monkeypatch):
    server = start({FULL: {1: "stock", 4: "stock", 8: "ours"}})
    assert launches_by_layer(server, monkeypatch, [1]) == [0]
    server.finish_warming_up()
    assert publisher.status.state == "active"


def test_strict_lets_a_server_run_stock_where_that_won_every_race(start, wavefill_log):
    server = start({FULL: STOCK})
    server.finish_warming_up()
    (layer,) = server.layers
    assert "Wavefill" not in type(layer.impl).__name__ + layer.attn_backend.__name__
    active, warning = wavefill_log()
    assert "stock runs them all" in active and "scratch 0 MiB" in active
    assert "1 attention layer(s) stay stock: no faster than vllm_triton" in warning
    assert publisher.status.state == "active" and "to stock" in publisher.status.problem


@pytest.mark.parametrize(("routes", "launches"), [(OURS, 1), (STOCK, 0)])
def test_ranks_whose_routes_differ_allow_the_same_graphs(start, monkeypatch, routes, launches):
    monkeypatch.setattr(ParallelConfig, "world_size_across_dp", 2)
    server = start({FULL: routes})
    assert server.graphs.min_cg_support == AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    assert launches_by_layer(server, monkeypatch, [70, 5]) == [launches]
