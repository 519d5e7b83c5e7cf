"""Real models' own attention modules, with vLLM's default compilation and graph sizes."""

import sys
from importlib import import_module
from unittest.mock import MagicMock

import pytest
import torch
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.gpt_oss import OAIAttention
from vllm.platforms import current_platform

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.vllm.args import parse_serve_arguments
from sglang_wavefill.engines.vllm.backends.dense_metadata import largest_graphed_batch
from sglang_wavefill.engines.vllm.defaults import captured_batches
from sglang_wavefill.ops.dense import decoder
from tests.helpers import assert_matches

from . import dense_engine as dense
from . import engine

GPT_OSS = engine.LLAMA | {
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "num_attention_heads": 64,
    "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
    "max_position_embeddings": 131_072,
}  # fmt: skip
# One of eight ranks. The first layer is dense, and the second attends to chosen blocks.
MINIMAX_M3 = {
    "architectures": ["MiniMaxM3SparseForCausalLM"], "model_type": "minimax_m3_vl",
    "torch_dtype": "bfloat16",
    "text_config": {
        "num_hidden_layers": 2, "hidden_size": 256, "vocab_size": 256, "num_attention_heads": 8,
        "num_key_value_heads": 1, "moe_layer_freq": [0, 0], "max_position_embeddings": 4_096,
        "sparse_attention_config": {
            "use_sparse_attention": True, "sparse_attention_freq": [0, 1], "sparse_index_dim": 128,
            "sparse_num_index_heads": 1, "sparse_topk_blocks": 16, "sparse_block_size": 128,
            "sparse_disable_index_value": [0, 1], "sparse_score_type": "max",
            "sparse_init_block": 0, "sparse_local_block": 1,
        },
    },
}  # fmt: skip
MTP_MODEL = dense.V2_LITE | {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3",
    "num_nextn_predict_layers": 1,
}  # fmt: skip
LENGTHS = [200, 1, 65]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    return engine.spy(monkeypatch, decoder, "launch_dense")


def start(folder, model, make_modules, *flags):
    flags = *engine.FLAG, *dense.within("FLASH_ATTN"), *flags
    return engine.Server(engine.resolve(folder, model, *flags, graphs=""), make_modules)


def assert_decodes(server, layer, forward):
    """A piecewise graph pads the rows, but not the requests."""
    for lengths in LENGTHS, LENGTHS[:0:-1]:
        batch, inputs = server.batch(lengths), dense.gqa_inputs(server, 4)
        with server.running(batch):
            out = forward(*inputs)[: len(lengths)]
        q = inputs[0][: len(lengths)].unflatten(1, (layer.num_heads, -1))
        reference = dense.gqa_reference(layer, batch, q)
        assert_matches(out.view_as(reference), reference)


@pytest.mark.full
def test_gpt_oss_decodes_with_us_inside_a_traced_model(tmp_path, monkeypatch, launches):
    def make(config):
        for index in range(2):
            module = OAIAttention(
                config.model_config.hf_config, None, config.cache_config, f"model.layers.{index}"
            )
            module.sinks.data.normal_(2)
            yield module.attn

    monkeypatch.setattr(type(current_platform), "opaque_attention_op", lambda *_: True)
    server = dense.fill_caches(start(tmp_path, GPT_OSS, make))
    compilation = server.config.compilation_config
    assert compilation.mode == CompilationMode.VLLM_COMPILE
    assert compilation.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
    assert [layer.sliding_window for layer in server.layers] == [128, None]
    for layer in server.layers:
        assert_decodes(server, layer, torch.compile(layer, backend="eager", fullgraph=True))
    assert len(launches) == 4


@pytest.mark.full
def test_minimax_m3s_dense_layers_are_ours_beside_its_sparse_ones(tmp_path, monkeypatch, launches):
    if engine.OLDEST:  # This module loads only beside vLLM's binaries, and attention never uses it.
        norm = "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm"
        monkeypatch.setitem(sys.modules, norm, MagicMock())
    minimax = import_module("vllm.models.minimax_m3.nvidia.model")
    # vLLM would otherwise import the model again, in a process of its own.
    ModelRegistry.register_model(*MINIMAX_M3["architectures"], minimax.MiniMaxM3SparseForCausalLM)

    def make(config):
        kinds = minimax.MiniMaxM3Attention, minimax.MiniMaxM3SparseAttention
        for index, kind in enumerate(kinds):
            text, prefix = config.model_config.hf_text_config, f"model.layers.{index}.self_attn"
            yield kind(text, index, prefix=prefix, cache_config=config.cache_config)

    server = start(tmp_path, MINIMAX_M3, make, "--block-size", "128")
    ((reason, count),) = publisher.status.stock_layers.items()
    assert count == 1 and "MiniMaxM3SparseAttention" in reason
    layer = server.layers[0].attn
    dense.keep_only(server, layer)
    assert_decodes(server, layer, layer)
    assert len(launches) == 2


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "words", "tokens"),
    [
        (GPT_OSS, "", 1),
        (MTP_MODEL, "-sc.method mtp -sc.num_speculative_tokens 3", 4),
        *[
            (engine.LLAMA, "-cc.max_prefill_cudagraph_capture_tokens 1024", 1),
            (engine.LLAMA, "-cc.max_decode_cudagraph_capture_requests 700", 1),
            (engine.LLAMA, "-cc.decode_cudagraph_capture_request_sizes [3,9]", 1),
        ] * (not engine.OLDEST),
    ],
)  # fmt: skip
def test_the_check_foresees_the_batch_that_our_lists_are_sized_for(tmp_path, model, words, tokens):
    words = f"--max-num-seqs 1024 {words}".split()
    config = engine.resolve(tmp_path, model, *words, graphs="")
    foreseen = captured_batches(parse_serve_arguments(words), tokens, model["model_type"])
    assert largest_graphed_batch(config, tokens) == max(foreseen)
