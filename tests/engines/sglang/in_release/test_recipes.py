"""Published serve recipes, each at a rank's real heads and drafts, and with no route forced.

Gemma 4's is in test_gemma4.py. Other tests run the start-up checks, which are slow here.
"""

import json
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch

from . import dense_engine, dsa_engine, engine, test_decode, test_dsa
from .dense_engine import History
from .sparse_engine import PAGE, spy

# isort: split
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.layers.radix_attention import RadixAttention

from sglang_wavefill.cli.main import main
from sglang_wavefill.engines.common import dense
from sglang_wavefill.engines.sglang.backends.dense_build import build_dense
from sglang_wavefill.ops.dense.params import latent_and_rope
from sglang_wavefill.ops.indexer import scorer
from sglang_wavefill.ops.sparse import decoder as sparse_decoder
from sglang_wavefill.ops.sparse.reference import Problem
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.settings import load_settings
from tests.helpers import assert_matches

LENGTHS = (70, 9, 34)
KIMI = {
    "architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25",
    "text_config": {
        "architectures": ["DeepseekV3ForCausalLM"], "model_type": "kimi_k2",
        "num_attention_heads": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
    },
}  # fmt: skip
NEMOTRON = {
    "architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h",
    "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128,
    "num_hidden_layers": 4, "hybrid_override_pattern": "MEM*",
}  # fmt: skip
QWEN = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe",
    "text_config": {
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": 4, "full_attention_interval": 4,
        "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 256,
    },
}  # fmt: skip
# The config, the card, the ranks, whether the cache is FP8, the verified tokens and stock's class.
DENSE = {
    "kimi-k2.6": (KIMI, "h200", 8, False, 1, "FlashAttentionBackend"),
    "nemotron-3": (NEMOTRON, "h200", 4, True, 1, "FlashAttentionBackend"),
    "qwen3.5": (QWEN, "h200", 8, False, 4, "FlashAttentionBackend"),
    "qwen3.5-sm120": (QWEN, "rtx-pro-6000", 4, True, 5, "FlashInferAttnBackend"),
}


@pytest.fixture(autouse=True)
def strict_and_unchecked(stock_scores, no_dense_check, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setattr(sparse_decoder, "check_configs", lambda configs, *_, **__: (configs, 0.0))
    monkeypatch.setattr(scorer, "check_plan", lambda *_: 0.0)
    torch.manual_seed(0)


def dense_rank(model, tp, fp8):
    """A rank's layer and pool, of the shape that the engine reads from the config."""
    heads, dtype = model.num_attention_heads // tp, torch.float8_e4m3fn if fp8 else torch.float16
    if model.attention_arch.name == "MLA":
        return dense_engine.mla_layers(heads), dense_engine.mla_pool(dtype)
    kv_heads, dim = model.get_num_kv_heads(tp), model.head_dim
    layer = RadixAttention(heads, dim, dim**-0.5, num_kv_heads=kv_heads, layer_id=3)
    if fp8:
        layer.k_scale, layer.v_scale = torch.tensor(0.5), torch.tensor(2.0)
    return [layer], dense_engine.hybrid_pool(dtype, kv_heads, dim)


@pytest.mark.parametrize("name", DENSE)
def test_a_dense_recipe_runs_as_check_foresees(name, tmp_path, monkeypatch, capsys):
    config, gpu, tp, fp8, tokens, stock = DENSE[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = f"--tp {tp}" + " --kv-cache-dtype fp8_e4m3" * fp8
    flags += f" --speculative-algorithm NEXTN --speculative-num-steps {tokens - 1}" * (tokens > 1)
    flags += " --speculative-eagle-topk 1" * (tokens > 1)
    main(f"check --json --gpu {gpu} --model {tmp_path} -- {flags}".split())
    foreseen = json.loads(capsys.readouterr().out)
    assert [each["route"] for each in foreseen["layers"]] == ["ours"]

    runner = dense_engine.make_runner()
    layers, pool = dense_rank(ModelConfig(str(tmp_path)), tp, fp8)
    runner.token_to_kv_pool = dense_engine.flag(runner, layers).pool_for_us = pool
    runner.model_config.hf_config.architectures = config["architectures"]
    if tokens > 1:
        batch = dense_engine.verify_batch(dense_engine.speculating(runner, tokens), LENGTHS, tokens)
    else:
        batch = dense_engine.decode_batch(runner, LENGTHS)
    monkeypatch.setattr(dense, "describe_gpu", lambda *_: replace(GPUS[gpu], sms=3))
    # Stock's class is never constructed, so a result can only be ours.
    backend = object.__new__(dense_engine.stock_class(stock, monkeypatch))
    (spec,) = build_dense(backend, runner, load_settings())[0].decoder.specs
    assert foreseen["facts"]["attention"] == f"{spec} on each rank"

    history = History(runner, layers[0], LENGTHS, tokens)
    (q, k, v), options = history.inputs(), {}
    if spec.mla:
        (q, options["q_rope"]), (k, options["k_rope"]) = (latent_and_rope(x, 512) for x in (q, k))
    else:
        vars(backend).update(token_to_kv_pool=pool, req_to_token_pool=runner.req_to_token_pool)
        backend = HybridLinearAttnBackend(backend, MagicMock(), [3])
    backend.init_forward_metadata(batch)
    assert_matches(backend.forward(q, k, v, layers[0], batch, **options), history.attention())


@pytest.mark.parametrize(
    ("heads", "mode"), [(16, "TARGET_VERIFY"), (64, "DECODE")], ids=["v4-flash-mtp", "v4-flash-dp"]
)
def test_a_v4_recipe(heads, mode, flagged, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_NSPLIT", "2")  # The interpreter runs CTAs one by one.
    step = test_decode.Step(engine.build(engine.make_runner(flagged, heads)), heads)
    launched = spy(monkeypatch, sparse_decoder, "launch_sparse")
    for layer_id, ratio in enumerate(engine.RATIOS):
        caches = tuple(step.fill(layer_id, kind)[1] for kind in dict.fromkeys((0, ratio)))
        expected = Problem(step.q[:, :heads], caches, step.sinks[:heads]).reference()
        assert_matches(step.forward(ratio, mode), expected)
    assert len(launched) == len(engine.RATIOS)


@pytest.mark.parametrize(
    ("heads", "index_heads", "drafts"),
    [(16, 64, 0), (8, 32, 6), (64, 32, 2)],
    ids=["v3.2", "glm-5.2-mtp", "glm-5.2-dp"],
)
def test_a_dsa_recipe(heads, index_heads, drafts, monkeypatch):
    test_dsa.stand_in_for_gpu_code(monkeypatch)
    monkeypatch.setattr(dsa_engine, "HEADS", heads)
    monkeypatch.setattr(engine, "INDEX_HEADS", index_heads)
    step = test_dsa.step_on("fa3", drafts=drafts)
    scored = spy(monkeypatch, scorer.IndexerScorer, "run")
    chosen = step.choose()
    ((_, logits),) = scored
    step.inputs.assert_scored(logits, chosen, step.slots[:, ::PAGE] // PAGE, step.lengths)
    assert_matches(step.attend(chosen), step.reference(chosen))  # Stock's stand-in gives a string.
