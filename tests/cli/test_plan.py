import json

import pytest

from sglang_wavefill.planner.devices import GPUS
from tests.helpers import ROOT, run_python

CONFIG = (ROOT / "scripts/server_bench/v4_flash_small_experts.json").read_text()
GLM_5 = {"model_type": "glm_moe_dsa", "num_attention_heads": 64, "kv_lora_rank": 512}
GLM_5 |= {"head_dim": 64, "index_topk": 2_048, "index_n_heads": 32}
STABLE_KEYS = {"layer", "batch", "heads", "nsplit", "target_ctas", "ctas", "waves", "utilization"}
STABLE_KEYS |= {"block_h", "tiles_per_split", "pin_capped", "working_ctas", "sms", "ctas_per_sm"}
STABLE_KEYS |= {"scratch_bytes", "predicted_us", "route", "reason", "explanation"}
STABLE_KEYS |= {"variant", "whole", "parts", "one_launch", "table"}


@pytest.fixture
def plans(wavefill):
    def run(options, *more):
        done = wavefill(f"plan --json {options}", *more)
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run


def test_pinned_targets_reproduce_the_motivating_deployment(plans):
    rows = plans(
        "--gpu rtx-pro-6000 --model deepseek-v4-flash --tp 1 --batch 48,64,80,96 "
        "--block-h 32 --ctas-per-sm 1 --target-ctas 256"
    )
    assert all(row.keys() >= STABLE_KEYS for row in rows)
    assert [row["layer"] for row in rows] == ["swa"] * 4 + ["c4"] * 4 + ["c128"] * 4
    assert [(row["nsplit"], row["ctas"], row["waves"]) for row in rows] == [
        (3, 288, 2), (2, 256, 2), (2, 320, 2), (2, 384, 3),
    ] * 3  # fmt: skip
    assert {(row["heads"], row["target_ctas"]) for row in rows} == {(64, 256)}
    assert rows[0]["utilization"] == 288 / 376


def test_the_gpu_presets(plans):
    assert {gpu: plans(f"--gpu {gpu} --batch 1")[0]["sms"] for gpu in GPUS} == {
        "rtx-pro-6000": 188, "rtx-5090": 170, "rtx-pro-5000": 110, "rtx-5080": 84, "gb10": 48,
        "h100": 132, "h100-sxm": 132, "h200": 132, "h100-pcie": 114, "h20": 78,
    }  # fmt: skip


def test_v4_pro_has_128_heads_and_twice_the_top_k(plans):
    _, c4, _ = plans("--gpu h100 --model deepseek-v4-pro --tp 2 --batch 1 --nsplit 200")
    assert (c4["heads"], c4["nsplit"]) == (64, (128 + 1024) // 32)


def test_options_as_people_type_them(plans):
    typed = plans("--gpu", "RTX PRO_6000", "--model", "DeepSeek-V4-Flash", "--batch", " 48, 64,48,")
    assert typed == plans("--gpu rtx-pro-6000 --batch 48,64")


def test_variables_pin_and_options_override_them(plans, monkeypatch):
    unpinned = plans("--gpu h100 --batch 8")
    monkeypatch.setenv("SGLANG_WAVEFILL_NSPLIT", "3")
    assert {row["nsplit"] for row in plans("--gpu h100 --batch 8")} == {3}
    assert plans("--gpu h100 --batch 8 --nsplit auto --block-h auto") == unpinned


def test_a_pin_that_cannot_be_followed_says_so(wavefill, plans):
    options = "--gpu h100 --batch 8,256 --nsplit 4 --target-ctas 512"
    assert [(row["nsplit"], row["pin_capped"]) for row in plans(options)] == [
        (4, False),
        (1, True),
    ] * 3
    out = wavefill(f"plan {options}").out
    assert "1 (capped)" in out and "NSPLIT wins" in out


def test_the_table_says_what_is_predicted_pinned_and_stock(wavefill):
    out = wavefill("plan --gpu h100 --batch 128 --target-ctas 512 --triton 0.1 --explain").out
    for words in ("not measurements", "cost of pins", "expected stock: FlashMLA", "stock?"):
        assert words in out
    assert "no tuned table for this shape on sm90 with 132 SMs and Triton 0.1" in out


@pytest.mark.parametrize(
    "saved",
    [CONFIG, "\ufeff" + CONFIG, CONFIG.replace("\n", "\r\n"), json.dumps(json.loads(CONFIG))],
    ids=["clean", "byte-order mark", "CRLF", "one line"],
)
def test_a_model_folder_plans_like_its_preset(plans, tmp_path, saved):
    (tmp_path / "config.json").write_bytes(saved.encode())
    assert plans("--gpu h100 --tp 4 --model", tmp_path) == plans("--gpu h100 --tp 4")


def test_only_a_models_own_layer_kinds_are_planned(plans, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(json.loads(CONFIG) | {"compress_ratios": [4]}))
    assert {row["layer"] for row in plans("--gpu h100 --model", tmp_path)} == {"c4"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Invalid JSON"),
        (CONFIG[:200].encode(), "Invalid JSON"),
        (CONFIG.encode("utf-16"), "not UTF-8"),
        (b"[]", "object"),
        (b'{"num_attention_heads": 64}', "model_type"),
        (b'{"model_type": "deepseek_v4"}', "num_attention_heads"),
        (CONFIG.replace('"head_dim": 512', '"head_dim": 128').encode(), "head_dim"),
        (b" " * (17 << 20), "larger than 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_is_named_with_its_cause(wavefill, tmp_path, content, cause):
    (tmp_path / "config.json").write_bytes(content)
    done = wavefill("plan --gpu h100 --model", tmp_path)
    assert done.status == 2 and "config.json" in done.err and cause in done.err


@pytest.mark.parametrize(
    "option",
    [
        "--gpu a100", "--model llama", "--tp 3", "--tp 0", "--batch 0", "--batch 8,x", "--batch ,",
        "--batch 999999", "--block-h 24", "--target-ctas 0", "--ctas-per-sm 0", "--sm-count 0",
        "--draft-tokens 0", "--indexer-block 32", "--indexer-warps 2", "--layer dsa",
    ],
)  # fmt: skip
def test_a_bad_option_is_named(wavefill, option):
    done = wavefill(f"plan --gpu h100 {option}")
    assert done.status == 2 and option.split()[0] in done.err.splitlines()[-1] and not done.out


def test_the_indexer_is_planned_only_when_asked_for(plans, wavefill):
    options = "--gpu h100 --batch 8,64 --layer c4,indexer --draft-tokens 3"
    rows = plans(options)
    assert [(row["layer"], row["batch"], row["tokens"]) for row in rows] == [
        ("c4", 8, 3), ("c4", 64, 3), ("indexer", 8, 3), ("indexer", 64, 3),
    ]  # fmt: skip
    assert rows[2].keys() >= {"key_block", "warps", "nsplit", "ctas", "waves", "route", "table"}
    out = wavefill(f"plan {options} --explain").out
    assert "64 heads per rank, verify 3" in out and "64-head indexer verify 3" in out
    assert "indexer: The keys of 64 requests" in out


@pytest.mark.parametrize("model", ["deepseek-v4-flash", "deepseek-v3.2"])
def test_a_sparse_verify_is_planned_as_a_request_for_each_token(plans, model):
    verify = plans(f"--gpu h100 --model {model} --tp 8 --batch 34 --draft-tokens 4")
    decode = plans(f"--gpu h100 --model {model} --tp 8 --batch 136")
    assert verify == [row | {"batch": 34, "tokens": 4} for row in decode]


def test_the_indexers_pins_come_from_variables_and_options(plans, wavefill, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_INDEXER_BLOCK", "128")
    options = "--gpu h100 --layer indexer --batch 8 --indexer-warps 8"
    assert [(row["key_block"], row["warps"]) for row in plans(options)] == [(128, 8)]
    assert "Pinned: INDEXER_BLOCK=128 INDEXER_WARPS=8." in wavefill(f"plan {options}").out
    assert "Pinned: INDEXER_WARPS=8." in wavefill(f"plan {options} --indexer-block auto").out
    done = wavefill(f"plan {options} --indexer-block 64")
    assert done.status == 2 and "--indexer-warps=8 cannot go with --indexer-block=64" in done.err


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ("--gpu h100", "dsa_bf16"),
        ("--gpu h100 --kv-cache-dtype FP8-E4M3", "dsa"),
        ("--gpu rtx-5090", "dsa"),
        ("--gpu rtx-5090 --kv-cache-dtype bf16", "dsa_bf16"),
    ],
)
def test_dsa_has_the_rows_that_sglang_would_give_it(plans, options, layout):
    (row,) = plans(f"{options} --model DeepSeek-V3.2 --tp 8 --batch 1")
    assert row.keys() >= STABLE_KEYS
    assert (row["layer"], row["layout"], row["heads"]) == ("dsa", layout, 16)


@pytest.mark.parametrize("config", [GLM_5, {"model_type": "vision", "text_config": GLM_5}])
def test_a_dsa_folder_plans_like_its_preset(plans, tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = "--gpu h100 --tp 4 --batch 8 --layer dsa,indexer --model"
    assert [(row["layer"], row["heads"]) for row in plans(options, tmp_path)] == [
        ("dsa", 16), ("indexer", 32),
    ]  # fmt: skip
    assert plans(options, tmp_path) == plans(options, "zai-org/GLM-5")


@pytest.mark.parametrize(
    ("config", "layer", "cause"),
    [
        (GLM_5 | {"kv_lora_rank": 256}, "dsa", "dimensions are (256, 64)"),
        (GLM_5 | {"index_n_heads": 96}, "indexer", "96 heads"),
        (GLM_5 | {"index_head_dim": 64}, "indexer", "index_head_dim is 64"),
        (json.loads(CONFIG) | {"compress_ratios": [0]}, "indexer", "no indexer"),
    ],
)
def test_a_shape_that_is_not_served_is_named(wavefill, tmp_path, config, layer, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = wavefill(f"plan --gpu h100 --layer {layer} --model", tmp_path)
    assert (done.status, done.out) == (2, "") and cause in done.err


def test_a_bad_variable_gives_no_traceback():
    done = run_python("-m", "sglang_wavefill", "plan", "--gpu", "h100", SGLANG_WAVEFILL_ROUTE="x")
    assert done.returncode == 2 and done.stderr.startswith("wavefill: SGLANG_WAVEFILL_ROUTE='x'")
