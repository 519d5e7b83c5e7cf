"""What a starting server races, keeps and then runs."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

import pytest

from sglang_wavefill.errors import Failed, Unsupported, WrongKernel
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.plan import NOT_RACED, Route, decide_route
from sglang_wavefill.race import cache as race_cache
from sglang_wavefill.race.base import graph_batches
from sglang_wavefill.race.cache import RaceCache
from sglang_wavefill.race.process import GpuBusy, Result
from sglang_wavefill.race.start import complete_tables
from sglang_wavefill.tables.lookup import TunedTables, load_tables
from tests.helpers import run_python, tuned_entry

from .helpers import OTHER, RACE, RTX, TRITON, entry_of, results_of

EXPECTED = Route(True, "faster on an H100")
BATCHES = (1, 4, 8, 9, 64, 65)
RACED = [True, True, True, False, False, False]


class Start:
    """One start of a server. `raced` has the races that it ran."""

    def __init__(self, folder, races=(RACE,), run=results_of, tables=None, gpu=RTX):
        self.raced, self.tables, self.gpu = [], tables or TunedTables(), gpu

        def noting(asked):
            self.raced += asked
            return run(asked)

        complete_tables(self.tables, races, RaceCache(folder, gpu, TRITON), run and noting)

    def route(self, batch, race=RACE):
        return decide_route(self.gpu, race.spec, batch, EXPECTED, False, self.tables)

    @property
    def ours(self):
        return [self.route(batch).ours for batch in BATCHES]


def test_the_first_start_races_and_later_ones_choose_alike(tmp_path, caplog):
    first, second, off = Start(tmp_path), Start(tmp_path), Start(tmp_path, run=None)
    assert (first.raced, second.raced) == ([RACE], [])
    assert first.ours == second.ours == off.ours == RACED
    assert second.route(9).reason == "not clearly faster than flashinfer when raced at batch 64"
    assert "timing c4 against flashinfer" in caplog.text and "won 2 of 3" in caplog.text
    # The cache holds ordinary tables.
    assert len(load_tables(RTX, TRITON, tmp_path, strict=True).in_use([RACE.spec])) == 3


def test_with_no_result_only_a_card_that_we_measured_runs_ours(tmp_path):
    assert Start(tmp_path, run=None).route(1) == NOT_RACED
    assert Start(tmp_path, run=None, gpu=GPUS["h200"]).route(1) == EXPECTED
    assert Start(tmp_path, run=None, gpu=replace(GPUS["h200"], sms=114)).route(1) == NOT_RACED


def test_anything_that_could_change_a_time_is_raced_again(tmp_path, monkeypatch):
    Start(tmp_path)
    for changed in (replace(RACE, window_page=64), replace(RACE, engine="vllm"), OTHER):
        assert Start(tmp_path, [RACE, changed]).raced == [changed]
    assert Start(tmp_path, gpu=replace(RTX, sms=170)).raced == [RACE]
    monkeypatch.setattr(race_cache, "installed_versions", lambda: {"sglang": "9"})
    assert Start(tmp_path).raced == [RACE]
    monkeypatch.setattr(race_cache, "_source_digest", lambda: "a newer commit")
    assert Start(tmp_path).raced == [RACE]


@pytest.mark.full
def test_another_process_finds_the_same_file(tmp_path):
    code = "from tests.race.helpers import *; from sglang_wavefill.race.cache import RaceCache;"
    code += "print(RaceCache(None, RTX, TRITON).path(RACE).name)"
    name = RaceCache(tmp_path, RTX, TRITON).path(RACE).name
    assert run_python("-c", code, PYTHONHASHSEED="7").stdout.strip() == name


def test_a_users_table_decides_only_against_the_kernel_that_it_raced(tmp_path):
    def tables(stock):
        entries = (tuned_entry(RACE.spec, n, stock=stock, use_stock=True) for n in (1, 4, 8))
        (tuned_tables := TunedTables()).add(entries, "mine")
        return tuned_tables

    same = Start(tmp_path, tables=tables("flashinfer"))
    assert same.raced == [replace(RACE, batches=(64,))] and not any(same.ours)
    other = Start(tmp_path, tables=tables("sglang_triton"))
    assert other.raced == [RACE] and other.ours == RACED
    assert other.tables.find(RACE.spec, 4).file == "mine"  # Its launches still apply.


@pytest.mark.parametrize("damage", [b"", b'{"format_version": 1, "sms"', b"\xff\xfe", b"[]"])
def test_a_damaged_cache_costs_one_race(tmp_path, caplog, damage):
    Start(tmp_path)
    RaceCache(tmp_path, RTX, TRITON).path(RACE).write_bytes(damage)
    again = Start(tmp_path)
    assert (again.raced, again.ours, Start(tmp_path).raced) == ([RACE], RACED, [])
    assert "a cached race is ignored" in caplog.text


def test_a_cache_that_cannot_be_written_costs_a_race_at_each_start(tmp_path, caplog):
    (tmp_path / "file").touch()
    for _ in range(2):
        start = Start(tmp_path / "file/cache")
        assert (start.raced, start.ours) == ([RACE], RACED)
    assert "SGLANG_WAVEFILL_CACHE_DIR" in caplog.text


@pytest.mark.parametrize(("error", "used"), [(GpuBusy("busy"), False), (Failed("died"), True)])
def test_a_race_that_stops_short_leaves_no_table(tmp_path, caplog, error, used):
    def run(races):
        yield from islice(results_of(races), 2)
        raise error

    assert Start(tmp_path, run=run).route(1).ours == used
    assert not [*tmp_path.glob("*.json")] and f"run it again: {error}" in caplog.text


def test_a_wrong_kernel_fails_the_start_up_check_even_on_a_measured_card(tmp_path):
    def run(races):
        yield from islice(results_of(races), 2)
        raise WrongKernel("it is wrong")

    with pytest.raises(Unsupported, match="it is wrong"):
        Start(tmp_path, run=run, gpu=GPUS["h200"])
    assert not [*tmp_path.glob("*.json")]


def test_one_faulty_race_does_not_cost_the_others_their_tables(tmp_path, caplog):
    def run(_):
        return [Result(RACE, entry_of(RACE, 1)), Result(RACE, "no memory"), *results_of([OTHER])]

    start = Start(tmp_path, [RACE, OTHER], run)
    assert (start.route(8), start.route(8, OTHER).ours) == (NOT_RACED, True)
    assert Start(tmp_path, [RACE, OTHER]).raced == [RACE] and "no memory" in caplog.text


def test_a_race_that_ran_out_of_time_is_kept_and_says_so(tmp_path, caplog):
    caplog.set_level("INFO")
    Start(tmp_path, [OTHER])
    assert "no time" not in caplog.text
    Start(tmp_path, run=lambda _: (Result(RACE, entry_of(RACE, batch)) for batch in (1, 64)))
    assert "no time for 1 of 3 cases" in caplog.text and not Start(tmp_path).raced


def test_of_ranks_that_share_a_folder_only_one_races(tmp_path, monkeypatch, caplog):
    arrived, wait_for = threading.Barrier(4, timeout=60), race_cache._wait_for

    def waiting(lock):
        arrived.wait()
        wait_for(lock)

    def run(races):
        arrived.wait()
        return results_of(races)

    monkeypatch.setattr(race_cache, "_wait_for", waiting)
    with ThreadPoolExecutor(4) as pool:
        starts = [*pool.map(lambda _: Start(tmp_path, run=run), range(4))]
    assert sum(len(each.raced) for each in starts) == 1
    assert caplog.text.count("waiting for the process that holds") == 3
    assert all(each.ours == RACED for each in starts)


def test_a_frozen_server_does_not_hold_up_another_for_ever(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(race_cache, "PATIENCE_SECONDS", 0.2)
    with RaceCache(tmp_path, RTX, TRITON).first_or_after([RACE]):
        assert Start(tmp_path).ours == RACED
    assert "races by itself" in caplog.text and not Start(tmp_path).raced


@pytest.mark.parametrize("seed", range(20))
def test_a_batch_is_ours_only_if_we_won_on_both_sides_of_it(tmp_path, seed):
    rng = random.Random(seed)
    largest = rng.randint(1, 512)
    race = replace(RACE, batches=graph_batches(largest, tokens=rng.choice([1, 4])))
    assert (race.batches[0], race.batches[-1]) == (1, largest)
    won = {batch: rng.random() < 0.7 for batch in race.batches}

    def run(_):
        for batch, ours in won.items():
            yield Result(race, tuned_entry(race.spec, batch, stock=race.stock, use_stock=not ours))

    start = Start(tmp_path, [race], run)
    for batch in rng.choices(range(1, largest + 1), k=30):
        sides = max(n for n in won if n <= batch), min(n for n in won if n >= batch)
        assert start.route(batch).ours == all(won[n] for n in sides)
