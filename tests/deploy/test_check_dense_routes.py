"""`wavefill check` predicts a dense model's route at each batch size, in both engines."""

import json

import pytest

from sglang_wavefill.models.checkpoint import load_model
from sglang_wavefill.models.stock_backends import default_kernel
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.planner.devices import GPUS
from tests.dense_tables import dense_entries, tune

from .test_check import check  # noqa: F401

LLAMA = DenseSpec(32, 8, 128, 128)
COMMANDS = {
    "sglang": "--model llama-3-8b -- --cuda-graph-bs 1 8 16 64",
    "vllm": "-- vllm serve llama-3-8b --max-num-seqs 64",
}
each_engine = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)


def runs(found):
    return [(each["route"], *each["batches"], each["awaits_race"]) for each in found["layers"]]


@each_engine
@pytest.mark.parametrize(
    ("stock", "expected"),
    [
        ("fa3", [("ours", 1, 8, False), ("stock", 16, 64, False)]),
        ("flashinfer", [("ours", 1, 64, True)]),
    ],
)
def test_a_table_decides_only_against_the_servers_own_kernel(
    check, monkeypatch, tmp_path, command, stock, expected,  # noqa: F811
):  # fmt: skip
    entries = dense_entries(LLAMA, {1: "ours", 8: "ours", 9: "stock", 64: "stock"}, stock)
    tune(monkeypatch, tmp_path, GPUS["h100"], entries, triton="3.6.0")
    found = check(f"--gpu h100 {command}")
    assert found["ok"] and runs(found) == expected and "dense.json" in found["facts"]["tables"]


@each_engine
def test_an_unknown_card_awaits_the_race_and_is_stock_without_it(check, monkeypatch, command):  # noqa: F811
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    found = check(f"--gpu rtx-pro-6000 {command}")
    assert found["ok"] and runs(found) == [("ours", 1, 64, True)]

    monkeypatch.setenv("SGLANG_WAVEFILL_RACE", "off")
    found = check(f"--gpu rtx-pro-6000 {command}")
    assert runs(found) == [("stock", 1, 64, False)] and found["scratch_bytes"] == 0
    (problem,) = found["problems"]
    assert "not been raced" in problem and "would stop" not in problem


@pytest.mark.parametrize("engine", COMMANDS)
@pytest.mark.parametrize("gpu", ["h100", "rtx-pro-6000"])
@pytest.mark.parametrize(
    ("name", "cache"),
    [("llama-3-8b", "auto"), ("llama-3-8b", "fp8_e4m3"), ("deepseek-v2-lite", "fp8_e4m3")],
)
def test_a_table_against_the_rival_that_tune_chooses_decides(
    check, monkeypatch, tmp_path, engine, gpu, name, cache,  # noqa: F811
):  # fmt: skip
    model = load_model(name)
    (spec,), _ = model.kinds(1, cache != "auto", 1)
    rival = default_kernel(engine, model.model_type, spec, False, GPUS[gpu].architecture)
    entries = dense_entries(spec, {1: "ours", 64: "ours"}, rival)
    tune(monkeypatch, tmp_path, GPUS[gpu], entries, triton="3.6.0")
    command = COMMANDS[engine].replace("llama-3-8b", name)
    assert runs(check(f"--gpu {gpu} {command} --kv-cache-dtype {cache}")) == [
        ("ours", 1, 64, False)
    ]


def test_a_kind_whose_stock_call_we_lack_awaits_no_race(check, tmp_path):  # noqa: F811
    config = {"model_type": "llama", "num_attention_heads": 8, "head_dim": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert runs(check(f"--gpu h100 --model {tmp_path}")) == [("ours", 1, 256, False)]


def test_a_kind_that_we_expect_to_lose_is_raced_too(check):  # noqa: F811
    found = check("--gpu h100 --model deepseek-v3")
    assert found["ok"] and runs(found) == [("stock", 1, 256, True)]
