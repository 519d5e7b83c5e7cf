"""A hybrid model's real layers, with Qwen3.6-27B's heads, MTP and an FP8 cache on sm120."""

import sys
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest
from vllm.model_executor.models.qwen3_next import Qwen3NextDecoderLayer

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.ops.dense import decoder
from tests.helpers import assert_matches

from . import dense_engine as dense
from . import engine

TOKENS = 4
QWEN = engine.LLAMA | {
    "architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next",
    "layer_types": ["linear_attention", "full_attention"], "num_nextn_predict_layers": 1,
    "linear_num_key_heads": 2, "linear_num_value_heads": 24, "mlp_only_layers": [0, 1],
    "num_experts": 2, "num_experts_per_tok": 1, "num_attention_heads": 24,
    "num_key_value_heads": 4, "head_dim": 256,
}  # fmt: skip


class IdleWrapper:
    def __init__(self, *_, **__):
        self.plan = MagicMock()


@pytest.fixture
def flashinfer_backend(monkeypatch):
    """vLLM's own classes for FlashInfer, which sm120 takes for FP8, even without that library."""
    with pytest.MonkeyPatch.context() as patch:
        for part in () if find_spec("flashinfer") else ("", ".decode", ".prefill", ".utils"):
            patch.setitem(sys.modules, f"flashinfer{part}", MagicMock())
        module = import_module("vllm.v1.attention.backends.flashinfer")
    monkeypatch.setattr(module, "_get_multi_ctas_kv_counter_buffer", MagicMock(), raising=False)
    monkeypatch.setattr(module, "BatchPrefillWithPagedKVCacheWrapper", IdleWrapper)
    return dense.within("FLASHINFER")


def decoder_layers(config):
    for index, kind in enumerate(QWEN["layer_types"]):
        yield Qwen3NextDecoderLayer(config, layer_type=kind, prefix=f"model.layers.{index}")


@pytest.mark.full
def test_its_full_layers_verify_on_blocks_as_large_as_a_state(
    tmp_path, monkeypatch, flashinfer_backend, planned_for_sm120
):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    launches = engine.spy(monkeypatch, decoder, "launch_dense")
    flags = "--kv-cache-dtype", "fp8", "-sc.method=mtp", f"-sc.num_speculative_tokens={TOKENS - 1}"
    config = engine.resolve(tmp_path, QWEN, *engine.FLAG, *flashinfer_backend, *flags)
    server = engine.Server(config, decoder_layers)
    layer = server.layers[1].self_attn.attn
    dense.keep_only(server, layer)
    assert config.cache_config.block_size > 256 and not publisher.status.stock_layers

    batch = server.batch([700, TOKENS, 0], [TOKENS, TOKENS, 0])
    calls = engine.spy(monkeypatch, layer.impl, "forward")
    with server.running(batch):
        out = layer(*dense.gqa_inputs(server, 3 * TOKENS))
    reference = dense.gqa_reference(layer, batch, calls[0][1], TOKENS)
    assert_matches(out.view_as(reference), reference)
    assert len(launches) == 1
