"""What we do not serve stays stock with one line that says why, or under STRICT stops start-up."""

import pytest
import torch
from vllm.model_executor.layers.attention import Attention

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.vllm.backends import dense_layers
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense import decoder, selftest
from tests.helpers import assert_matches

from . import dense_engine as dense
from . import engine


class SpecialAttention(Attention):
    pass


def with_flags(*flags, **options):
    return lambda folder, _: dense.gqa_server(folder, *flags, **options)


def batch_invariant(folder, patch):
    patch.setenv("VLLM_BATCH_INVARIANT", "1")
    return dense.gqa_server(folder)


def unknown_backend(folder, patch):
    patch.setattr(dense_layers, "DENSE_BACKENDS", {})
    return dense.gqa_server(folder)


def wrong_kernel(folder, patch):
    real = selftest.run_poisoned
    patch.setattr(decoder, "check_key", selftest.check_key)
    patch.setattr(selftest, "run_poisoned", lambda *arguments: real(*arguments) * 1.02)
    return dense.gqa_server(folder)


def wrong_lists(folder, patch):
    real = selftest.launch_page_packing
    patch.setattr(selftest, "launch_page_packing", lambda t, n, w, *rest: real(t, n, w - 1, *rest))
    return dense.gqa_server(folder)


def another_model(**changes):
    def start(folder, _):
        config = engine.resolve(folder, engine.LLAMA | changes, *engine.FLAG)
        return engine.Server(config, lambda _: [])

    return start


def sharded(model):
    def start(folder, _):
        config = engine.resolve(folder, model, *engine.FLAG, "-tp", "2", "-dcp", "2")
        return engine.Server(config, lambda _: [])

    return start


def lacking_a_hook(folder, patch):
    patch.setattr(dense_layers, "AttentionType", object())
    return dense.gqa_server(folder)


OBSTACLES = {
    "VLLM_BATCH_INVARIANT": batch_invariant,
    "we extend only its GPU worker": with_flags("--worker-cls", f"{__name__}.OtherWorker"),
    "context parallelism without MLA": sharded(engine.LLAMA | {"num_key_value_heads": 1}),
    "context parallelism of a sparse model": sharded(dense.V2_LITE | {"index_topk": 2_048}),
    "runs in torch.float32": with_flags("--dtype", "float32"),
    "KV cache in fp8_per_token_head": with_flags("--kv-cache-dtype", "fp8_per_token_head"),
    "lower --max-num-seqs": with_flags(
        "--max-model-len", "1M", "--max-num-seqs", "2048", "--max-num-batched-tokens", "2048"
    ),
    "layers with ALiBi": with_flags(layers=[{"alibi_slopes": [0.5] * dense.HEADS}]),
    "shape that we lack": with_flags(layers=[{"head_size": 72}]),
    "SpecialAttention layers": with_flags(kind=SpecialAttention),
    "which we do not extend": unknown_backend,
    "failed the start-up check: relative error": wrong_kernel,
    "packs index lists failed the start-up check": wrong_lists,
    "the sparse attention of LlamaForCausalLM": another_model(index_topk=2_048),
    "no attention layer that decodes": another_model(),
    "lacks a hook": lacking_a_hook,
}


class OtherWorker(engine.Worker):
    pass


@pytest.mark.parametrize("reason", OBSTACLES)
def test_stock_stays_with_one_line_that_says_why(tmp_path, monkeypatch, wavefill_log, reason):
    server = OBSTACLES[reason](tmp_path, monkeypatch)
    (line,) = wavefill_log()
    assert line.startswith("wavefill: keeping stock attention: ") and reason in line
    assert reason in publisher.status.problem
    for layer in server.layers:
        assert "Wavefill" not in type(layer.impl).__name__ + layer.attn_backend.__name__


@pytest.mark.parametrize("reason", ["VLLM_BATCH_INVARIANT", "layers with ALiBi"])
def test_strict_stops_start_up_instead(tmp_path, monkeypatch, reason):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    with pytest.raises(Unsupported, match=f"STRICT forbids.*{reason}"):
        OBSTACLES[reason](tmp_path, monkeypatch)


class IndexerCache(SpecialAttention):
    pass


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"alibi_slopes": [0.5] * dense.HEADS}, "layers with ALiBi"),
        ({"kind": SpecialAttention}, "SpecialAttention layers"),
    ],
)
def test_a_layer_that_we_lack_stays_stock_beside_ours(
    tmp_path, monkeypatch, wavefill_log, other, reason
):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    launches, layers = engine.spy(monkeypatch, decoder, "launch_dense"), [other, {}, other]
    layers.append({"kind": IndexerCache})
    server = dense.fill_caches(dense.gqa_server(tmp_path, *dense.EXACT_STOCK, layers=layers))
    batch, inputs = server.batch([20, 70]), dense.gqa_inputs(server, 2)
    with server.running(batch):
        _, out, *_ = (layer(*inputs) for layer in server.layers)
    reference = dense.gqa_reference(server.layers[1], batch, inputs[0].view(2, dense.HEADS, -1))
    assert_matches(out.view_as(reference), reference)
    server.finish_warming_up()
    (line,) = (line for line in wavefill_log() if "stock" in line)
    assert "2 attention layer(s) stay stock" in line and reason in line
    assert len(launches) == 1 and publisher.status.state == "active"
    assert [*publisher.status.stock_layers.values()] == [2]


def test_a_call_that_we_cannot_serve_gets_stocks_answer(tmp_path, monkeypatch, wavefill_log):
    server = dense.fill_caches(dense.gqa_server(tmp_path, *dense.EXACT_STOCK))
    monkeypatch.setattr(decoder, "suits_gluon_kernel", lambda *_: False)
    layer, batch, inputs = server.layers[0], server.batch([20]), dense.gqa_inputs(server, 1)
    with server.running(batch):
        out = layer(*inputs)
    reference = dense.gqa_reference(layer, batch, inputs[0].view(1, dense.HEADS, -1))
    assert_matches(out.view_as(reference), reference)
    assert "a decode call cannot be served" in wavefill_log()[-1]
    assert publisher.status.state == "stock"


def test_a_layer_whose_pages_lie_otherwise_is_not_read_by_anothers_lists(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    server = dense.fill_caches(dense.gqa_server(tmp_path))
    layer = server.layers[0]
    layer.kv_cache = torch.empty_like(layer.kv_cache, memory_format=torch.contiguous_format)
    with server.running(server.batch([20])), pytest.raises(Unsupported, match="laid out unlike"):
        layer(*dense.gqa_inputs(server, 1))
