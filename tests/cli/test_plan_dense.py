import json

import pytest

from sglang_wavefill.models.dense import DENSE_MODELS

HEADS = {"num_attention_heads": 32, "hidden_size": 4_096}
# What each family's published config says, and the kinds of layer that it means.
CONFIGS = [
    ({"model_type": "llama", **HEADS},
     [(32, 32, 128, 0)]),
    ({"model_type": "mistral", "num_key_value_heads": 8, "sliding_window": 4_096, **HEADS},
     [(32, 8, 128, 4_096)]),
    ({"model_type": "qwen2", "sliding_window": 32_768, "use_sliding_window": False, **HEADS},
     [(32, 32, 128, 0)]),
    ({"model_type": "gemma2", "head_dim": 256, "sliding_window": 4_096, **HEADS},
     [(32, 4, 256, 0), (32, 4, 256, 4_096)]),
    ({"model_type": "gemma3",
      "text_config": {"model_type": "gemma3_text", "sliding_window": 1_024}},
     [(8, 4, 256, 0), (8, 4, 256, 1_024)]),
    # Transformers 5.19 saves Gemma 4's full layers' shape by layer, and not as `global_head_dim`.
    ({"model_type": "gemma4_text", "head_dim": 256, "num_key_value_heads": 16, **HEADS,
      "sliding_window": 1_024, "layer_types": ["sliding_attention", "full_attention"],
      "per_layer_config": {"1": {"head_dim": 512, "num_key_value_heads": 4}}},
     [(32, 4, 512, 0), (32, 16, 256, 1_024)]),
    ({"model_type": "qwen3_next", "head_dim": 256, **HEADS,
      "layer_types": ["linear_attention", "full_attention"]},
     [(32, 32, 256, 0)]),
    ({"model_type": "deepseek_v3", "kv_lora_rank": 512, "v_head_dim": 128, **HEADS},
     [(32, 1, 576, 0)]),
    ({"model_type": "chatglm", "multi_query_group_num": 2, **HEADS},
     [(32, 2, 128, 0)]),
    ({"model_type": "falcon", "multi_query": True, "num_kv_heads": 32, **HEADS},
     [(32, 1, 128, 0)]),
    ({"model_type": "mimo_v2_flash", "num_key_value_heads": 4, "swa_num_key_value_heads": 8,
      "head_dim": 192, "sliding_window": 128, **HEADS},
     [(32, 4, 192, 0), (32, 8, 192, 128)]),
]  # fmt: skip


def plans(wavefill, *options):
    done = wavefill("plan --gpu h100 --json", *options)
    assert done.status == 0, done.err
    return json.loads(done.out)


@pytest.mark.parametrize(("config", "kinds"), CONFIGS, ids=[c["model_type"] for c, _ in CONFIGS])
def test_a_model_folder(config, kinds, wavefill, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    found = plans(wavefill, "--batch", 1, "--model", tmp_path)
    assert [(p["heads"], p["kv_heads"], p["dim"], p["window"]) for p in found] == kinds


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "other"}, "num_attention_heads"),
        ({"model_type": "other", "num_attention_heads": 8}, "neither head_dim nor hidden_size"),
        ({"model_type": "phi", "head_dim": 72, **HEADS}, "key dim 72"),
        ({"model_type": "llama", "num_key_value_heads": 5, **HEADS}, "among 5 KV heads"),
        ({"model_type": "other", "global_head_dim": 640, **HEADS}, "key dim 640"),
        ({"model_type": "other", "index_topk": 2_048, **HEADS}, "sparse attention"),
    ],
)
def test_a_config_that_is_not_served_is_refused(config, cause, wavefill, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = wavefill("plan --gpu h100 --model", tmp_path)
    assert (done.status, done.out) == (2, "") and cause in done.err


@pytest.mark.parametrize("model", DENSE_MODELS)
def test_every_preset_gives_the_keys_that_programs_read(model, wavefill):
    keys = {"layer", "batch", "heads", "nsplit", "target_ctas", "ctas", "waves", "utilization"}
    assert all(keys <= plan.keys() for plan in plans(wavefill, "--model", model.upper()))


def test_ranks_share_the_heads_and_repeat_the_kv_heads(wavefill):
    options = "--model llama-3-70b --tp 16 --batch 1 --kv-cache-dtype FP8-E4M3"
    (plan,) = plans(wavefill, *options.split())
    assert (plan["heads"], plan["kv_heads"], plan["fp8"]) == (4, 1, True)


def test_a_verify_has_a_route_of_its_own(wavefill):
    options = ("--model", "qwen3-235b", "--batch", 8, "--draft-tokens")
    (decode,), (verify,) = (plans(wavefill, *options, tokens) for tokens in (1, 16))
    assert (decode["route"], verify["route"], verify["tokens"]) == ("ours", "stock", 16)


def test_one_kind_of_layer_can_be_chosen(wavefill):
    found = plans(wavefill, "--model", "gpt-oss-120b", "--batch", 8, "--layer", "window")
    assert [plan["window"] for plan in found] == [128]


def test_the_table_says_why_a_model_stays_stock_and_what_pins_cost(wavefill):
    done = wavefill("plan --gpu h100 --model deepseek-v3 --batch 1 --nsplit 1 --explain")
    assert "stock: with 128 query heads" in done.out and "cost of pins" in done.out
    assert "cut into 1 equal parts" in done.out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--kv-cache-dtype fp8", "--kv-cache-dtype is for dense models"),
        ("--model llama-3-8b --context-limit 512", "--context-limit does not change"),
        ("--model qwen2.5-7b --tp 7", "cannot share 4 KV heads"),
    ],
)
def test_an_option_that_does_not_suit_the_model_is_refused(options, cause, wavefill):
    done = wavefill(f"plan --gpu h100 {options}")
    assert done.status == 2 and cause in done.err
