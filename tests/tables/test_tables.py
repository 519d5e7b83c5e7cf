"""Tuned tables: the stored format, which table applies, and what is refused."""

import json
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest

from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.sparse import V4_MODELS
from sglang_wavefill.ops.indexer.config import candidate_configs
from sglang_wavefill.ops.indexer.plan import plan_indexer
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.plan import plan_sparse
from sglang_wavefill.ops.sparse.spec import SparseSpec, dsa_spec
from sglang_wavefill.planner.devices import GPUS, SM121
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import NOT_RACED
from sglang_wavefill.tables.entries.indexer import IndexerEntry, IndexerTrial
from sglang_wavefill.tables.format import (
    add_entry,
    empty_table,
    read_table,
    write_table,
)
from sglang_wavefill.tables.lookup import load_tables
from tests.helpers import c4, tuned_entry

# Never regenerate this: users hold files like it.
FORMAT_1 = Path(__file__).with_name("table_format_1.json").read_text()
H100, RTX, FLASH = GPUS["h100"], GPUS["rtx-pro-6000"], V4_MODELS["deepseek-v4-flash"]


def tables_of(folder, content=FORMAT_1, gpu=RTX, triton="3.6.0"):
    (folder / "table.json").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_tables(gpu, triton, folder)


def plans(tuned_tables, **overrides):
    return [
        plan_sparse(RTX, spec, 200, Overrides(**overrides), tuned_tables=tuned_tables)
        for spec in FLASH.specs()
    ]


def test_format_1_opens_whole(tmp_path):
    tables_of(tmp_path)
    write_table(read_table(tmp_path / "table.json"), tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(FORMAT_1)


def test_the_planner_takes_a_tables_launch_and_route(tmp_path):
    swa, c4_plan, c128 = plans(tables_of(tmp_path))
    assert (swa.launch.config.name, swa.launch.split) == (
        "mma32",
        SplitConfig(2, whole=188, one_launch=True),
    )
    assert swa.route.ours and swa.tuned_table == str(tmp_path / "table.json")
    assert c4_plan.summary() == "c4 stock (no faster than flashinfer when raced)"
    assert c128.launch.split == SplitConfig(tiles_per_split=3, parts=23)
    assert c128.route == NOT_RACED  # No stock kernel was raced.


def test_a_pin_overrides_the_launch_and_route_ours_the_route(tmp_path):
    tuned_tables = tables_of(tmp_path)
    for overrides in ({"nsplit": 1}, {"block_h": 8}, {"target_ctas": 64}):
        pinned = [(plan.tuned_table, plan.route.ours) for plan in plans(tuned_tables, **overrides)]
        assert pinned == [(None, True), (None, False), (None, False)]
        assert tuned_tables.describe(FLASH.specs(), Overrides(**overrides)).startswith(
            "pins override"
        )
    assert all(
        plan.tuned_table and plan.route.ours for plan in plans(tuned_tables, force_ours=True)
    )


@pytest.mark.parametrize(
    "other",
    [
        {"gpu": replace(RTX, sms=170)},
        {"gpu": replace(RTX, architecture=SM121)},
        {"triton": "3.7.0"},
    ],
    ids=str,
)
def test_another_key_is_a_miss_that_names_the_key(tmp_path, other):
    tuned_tables = tables_of(tmp_path, **other)
    assert not tuned_tables.refused and not any(plan.tuned_table for plan in plans(tuned_tables))
    assert tuned_tables.describe(FLASH.specs()).startswith("no tuned table for this shape on sm12")


def test_only_a_c128_entry_serves_narrower_lists(tmp_path):
    tuned_tables = tables_of(tmp_path)
    assert tuned_tables.find(SparseSpec(64, 128, 64, 128), 200)
    for spec in (
        SparseSpec(64, 128, 16_384, 128),
        SparseSpec(64, 128, 256, 4),
        SparseSpec(64, 64),
        c4(32),
    ):
        assert not tuned_tables.find(spec, 200)
    assert not tuned_tables.find(c4(64), 199)


def test_the_description_names_the_kinds_that_no_entry_serves(tmp_path):
    tuned_tables = tables_of(tmp_path)
    assert tuned_tables.describe(FLASH.specs()).endswith("table.json")
    assert tuned_tables.describe(FLASH.specs(context_limit=2 << 20)).endswith(
        "none for c128 layers"
    )


def tables_with(folder, entries):
    write_table(
        empty_table(RTX, "3.6.0").model_copy(update={"entries": entries}), folder / "t.json"
    )
    return load_tables(RTX, "3.6.0", folder, strict=True)


@pytest.mark.parametrize("heads", [16, 32])  # Untuned, the first is ours and the second stock.
@pytest.mark.parametrize("stock_at", [(), (96,), (104,), (96, 104)], ids=str)
def test_a_batch_between_two_tuned_ones_is_ours_only_if_both_are(tmp_path, heads, stock_at):
    spec = c4(heads)
    entries = [tuned_entry(spec, b, use_stock=b in (*stock_at, 8, 256)) for b in (8, 96, 104, 256)]
    tuned_tables = tables_with(tmp_path, [*entries, tuned_entry(SparseSpec(heads, 128), 101)])
    plan = plan_sparse(RTX, spec, 100, tuned_tables=tuned_tables)
    assert plan.route.ours == (not stock_at) and "when raced at batch" in plan.route.reason
    assert plan.tuned_table is None and plan.launch == plan_sparse(RTX, spec, 100).launch
    assert not tuned_tables.find(spec, 7) and not tuned_tables.find(spec, 257)
    assert tuned_tables.describe([spec]).startswith("4 tuned launches")


@pytest.mark.parametrize(
    ("gpu", "leads", "ours"),
    [(RTX, (1.2, 1.2), True), (RTX, (1.06, 1.2), False), (RTX, (1.2, 1.06), False),
     (GPUS["h100"], (1.06, 1.06), True)],
)  # fmt: skip
def test_an_unraced_batch_needs_a_clear_lead_where_the_planner_was_not_fitted(gpu, leads, ours):
    spec, tuned_tables = c4(64), load_tables(gpu, "0.0", None)
    for batch, lead in zip((200, 224), leads, strict=True):
        times = {"us": {"typical": 100}, "stock_us": {"typical": 100 * lead}}
        tuned_tables.add([tuned_entry(spec, batch, **times)], "a race that ran out of time")
    routes = [plan_sparse(gpu, spec, n, tuned_tables=tuned_tables).route for n in (200, 208, 224)]
    assert [route.ours for route in routes] == [True, ours, True]
    assert ("not clearly faster than flashmla" in routes[1].reason) != ours


def test_a_win_on_contexts_past_the_servers_limit_does_not_count(tmp_path):
    times = {
        "us": {"typical": 11, "short": 11, "long": 10, "uneven": 1},
        "stock_us": {"typical": 10, "short": 10, "long": 20, "uneven": 10},
    }
    tuned_tables = tables_with(tmp_path, [tuned_entry(FLASH.specs(4)[2], 8, **times)])
    limits = (8_192, 32_768, 65_536, None)
    found = (tuned_tables.find(FLASH.specs(4, limit)[2], 8) for limit in limits)
    assert [each.entry.use_stock for each in found] == [True, True, False, False]


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_the_shipped_tables_cover_v4_flash_on_their_own_card(card):
    tuned_tables = load_tables(GPUS[card], "3.6.0", None, strict=True)
    for spec in (spec for tp in (1, 2, 4, 8) for spec in FLASH.specs(tp)):
        for batch in (1, 2, 4, 8, 12, *range(16, 257, 8)):
            found = tuned_tables.find(spec, batch)
            assert card in found.file and found.entry.stock == "flashmla"


def test_the_operators_table_wins_and_the_shipped_ones_fill_its_gaps(tmp_path):
    table = empty_table(replace(H100, gigabytes_per_second=1), "3.6.0")
    table.entries = [tuned_entry(c4(16), 8)]
    write_table(table, tmp_path / "MINE.JSON")
    tuned_tables = load_tables(H100, "3.6.0", tmp_path, strict=True)
    assert ["shipped" in tuned_tables.find(c4(16), batch).file for batch in (8, 16)] == [
        False,
        True,
    ]


def test_an_entry_that_raced_no_stock_keeps_the_shipped_route(tmp_path):
    table, spec = empty_table(H100, "3.6.0"), SparseSpec(64, 128)
    table.entries = [tuned_entry(spec, 256, cut=SplitConfig(), stock=None)]
    write_table(table, tmp_path / "mine.json")
    entry, file = load_tables(H100, "3.6.0", tmp_path, strict=True).find(spec, 256)
    assert file.endswith("mine.json") and (entry.variant, entry.use_stock) == ("mma8", True)


def test_other_files_in_the_folder_stop_nothing(tmp_path, caplog):
    (tmp_path / "._table.json").write_bytes(b"\0\5\x16\7")
    (tmp_path / "results.json").write_text('{"format_version": 1, "rows": []}')
    tuned_tables = tables_of(tmp_path)
    assert not tuned_tables.refused and tuned_tables.find(c4(64), 200)
    (warning,) = caplog.messages
    assert "results.json is ignored" in warning


def test_a_folder_that_cannot_be_listed_is_named(tmp_path):
    tuned_tables = load_tables(H100, "3.6.0", tmp_path / "gone")
    assert "gone" in tuned_tables.refused[0] and tuned_tables.find(c4(16), 8)


def test_a_table_saved_on_windows_is_the_same(tmp_path):
    clean = plans(tables_of(tmp_path))
    assert plans(tables_of(tmp_path, "\ufeff" + FORMAT_1.replace("\n", "\r\n"))) == clean


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("]}", "", "Invalid JSON"),
        ('"format_version":1', '"format_version":2', "format_version"),
        ('"format_version":1,', "", "format_version"),
        ('"sm120"', '"sm80"', "architecture"),
        ('"use_stock":true', '"use_stok":true', "entries.1.use_sto"),
        ('"parts":23', '"prats":23', "prats"),
        ('"mma16"', '"wgmma16"', "entry 1 is no launch that sm120 can run"),
        ('"whole":188', '"whole":200', "entry 0"),
        ('"whole":188', '"whole":-1', "entry 0"),
        ('"nsplit":2', '"nsplit":0', "entry 0"),
        ('"cut":{}', '"cut":{"nsplit":3}', "entry 1"),  # More than the scratch holds.
        ('"parts":23', '"parts":257', "entry 2"),
        ('"parts":23', '"parts":-5', "entry 2"),
        ('"tiles_per_split":3', '"tiles_per_split":0', "entry 2"),
        ('"tiles_per_split":3', f'"tiles_per_split":{2**31}', "entry 2"),
    ],
)
def test_a_damaged_table_is_refused_whole_and_by_name(tmp_path, old, new, cause):
    tuned_tables = tables_of(tmp_path, FORMAT_1.replace(old, new))
    (problem,) = tuned_tables.refused
    assert (
        str(tmp_path / "table.json") in problem and cause in problem and not tuned_tables.by_batch
    )
    with pytest.raises(BadInput, match=cause):
        load_tables(RTX, "3.6.0", tmp_path, strict=True)


def random_entry(rng):
    batch, verdict = rng.choice([1, 2, 8]), {"use_stock": rng.random() < 0.5, "stock": "theirs"}
    if rng.random() < 0.5:
        spec = dsa_spec(rng.choice([8, 16]), rng.choice([512, 2_048]), fp8=rng.random() < 0.5)
        return tuned_entry(spec, batch, cut=SplitConfig(rng.randint(1, 4)), **verdict)
    spec = IndexerSpec(rng.choice([32, 64]), rng.choice([1, 4]), rng.choice([1, 4]))
    config = rng.choice([*candidate_configs(spec, RTX.architecture)])
    us = {"typical": rng.uniform(1, 9)}
    return IndexerEntry(
        layer=spec, batch=batch, tiling=config, us=us, stock_us={}, context_limit=4_096,
        trials=[IndexerTrial(tiling=config, us=us)], **verdict,
    )  # fmt: skip


@pytest.mark.parametrize("seed", range(5))
def test_each_shape_and_batch_is_planned_from_its_own_latest_entry(tmp_path, seed):
    rng, latest = random.Random(seed), {}
    for entry in (random_entry(rng) for _ in range(30)):
        add_entry(entry, tmp_path / "t.json", empty_table(RTX, "3.6.0"))
        latest[entry.spec, entry.batch] = entry
    tuned_tables = load_tables(RTX, "3.6.0", tmp_path, strict=True)
    for (spec, batch), entry in latest.items():
        found = tuned_tables.find(spec, batch)
        if isinstance(spec, IndexerSpec):
            plan = plan_indexer(RTX, spec, batch, tuned_tables=tuned_tables)
            assert plan.config == entry.tiling
        else:
            plan = plan_sparse(RTX, spec, batch, tuned_tables=tuned_tables)
            assert plan.launch.split == entry.cut
        assert found.entry == entry and plan.tuned_table and plan.route.ours != entry.use_stock
    assert not tuned_tables.in_use([*FLASH.specs(4), *FLASH.specs(8), IndexerSpec(16)])


def indexer_table(folder):
    entries = (random_entry(random.Random(seed)) for seed in range(99))
    entry = next(each for each in entries if isinstance(each, IndexerEntry))
    add_entry(entry, folder / "table.json", empty_table(RTX, "3.6.0"))
    return entry.spec, json.loads((folder / "table.json").read_text())


def test_only_the_indexers_own_pins_override_its_entries(tmp_path):
    spec, _ = indexer_table(tmp_path)
    tuned_tables = load_tables(RTX, "3.6.0", tmp_path, strict=True)
    assert tuned_tables.describe([spec], Overrides(nsplit=2)).startswith("1 tuned launches")
    assert tuned_tables.describe([spec], Overrides(key_block=64)).startswith("pins override")


@pytest.mark.parametrize(
    ("part", "field", "value", "cause"),
    [
        ("tiling", "key_block", 96, "no launch that sm120 can run"),
        ("tiling", "ctas_per_sm", 0, "no launch that sm120 can run"),
        ("tiling", "ctas_per_sm", 24, "no launch that sm120 can run"),
        ("layer", "heads", 65, "65 heads"),
        ("layer", "tokns", 2, "tokns"),
    ],
)
def test_a_damaged_indexer_entry_is_refused(tmp_path, part, field, value, cause):
    _, table = indexer_table(tmp_path)
    table["indexer_entries"][0][part][field] = value
    (problem,) = tables_of(tmp_path, json.dumps(table)).refused
    assert cause in problem


def test_a_write_that_fails_leaves_the_old_table_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    tables_of(tmp_path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_table(empty_table(RTX, "3.6.0"), tmp_path / "table.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == [FORMAT_1]
