"""`wavefill check --url`, against a server that answers with the given ranks' statuses."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest
import torch
import triton

from sglang_wavefill.engines.common import status, tables
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.race.base import Race
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.format import empty_table, write_table
from sglang_wavefill.tables.lookup import TunedTables
from tests.helpers import c4, tuned_entry

# What SGLang's scheduler answered with wavefill at commit 0594759.
(OLDER_RANK,) = json.loads(Path(__file__).with_name("status_without_counts.json").read_text())[
    "ranks"
]
SPEC, GPU = c4(16), GPUS["rtx-pro-6000"]
RACE = Race(spec=SPEC, engine="sglang", stock="flashmla", batches=(1, 2, 4, 8))


@pytest.fixture
def check(wavefill):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200 if self.path == "/server_info" else 404)
            self.end_headers()
            self.wfile.write(json.dumps(self.server.info).encode())

    def run(*ranks, flags=()):
        numbered = [rank | {"rank": number} for number, rank in enumerate(ranks)]
        server.info = {"internal_states": [{"wavefill": {"ranks": numbered}}]}
        return wavefill("check --url", f"127.0.0.1:{server.server_port}", *flags)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield run
        server.shutdown()


def timed(batch, speedup, **changes):
    times = {"us": {"8K": 10}, "stock_us": {"8K": 10 * speedup}, "use_stock": speedup <= 1}
    return tuned_entry(SPEC, batch, **times | changes)


def raced(*files, races=(RACE,)):
    """The status of an active rank whose tables hold these lists of entries."""
    tuned_tables, publisher = TunedTables(), status.StatusPublisher()
    for number, entries in enumerate(files):
        tuned_tables.add(entries, f"table {number}")
    tuned_tables.keep_routes_against(SPEC, RACE.stock)
    publisher.set_started("a rank", "a GPU", Settings())
    publisher.set_races(tuned_tables, races)
    return publisher.status.model_dump(mode="json")


def with_settings(**changes):
    return OLDER_RANK | {"settings": Settings().model_dump(mode="json") | changes}


def test_a_server_that_neither_counts_nor_races_is_still_read(check):
    done = check(OLDER_RANK, OLDER_RANK)
    assert done.status == 0 and "batch 3: swa NSPLIT=4" in done.out
    assert "does not count steps" in done.out and "%" not in done.out.splitlines()[2]


def test_it_prints_each_ranks_share_and_the_reasons_for_the_rest(check):
    steps = [
        {"route": "ours", "steps": 900, "tokens": 1_500},
        {"route": "stock", "reason": "mixed", "steps": 20, "tokens": 100},
        {"route": "partly", "reason": "routed", "detail": "slower", "steps": 80, "tokens": 400},
    ]
    done = check(*(OLDER_RANK | {"steps": each} for each in (steps, steps, [])))
    assert done.out.count("ours ran 90.0% of 1,000 decode steps, and 75.0% of their 2,000") == 2
    assert done.status == 0 and "it has not decoded yet" in done.out
    assert done.out.splitlines()[-3:-1] == [
        "8.0% of steps and 20.0% of tokens ran partly stock (routed to stock: slower)",
        "2.0% of steps and 5.0% of tokens ran stock (the step also prefilled)",
    ]


def test_it_prints_the_races_ratios_once_for_ranks_that_agree(check):
    ranks = (raced([timed(1, speedup), timed(4, 0.9)]) for speedup in (1.5, 1.4, 1.0))
    lines = [line for line in check(*ranks).out.splitlines() if "against" in line]
    rest = "2: stock, 4: 0.90x (stock), 8: no result"
    assert lines == [f"  c4 against flashmla: 1: {x}, {rest}" for x in ("1.50x", "1.00x (stock)")]


def test_a_ratio_is_never_one_against_another_stock_kernel():
    (race,) = raced([timed(1, 9.0, stock="tilelang")], [timed(1, 1.2)])["races"]
    assert race["results"]["1"] == {"route": "ours", "speedup": 1.2}
    assert race["sources"] == ["table 1"]


def test_opening_the_tables_publishes_their_races(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "publisher", publisher := status.StatusPublisher())
    table = empty_table(GPU, triton.__version__).model_copy(update={"entries": [timed(2, 1.3)]})
    write_table(table, path := tmp_path / "mine.json")
    settings = Settings(SGLANG_WAVEFILL_TUNED_DIR=tmp_path)
    for _ in range(2):
        tables.open_tables([RACE], GPU, torch.device("cpu"), settings)
    (race,) = publisher.status.races
    assert race.sources == [str(path)] and race.results[2].speedup == 1.3


def test_a_rank_whose_attention_lost_every_race_fails_even_before_it_has_plans(check):
    indexer = Race(spec=IndexerSpec(64, 4), engine="sglang", stock="deepgemm", batches=(1,))
    lost = raced([timed(1, 0.9), timed(8, 1.0)], races=(RACE, indexer))
    done = check(OLDER_RANK, lost)
    assert done.status == 1 and "indexer against deepgemm: no result" in done.out
    assert "rank 1 routes every layer to stock, because ours was no faster in the race" in done.err
    # The unit's start must not fail for it, as it does for a fallback.
    assert check(lost, flags=["--allow-idle"]).status == 0
    assert check(lost, lost | {"state": "stock"}, flags=["--allow-idle"]).status == 1
    assert check(lost | {"settings": {"route": "ours"}}).status == 0
    assert check(raced([timed(1, 1.1), timed(8, 1.0)])).status == 0


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (with_settings() | {"version": "0.2.0"}, "version is 0.1.0 on rank 0 of vm, but 0.2.0 on"),
        (
            with_settings(nsplit=4),
            "SGLANG_WAVEFILL_NSPLIT is auto on rank 0 of vm, but 4 on rank 2",
        ),
    ],
)
def test_ranks_that_differ_fail(other, said, check):
    ranks = with_settings(), with_settings(), other
    done, record = check(*ranks), json.loads(check(*ranks, flags=["--json"]).out)
    assert done.status == 1 and "has ranks that differ" in done.err and said in done.err
    assert record["active"] and not record["ok"] and said in record["problem"]


def test_nodes_may_differ_in_their_folders_and_cards(check):
    elsewhere = with_settings(tuned_dir="/tables", cache_dir="/cache", sm_count=114)
    assert check(with_settings(), elsewhere).status == 0
