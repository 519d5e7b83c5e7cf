"""The host-bound benchmark's arithmetic, and a whole run of it on stand-in servers."""

import json
import random

import pytest

from tests.ab.servers import STAND_IN, is_alive
from tests.helpers import ROOT, run_python


@pytest.fixture
def summarise(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/server_bench")
    from host_bound import summarise

    return summarise


def test_drift_that_reaches_every_start_cancels(summarise):
    drifts = [0.7, 1.3, 1.0, 0.9, 1.2, 0.8]
    gains = {1: 1.0, 8: 1.21}
    rates = {n: [[d * n, d * n * gains[n]] * 2 for d in drifts] for n in gains}
    summary = summarise(rates)
    assert summary["wavefill_over_stock"] == {"ratio": 1.1, "low": 1.1, "high": 1.1}
    assert summary["stock_over_stock"]["ratio"] == summary["by_concurrency"][1]["ratio"] == 1


def test_the_interval_holds_the_true_ratio_95_times_in_100(summarise):
    noise, held = random.Random(0).lognormvariate, 0
    for _ in range(400):
        blocks = [[rate * noise(0, 0.05) for rate in (100, 97) * 2] for _ in range(6)]
        found = summarise({1: blocks})["wavefill_over_stock"]
        held += found["low"] <= 0.97 <= found["high"]
    assert 365 <= held <= 392


@pytest.mark.full
def test_a_run_times_two_starts_of_each_arm_and_leaves_none(tmp_path):
    saved, starts = tmp_path / "saved.json", tmp_path / "starts"
    done = run_python(
        *(ROOT / "scripts/server_bench/host_bound.py", "--concurrency", 2, "--tokens", 8),
        *("--prompt-tokens", 16, "--seconds", 4, "--work", tmp_path, "--save", saved),
        *("--", *STAND_IN, "--record", starts),
    )
    assert done.returncode == 0, done.stderr
    record = json.loads(saved.read_text())
    assert [start["arm"] for start in record["starts"]] == ["stock", "wavefill"] * 2
    assert [len(block) for block in record["tokens_per_second"]["2"]] == [4] * 6
    pids = [pid for line in starts.read_text().splitlines() for pid in json.loads(line)["pids"]]
    assert len(pids) == 4 and not any(map(is_alive, pids))
