"""`wavefill report`, with the real kernels' checks and races, and a stopwatch."""

import json

import pytest

from sglang_wavefill.bench.indexer import race
from sglang_wavefill.bench.race import run_races
from sglang_wavefill.bench.racing import RaceBench
from sglang_wavefill.cli import report
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.indexer import scorer
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.race.process import GpuBusy
from tests.bench.stand_ins import new_track

PRIVATE = "/home/somebody/on-a-host/lib.so"


@pytest.fixture
def reported(wavefill, monkeypatch, tmp_path):
    check_plan, track = scorer.check_plan, new_track(monkeypatch)
    monkeypatch.setattr(scorer, "check_plan", check_plan)
    monkeypatch.setattr(race, "QUICK_CONFIGS", 1)
    monkeypatch.setitem(report.SHAPES, "v4", "--layer indexer --context-limit 256")
    monkeypatch.setattr(report, "BATCHES", "1,2")
    monkeypatch.setattr(
        report, "run_apart", lambda races, gpu, _: run_races(races, RaceBench(gpu, thorough=False))
    )

    def run():
        done = wavefill("report --shapes v4 --engine sglang --out", tmp_path / "report.json")
        text = (tmp_path / "report.json").read_text()
        assert "somebody" not in text and str(tmp_path) not in text and len(text) < 1_000
        (result,) = json.loads(text)["shapes"]["v4"].values()
        return done, result

    run.track = track
    return run


@pytest.mark.full
def test_it_holds_each_kernels_error_and_ratios(reported):
    done, result = reported()
    assert done.status == 0 and "2.00x at 1, 2.00x at 2" in done.out
    assert 0 < result["error"] < 6.7e-3 and result["speedup"] == {"1": 2, "2": 2}


@pytest.mark.full
def test_a_failure_is_shown_whole_but_saved_without_its_words(reported, monkeypatch):
    def missing(_):
        raise ImportError(PRIVATE)

    reported.track.spoil["deepgemm"] = missing
    done, result = reported()
    assert done.status == 1 and PRIVATE in done.err
    assert result["faults"] == ["the race failed: ImportError"]


def test_a_failed_check_and_a_busy_gpu_are_reported(reported, monkeypatch):
    def fail(error):
        raise error

    monkeypatch.setattr(scorer, "check_plan", lambda *_: fail(Unsupported(f"OSError: {PRIVATE}")))
    monkeypatch.setattr(report, "run_apart", lambda *_: fail(GpuBusy("other work")))
    done, result = reported()
    assert done.status == 1
    assert result["faults"] == ["the check failed: OSError", "the race's process failed: GpuBusy"]


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
@pytest.mark.parametrize("shape", report.SHAPES)
def test_every_shape_has_races_on_sm120(shape, engine):
    races = report._races(shape, engine, GPUS["rtx-pro-6000"])
    assert races and all(each.batches and each.engine == engine for each in races)
