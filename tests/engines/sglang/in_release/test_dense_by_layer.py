"""A kind of layer that we lack runs on the engine's own kernel, beside the kinds that are ours."""

from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch

from . import dense_engine
from .dense_engine import History, build, gqa_layer, make_runner, speculating, whole

# isort: split
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.sglang.backends import dense_build
from sglang_wavefill.errors import Unsupported
from tests.helpers import assert_matches

LENGTHS, DRAFTS = (70, 5, 34), 4
CHUNKED = "the model has layers with chunked local attention"


@pytest.fixture(autouse=True)
def strict_and_small(monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "3")
    torch.manual_seed(0)


def llama4():
    """Layer 0 is chunked, in chunks longer than any request here, and layer 1 is full."""
    runner = make_runner([gqa_layer(0, use_irope=True), gqa_layer(1)], dense_engine.mha_pool())
    runner.attention_chunk_size = 8_192
    return runner


@pytest.mark.parametrize("graphed", [False, True])
def test_each_layer_decodes_on_its_own_kernel(graphed, monkeypatch):
    runner = llama4()
    backend, batch = build(runner), whole(dense_engine.decode_batch(runner, LENGTHS))
    if graphed:
        backend.init_cuda_graph_state(4, 4)
        capture = replace(batch, seq_lens=torch.ones(3).long(), seq_lens_sum=3)
        backend.init_forward_metadata_out_graph(capture, in_capture=True)
        backend.init_forward_metadata_in_graph(capture)
        captured = backend.forward_metadata, backend._group_metadata
        backend.init_forward_metadata_out_graph(batch)
        backend.forward_metadata, backend._group_metadata = captured  # A graph holds these.
    else:
        backend.init_forward_metadata(batch)

    monkeypatch.setattr(backend.decoder, "run", ours := MagicMock(wraps=backend.decoder.run))
    for layer, calls in zip(runner.model, (0, 1), strict=True):
        history = History(runner, layer, LENGTHS)
        q, k, v = history.inputs()
        assert_matches(backend.forward(q.flatten(1), k, v, layer, batch), history.attention())
        assert ours.call_count == calls


def test_the_log_and_the_status_count_the_stock_layers(wavefill_log):
    build(llama4())
    active, stock, *_ = wavefill_log()
    assert active.startswith("wavefill active")
    assert stock == f"wavefill: 1 attention layer(s) stay stock: {CHUNKED}"
    assert publisher.status.stock_layers == {CHUNKED: 1} and not publisher.status.problem


def test_stock_gets_its_mask_and_every_call_of_a_verify_step(monkeypatch):
    stock, runner = MagicMock(), speculating(llama4(), DRAFTS)
    names = ["init_forward_metadata_out_graph", "init_forward_metadata_in_graph"]
    names += ["update_verify_buffers_to_fill_after_draft", "forward_extend"]
    for name in names:
        monkeypatch.setattr(TritonAttnBackend, name, getattr(stock, name))
    backend, batch = build(runner), dense_engine.verify_batch(runner, LENGTHS, DRAFTS)
    backend.init_cuda_graph_state(4, 4 * DRAFTS)
    assert backend.verify_mask.is_read
    backend.init_forward_metadata_out_graph(batch, in_capture=True)
    backend.init_forward_metadata_in_graph(batch)
    backend.update_verify_buffers_to_fill_after_draft(batch.spec_info, 4)

    chunked, full = runner.model
    history = History(runner, full, LENGTHS, DRAFTS)
    assert backend.forward(*history.inputs(), chunked, batch) is stock.forward_extend.return_value
    assert_matches(backend.forward(*history.inputs(), full, batch), history.attention())
    assert [call[0] for call in stock.method_calls] == names


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"qk_head_dim": 72}, "key dim 72"), ({"tp_q_head_num": 256}, "128 query heads to a KV head")],
)
def test_a_shape_or_a_route_costs_only_its_own_layers(change, reason, monkeypatch):
    monkeypatch.setattr(dense_build, "TRITON", "some other backend")
    runner = make_runner([gqa_layer(0), gqa_layer(1)], dense_engine.mha_pool())
    vars(runner.model[0]).update(change)
    assert [str(spec) for spec in build(runner).decoder.specs] == ["4/2x64"]
    ((said, count),) = publisher.status.stock_layers.items()
    assert reason in said and count == 1


def test_strict_stops_a_server_in_which_no_layer_is_ours():
    runner = llama4()
    runner.model[1].qk_head_dim = 72
    with pytest.raises(Unsupported, match=f"STRICT.*{CHUNKED}.*key dim 72"):
        build(runner)
