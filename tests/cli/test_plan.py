import json

import pytest

from sglang_wavefill.planner.devices import GPUS
from tests.helpers import ROOT, run_python

CONFIG = (ROOT / "scripts/server_bench/v4_flash_small_experts.json").read_text()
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
    for words in ("not measurements", "cost of pins", "c128 on stock: FlashMLA", "which fill"):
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
    ],
)  # fmt: skip
def test_a_bad_option_is_named(wavefill, option):
    done = wavefill(f"plan --gpu h100 {option}")
    assert done.status == 2 and option.split()[0] in done.err.splitlines()[-1] and not done.out


def test_a_bad_variable_gives_no_traceback():
    done = run_python("-m", "sglang_wavefill", "plan", "--gpu", "h100", SGLANG_WAVEFILL_ROUTE="x")
    assert done.returncode == 2 and done.stderr.startswith("wavefill: SGLANG_WAVEFILL_ROUTE='x'")
