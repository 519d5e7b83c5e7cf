"""Gemma 4, whose global layers have heads twice as wide as its window layers'."""

from unittest.mock import MagicMock

import pytest
import torch

from . import dense_engine, engine
from .dense_engine import History, build, make_runner

# isort: split
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.models import gemma4_causal

from tests.helpers import assert_matches

pytestmark = pytest.mark.usefixtures("no_dense_check")

WINDOW, LENGTHS = 32, (70, 5, 34)
# The 26B model's heads in the published form, with a shorter window. As in the small models, the
# last layers read the keys of earlier ones.
CONFIG = {
    "architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4",
    "text_config": {
        "model_type": "gemma4_text", "hidden_size": 256, "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": WINDOW,
        "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256,
        "num_global_key_value_heads": 2, "global_head_dim": 512, "attention_k_eq_v": True,
        "use_bidirectional_attention": "vision", "num_kv_shared_layers": 2,
    },
}  # fmt: skip


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The layers that the model builds, and a pool of the shapes that the engine reads."""
    args = engine.server_args(tmp_path, "--attention-backend", "wavefill", config=CONFIG)
    assert engine.resolved_field(args, "attention_backend") == "triton"
    config = ModelConfig(str(tmp_path))
    text = config.hf_text_config
    for name in ("QKVParallelLinear", "RowParallelLinear", "get_rope", "Gemma4RMSNorm"):
        monkeypatch.setattr(gemma4_causal, name, MagicMock())
    monkeypatch.setattr(gemma4_causal, "get_parallel", lambda: MagicMock(tp_size=1, attn_tp_size=1))
    layers = [
        gemma4_causal.Gemma4Attention(index, text, dim, dense_engine.CONTEXT).attn
        for index, dim in enumerate((config.swa_head_dim, config.head_dim) * 2)
    ]
    slots = dense_engine.SLOTS
    pool = SWAKVPool(
        size=slots, size_swa=slots, dtype=torch.float16, **dense_engine.COMMON,
        swa_attention_layer_ids=[0], swa_head_num=text.swa_num_key_value_heads,
        swa_head_dim=config.swa_head_dim, swa_v_head_dim=config.swa_v_head_dim,
        full_attention_layer_ids=[1], head_num=text.num_key_value_heads, head_dim=config.head_dim,
    )  # fmt: skip
    pool.register_mapping(torch.tensor([0, *range(slots, 0, -1), -1]))
    return layers, pool


@pytest.mark.parametrize("tokens", [1, 4])
def test_both_kinds_of_layer_match_the_reference(model, monkeypatch, wavefill_log, tokens):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "2")
    for stock in ("forward_decode", "forward_extend"):
        monkeypatch.setattr(TritonAttnBackend, stock, None)
    runner = make_runner(*model)
    if tokens > 1:
        dense_engine.speculating(runner, tokens, "FROZEN_KV_MTP")  # As its assistant drafts.
        batch = dense_engine.verify_batch(runner, LENGTHS, tokens)
    else:
        batch = dense_engine.decode_batch(runner, LENGTHS)
    backend = build(runner)
    backend.init_forward_metadata(batch)
    assert all(shape in wavefill_log()[0] for shape in ("16/8x256", "16/2x512", f"window {WINDOW}"))
    for layer, sharer, keys in zip(model[0][:2], model[0][2:], (WINDOW, None), strict=True):
        history = History(runner, layer, LENGTHS, tokens)
        assert_matches(backend.forward(*history.inputs(), layer, batch), history.attention(keys))
        result = backend.forward(history.inputs()[0], None, None, sharer, batch, False)
        assert_matches(result, history.attention(keys))
