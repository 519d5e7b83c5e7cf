"""`wavefill tune`, with the real kernels and checks, and a stopwatch that the test controls."""

import json
from types import SimpleNamespace

import pytest
import torch

from sglang_wavefill import sparse_decode
from sglang_wavefill.bench.sparse import race
from sglang_wavefill.ops.sparse import decoder
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.reference import SM_SCALE
from sglang_wavefill.tables.format import read_table
from tests.helpers import run_python

from .stand_ins import use_stopwatch

SMALL = "tune --tp 64 --layer swa --stock flashmla"


@pytest.fixture
def track(monkeypatch, tmp_path):
    """Stock takes `stock_us`. Ours take 9, but for one launch that the model thinks little of."""
    track = SimpleNamespace(stock_us=20.0, last=None, on_stock=lambda batch: None, folder=tmp_path)
    real_launch = decoder.launch_sparse

    def launch(*arguments, **options):
        track.last = arguments[6].split
        return real_launch(*arguments, **options)

    def stock(problem):
        def attend(caches):
            track.on_stock(len(problem.q))
            out = sparse_decode(problem.q, caches, sm_scale=SM_SCALE, sinks=problem.sinks)
            track.last = None  # That call went through `launch` too.
            return out

        return attend

    def microseconds(calls):
        calls[-1]()
        if track.last is None:
            return track.stock_us
        return 5.0 if (track.last.nsplit, track.last.one_launch) == (2, True) else 9.0

    monkeypatch.setattr(decoder, "launch_sparse", launch)
    monkeypatch.setattr(race, "baseline_for", lambda *_: stock)
    use_stopwatch(monkeypatch, microseconds)
    monkeypatch.setenv("SGLANG_WAVEFILL_TUNED_DIR", str(tmp_path))
    return track


def saved(track):
    (path,) = track.folder.iterdir()
    return read_table(path)


def planned(wavefill, track):
    options = f"--gpu h100 --tp 64 --batch 1 --triton {saved(track).triton}"
    return json.loads(wavefill(f"plan --json {options}").out)[0]


def test_the_fastest_launch_is_saved_and_then_planned(wavefill, track, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_NSPLIT", "1")  # A table ignores pins.
    done = wavefill(f"{SMALL} --batch 1")
    assert done.status == 0 and "[1/1, " in done.err and "1 raced now, 0 to stock" in done.out
    (entry,) = saved(track).entries
    assert (entry.cut, entry.us) == (SplitConfig(2, one_launch=True), {"typical": 5.0})
    monkeypatch.delenv("SGLANG_WAVEFILL_NSPLIT")
    plan = planned(wavefill, track)
    assert (plan["nsplit"], plan["one_launch"], plan["route"]) == (2, True, "ours")


def test_a_faster_stock_kernel_is_saved_as_the_route(wavefill, track):
    track.stock_us = 4.0
    assert json.loads(wavefill(f"{SMALL} --batch 1 --json").out)[0]["stock"] == 1
    plan = planned(wavefill, track)
    assert (plan["route"], plan["reason"]) == ("stock", "no faster than flashmla when raced")


@pytest.mark.full
def test_an_interrupted_run_keeps_what_it_finished_and_resumes(wavefill, track):
    def interrupt(batch):
        if batch == 2:
            raise KeyboardInterrupt

    track.on_stock = interrupt
    assert wavefill(f"{SMALL} --batch 1,2").status == 130
    assert [entry.batch for entry in saved(track).entries] == [1]
    track.on_stock, track.stock_us = lambda batch: None, 30.0
    assert "2 launches, 1 raced now" in wavefill(f"{SMALL} --batch 1,2").out
    assert [entry.stock_us["typical"] for entry in saved(track).entries] == [20, 30]
    assert "2 launches, 1 raced now" in wavefill(f"{SMALL} --batch 1 --again").out
    assert [entry.stock_us["typical"] for entry in saved(track).entries] == [30, 30]


@pytest.mark.full
def test_a_stock_kernel_that_fails_is_named_and_raced_next_time(wavefill, track):
    track.on_stock = lambda batch: 1 / 0
    done = wavefill(f"{SMALL} --batch 1")
    assert done.status == 1 and "swa against flashmla could not be raced" in done.err
    assert "ZeroDivisionError" in done.err and not [*track.folder.iterdir()]
    track.on_stock = lambda batch: None
    assert "1 raced now" in wavefill(f"{SMALL} --batch 1").out


@pytest.mark.full
def test_a_race_without_stock_erases_no_verdict(wavefill, track):
    def out_of_memory(batch):
        raise torch.OutOfMemoryError

    track.stock_us = 4.0
    wavefill(f"{SMALL} --batch 1")
    for track.on_stock in (lambda batch: 1 / 0, out_of_memory):
        assert wavefill(f"{SMALL} --batch 1 --again").status == 1
        assert saved(track).entries[0].use_stock


@pytest.mark.full
def test_another_stock_kernel_is_raced_again(wavefill, track):
    wavefill(f"{SMALL} --batch 1")
    wavefill(f"{SMALL} --batch 1 --stock sglang_triton")
    assert [entry.stock for entry in saved(track).entries] == ["sglang_triton"]


@pytest.mark.full
def test_two_runs_into_one_folder_keep_each_others_work(wavefill, track):
    def run_the_other(batch):
        track.on_stock = lambda batch: None
        assert wavefill(f"{SMALL} --batch 2").status == 0

    track.on_stock = run_the_other
    assert wavefill(f"{SMALL} --batch 1").status == 0
    assert [entry.batch for entry in saved(track).entries] == [2, 1]


def test_a_wrong_kernel_wins_nothing(wavefill, track, monkeypatch):
    monkeypatch.setattr(
        decoder, "launch_sparse", lambda q, caches, sinks, out, *_, **__: out.fill_(1)
    )
    done = wavefill(f"{SMALL} --batch 1")
    assert done.status == 1 and "is wrong by" in done.err and not [*track.folder.iterdir()]
    assert " heads, batch " in done.err and "Case(" not in done.err


def test_a_damaged_table_is_named_and_left_alone(wavefill, track):
    wavefill(f"{SMALL} --batch 1")
    (path,) = track.folder.iterdir()
    path.write_bytes(cut_short := path.read_bytes()[:-9])
    done = wavefill(f"{SMALL} --batch 1")
    assert done.status == 2 and str(path) in done.err and path.read_bytes() == cut_short


@pytest.mark.full
def test_it_says_how_to_use_a_folder_that_the_server_would_not_read(wavefill, track):
    done = wavefill(f"{SMALL} --batch 1 --out", track.folder / "new folder")
    assert f"set SGLANG_WAVEFILL_TUNED_DIR to {track.folder / 'new folder'}" in done.out


@pytest.mark.parametrize(
    "option", ["--model llama-9", "--tp 3", "--batch 5000", "--stock fa3", "--layer full"]
)
def test_a_bad_option_is_named(wavefill, option):
    done = wavefill(f"tune {option}")
    assert (done.status, done.out) == (2, "") and option.split()[0] in done.err.splitlines()[-1]


@pytest.mark.full
def test_without_a_gpu_it_writes_nothing(tmp_path):
    command = ("-m", "sglang_wavefill", "tune", "--out", tmp_path / "tables")
    done = run_python(*command, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "needs a GPU" in done.stderr and not [*tmp_path.iterdir()]
