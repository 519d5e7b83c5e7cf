"""The process in which a server's races run, and the order and limits that it keeps."""

import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from sglang_wavefill.bench import race as runner
from sglang_wavefill.bench.racing import RaceBench
from sglang_wavefill.errors import Failed, WrongKernel
from sglang_wavefill.models.sparse import V4_MODELS
from sglang_wavefill.ops.common.device import gpu_of
from sglang_wavefill.race import process
from sglang_wavefill.race.block import piece_races
from sglang_wavefill.race.process import GpuBusy, run_apart
from sglang_wavefill.race.sparse import SparseRace

from .helpers import OTHER, RACE, RTX, entry_of

LONG = replace(RACE, batches=tuple(range(1, 11)))
PIECE, *_ = piece_races(V4_MODELS["deepseek-v4-flash"].pieces(4), RTX, "sglang")


@pytest.fixture
def apart(monkeypatch, tmp_path):
    monkeypatch.setattr(process, "MODULE", "tests.race.stand_in")
    # The process must find its modules where this one does, and not in the working directory.
    (tmp_path / "torch.py").write_text("raise SystemExit('imported from the working directory')")
    monkeypatch.chdir(tmp_path)

    def start(trouble, races=(RACE,)):
        monkeypatch.setenv("TROUBLE", trouble)
        return run_apart(races, RTX, 0)

    return start


@pytest.mark.full
def test_the_time_that_the_process_took_to_start_is_charged(apart, monkeypatch):
    monkeypatch.setattr(process, "time", SimpleNamespace(monotonic=lambda: time.monotonic() - 60))
    assert len([*apart("", [LONG])]) == runner.SURE_BATCHES < len(LONG.batches)


def once_imported():
    """Return the block's process, as soon as it has imported its rivals."""
    note, deadline = Path("imported"), time.monotonic() + 120
    while not (note.exists() and (pid := note.read_text())):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return psutil.Process(int(pid))


@pytest.mark.full
def test_the_block_imports_while_attention_races_but_waits_for_the_gpu(apart):
    results, earlier = apart("", [PIECE, RACE]), {*psutil.Process().children()}
    assert next(results).race == RACE
    second = once_imported()
    assert [next(results).race for _ in range(2)] == [RACE] * 2 and not Path("raced").exists()
    assert next(results).race == PIECE and {*psutil.Process().children()} - earlier == {second}
    assert len([*results]) == len(PIECE.batches) - 1 and not second.is_running()


@pytest.mark.full
def test_attention_leaves_the_block_its_share_of_the_budget(apart, monkeypatch):
    monkeypatch.setattr(process, "BLOCK_SECONDS", 60)
    piece = replace(PIECE, batches=LONG.batches)
    raced = [race for race, _ in apart("", [LONG, piece])]
    assert raced == [LONG] * runner.SURE_BATCHES + [piece] * len(LONG.batches)


@pytest.mark.full
def test_a_crash_in_the_blocks_imports_costs_only_the_block(apart):
    *attention, (race, reason) = apart("import", [RACE, PIECE])
    assert [outcome.batch for _, outcome in attention] == [1, 64, 8]
    assert race == PIECE and "status 11" in reason


@pytest.mark.full
def test_a_block_that_gets_no_context_fails_as_a_race_and_raises_nothing(apart):
    ((race, reason),) = apart("device", [PIECE])
    assert race == PIECE and "no room for a context" in reason


@pytest.mark.full
def test_results_come_back_whole(apart):
    assert [*apart("none")] == [(RACE, entry_of(RACE, batch)) for batch in (1, 64, 8)]


@pytest.mark.full
def test_any_error_before_the_first_case_is_named(apart):
    with pytest.raises(Failed, match=r"^FileNotFoundError.*/no/compiler"):
        next(apart("start"))


@pytest.mark.full
def test_a_crash_costs_only_the_races_against_that_rival(apart):
    spared = replace(OTHER, stock="sglang_triton")
    results = [*apart("crash", [RACE, OTHER, spared])]
    faults = {race: outcome for race, outcome in results if isinstance(outcome, str)}
    assert faults.keys() == {RACE, OTHER} and re.search("status 9: .*illegal mem", faults[RACE])
    assert [outcome.batch for race, outcome in results if race == spared] == [1, 64, 8]


@pytest.mark.full
def test_a_hang_is_named_and_its_compiler_is_ended(apart, monkeypatch):
    results, descendants = apart("hang"), partial(psutil.Process().children, recursive=True)
    assert [next(results).outcome.batch for _ in range(2)] == [1, 64]
    monkeypatch.setattr(process, "SILENCE_SECONDS", 3)
    while not (compilers := [each for each in descendants() if each.name() == "sleep"]):
        time.sleep(0.05)
    assert [*results] == [(RACE, "it timed nothing for 3 s")]
    _, left = psutil.wait_procs(compilers, timeout=5)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)


@pytest.mark.full(sample=1)
@pytest.mark.parametrize(
    ("trouble", "error", "words"),
    [("busy", GpuBusy, "other work"), ("wrong", WrongKernel, "is wrong by 0.5 on batch 8")],
)
def test_a_busy_gpu_or_a_wrong_kernel_ends_every_race(apart, monkeypatch, trouble, error, words):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )
    with pytest.raises(error, match=words):
        [*apart(trouble, [RACE, PIECE])]
    assert len(started) == 2 and all(each.returncode is not None for each in started)


@pytest.fixture
def pauses():
    return []


@pytest.fixture
def run(monkeypatch, pauses):
    """Run races in this process, on a clock by which each case takes 6 s."""
    clock = SimpleNamespace(monotonic=partial(next, count(0, 6)), sleep=pauses.append)
    monkeypatch.setattr(runner, "time", clock)

    def batches(races, race_at=entry_of, thorough=False, busy=(), spent=0):
        monkeypatch.setitem(runner.PREPARE, SparseRace, lambda race, _: partial(race_at, race))
        is_busy = partial(next, iter(busy), False)
        bench = SimpleNamespace(thorough=thorough, is_busy=is_busy, skip=lambda _, why: repr(why))
        results = runner.run_races(races, bench, spent=spent)
        return [getattr(outcome, "batch", outcome) for _, outcome in results]

    return batches


def test_a_spent_budget_still_leaves_every_race_a_spread_of_batches(run, monkeypatch):
    assert run([LONG], spent=1e3) == [1, 10, 4, 7, 2, 3]
    monkeypatch.setattr(runner, "SURE_BATCHES", 2)
    assert run([LONG]) == [1, 10, 4, 7, 2]
    assert run([LONG], spent=12) == [1, 10, 4]
    assert run([LONG, OTHER, RACE]) == [1, 1, 1, 10, 64, 64]
    assert sorted(run([LONG], thorough=True)) == [*LONG.batches]


def test_compiling_is_not_charged(run):
    def compiling(race, batch):
        before = os.times().children_user
        while os.times().children_user == before:
            subprocess.run([sys.executable, "-S", "-c", ""], check=True)
        return entry_of(race, batch)

    assert sorted(run([LONG], compiling)) == [*LONG.batches]


def test_a_fault_ends_only_its_own_race(run):
    def faulty(race, batch):
        return 1 / 0 if race == RACE else entry_of(race, batch)

    fault, *rest = run([RACE, OTHER], faulty, thorough=True)
    assert fault.startswith("at batch 1, ZeroDivisionError") and rest == [1, 64, 8]


def test_a_batch_that_does_not_fit_leaves_the_smaller_ones(run):
    def cramped(race, batch):
        if batch == 64:
            raise torch.OutOfMemoryError
        return entry_of(race, batch)

    first, fault, last = run([RACE], cramped, thorough=True)
    assert (first, last) == (1, 8) and "OutOfMemoryError" in fault


def test_a_disturbed_case_is_timed_again_but_not_for_ever(run, pauses):
    timed = []

    def noting(race, batch):
        timed.append(batch)
        return entry_of(race, batch)

    assert run([RACE], noting, thorough=True, busy=[True, True]) == [1, 64, 8]
    assert timed == [1, 1, 1, 64, 8] and pauses == [0, 1, 1, 0, 0]
    with pytest.raises(GpuBusy):
        run([RACE], busy=[False, True, True, True])


@pytest.mark.parametrize(
    ("short", "long", "busy"), [(0.8, 0.9, False), (0.9, 0.45, True), (0.4, 0.4, True)]
)
def test_time_slices_or_a_lost_share_of_the_memory_mean_busy(short, long, busy):
    rates = [share * RTX.gigabytes_per_second for share in (short, long)]
    bench = SimpleNamespace(gpu=RTX, _timer=SimpleNamespace(read_rates=lambda: rates))
    assert RaceBench.is_busy(bench) == busy


@pytest.mark.parametrize("reported", [0, 273, 546])
def test_an_idle_gb10_is_not_busy_whatever_memory_clock_it_reports(reported):
    card = SimpleNamespace(name="GB10", major=12, minor=1, multi_processor_count=48)
    gpu, timer = gpu_of(card, reported), SimpleNamespace(read_rates=lambda: (220, 220))
    assert gpu.gigabytes_per_second == 273
    assert not RaceBench.is_busy(SimpleNamespace(gpu=gpu, _timer=timer))
