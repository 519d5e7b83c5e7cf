"""`wavefill check` predicts a dense model's route at each batch size, in both engines."""

import pytest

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


def test_a_kind_that_we_expect_to_lose_is_raced_too(check):  # noqa: F811
    found = check("--gpu h100 --model deepseek-v3")
    assert found["ok"] and runs(found) == [("stock", 1, 256, True)]
