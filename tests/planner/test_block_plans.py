import json
import random
from dataclasses import replace

import pytest

from sglang_wavefill.ops.block import wins
from sglang_wavefill.ops.block.config import KernelConfig, candidate_configs
from sglang_wavefill.ops.block.plan import SIDE_STREAMS, SWITCHES, UNCOPIED_WO_A, plan_block
from sglang_wavefill.ops.block.spec import (
    HyperConnectionSpec,
    Linear,
    ProjectionSpec,
    as_in_vllm,
    v4_pieces,
)
from sglang_wavefill.ops.block.wins import flash_pieces
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.race.block import piece_races
from sglang_wavefill.tables.entries.block import PieceEntry
from sglang_wavefill.tables.lookup import TunedTables
from tests.helpers import ROOT

H100, FLASH = GPUS["h100"], flash_pieces(16)
BY_KIND = {spec.kind: spec for spec in FLASH}


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_each_piece_and_fill_one_wave_where_any_can(seed):
    pick = random.Random(seed)
    groups, rows = pick.choice([1, 2, 3, 8]), pick.randint(1, 300)
    gpu = replace(pick.choice([*GPUS.values()]), sms=pick.randint(1, 200))
    specs = v4_pieces(
        hidden=512 * pick.randint(1, 14), heads=8 * groups, groups=groups,
        q_rank=512 * pick.randint(1, 3), o_rank=512 * pick.randint(1, 2),
        index_heads=16 * pick.randint(1, 4), ratios=[0, 4, 128],
    )  # fmt: skip
    for plan in plan_block(gpu, specs, rows, True).pieces:
        spec, config, (across, down) = plan.spec, plan.config, plan.grid
        assert (down - 1) * config.rows < rows <= down * config.rows
        if isinstance(spec, ProjectionSpec):
            assert across * config.columns == spec.outputs and across % spec.groups == 0
            assert not any(each.outputs % config.columns for each in spec.linears)
        else:
            assert across * config.columns == spec.hidden
        counts = [each.ctas(spec, rows) for each in candidate_configs(spec, rows)]
        assert plan.target_ctas == max((n for n in counts if n <= gpu.sms), default=min(counts))


def test_by_default_a_piece_runs_only_where_it_was_measured_to_win(monkeypatch):
    monkeypatch.setattr(wins, "MOST_ROWS", {"wo_b": (0, 8, 0, 0), SIDE_STREAMS: (0, 128, 0, 0)})

    def ours(rows, gpu=H100, specs=FLASH, setting=None):
        return [*plan_block(gpu, specs, rows, setting).launches]

    assert [ours(rows) for rows in (8, 9, 128, 129)] == [["wo_b"], [], [SIDE_STREAMS], []]
    assert ours(8, specs=flash_pieces(8)) == ours(8, setting=False) == []
    assert ours(8, specs=flash_pieces(128)) == []
    assert ours(8, GPUS["rtx-pro-6000"]) == ours(8, GPUS["h100-pcie"]) == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/data/block/*pieces-*.json")))
def test_each_default_part_shortened_the_timed_step(path):
    record = json.loads(path.read_text())
    specs, switches = flash_pieces(record["heads"]), SWITCHES
    if "vllm" in record["versions"]:
        specs, switches = as_in_vllm(specs), ()
    for row in record["rows"]:
        without = row["without"]
        saved = {part: us - row["all"] for part, us in without.items()}
        if "wo_a" in without:  # The switch applies only where `wo_a` is stock.
            saved[UNCOPIED_WO_A] = without[f"wo_a, {UNCOPIED_WO_A}"] - without["wo_a"]
        parts = plan_block(H100, specs, row["batch"], switches=switches).launches
        assert parts and all(saved[part] > 0 for part in parts), row


def raced(kind, losses, columns=32):
    """Return tables in which a piece lost at these of its race's row counts, and won the others."""
    tables, (race,) = TunedTables(), piece_races([BY_KIND[kind]], GPUS["h100-pcie"], "sglang")
    for rows in race.batches:
        tile, lost = KernelConfig(columns, max(rows, 8)), rows in losses
        times = {"stock": "sglang", "us": {}, "stock_us": {}}
        tables.add(
            [PieceEntry(piece=race.spec, batch=rows, tile=tile, use_stock=lost, **times)], ""
        )
    return tables


@pytest.mark.parametrize("gpu", ["h100-pcie", "rtx-pro-6000"])
def test_another_card_runs_a_piece_between_its_wins_with_the_raced_tile_and_no_switch(gpu):
    tables = raced("wo_b", losses=[32], columns=16)
    plans = {
        rows: plan_block(GPUS[gpu], FLASH, rows, tuned_tables=tables) for rows in range(1, 257)
    }
    assert {rows: plan.launches for rows, plan in plans.items() if plan.launches} == {
        rows: {"wo_b": f"16 columns x {8 if rows <= 8 else 16} rows"} for rows in range(1, 17)
    }
    assert (
        plans[17].pieces[-1].route.reason == "not clearly faster than sglang when raced at batch 32"
    )
    assert "not been raced" in plans[1].pieces[0].route.reason


def test_what_was_timed_in_a_server_is_neither_raced_nor_overruled():
    def kinds(specs, engine, gpu=H100):
        return [race.spec.kind for race in piece_races(specs, gpu, engine)]

    assert kinds(FLASH, "sglang") == kinds(as_in_vllm(FLASH), "vllm") == []
    assert kinds(FLASH, "sglang", replace(H100, sms=114)) == [*BY_KIND]
    assert kinds(flash_pieces(128), "sglang") == [*BY_KIND]
    untimed = as_in_vllm(flash_pieces(64))
    assert kinds(untimed, "vllm") == [spec.kind for spec in untimed[1:]]
    assert "wo_b" not in plan_block(H100, FLASH, 32, tuned_tables=raced("wo_b", [])).ours


def test_a_forecast_expects_the_shipped_wins_of_a_race():
    awaited = TunedTables(awaits_race=True)
    for gpu, races in ((H100, False), (GPUS["rtx-pro-6000"], True)):
        plan = plan_block(gpu, FLASH, 32, tuned_tables=awaited)
        assert [*plan.ours] == ["hyper_connection", "wqkv_a", "c4_wqkv_a"]
        assert {piece.route.awaits_race for piece in plan.pieces} == {races}


def test_on_runs_each_piece_up_to_its_limit():
    def ours(rows, gpu=H100):
        return [*plan_block(gpu, FLASH, rows, True).launches]

    assert ours(32) == [*BY_KIND] and ours(257) == []
    assert ours(33) == ours(64) == ["hyper_connection", UNCOPIED_WO_A]
    assert ours(65) == ours(256) == ["hyper_connection", SIDE_STREAMS, UNCOPIED_WO_A]
    assert ours(65, GPUS["rtx-pro-6000"]) == ours(64)


@pytest.mark.parametrize(
    ("heads", "rows", "refused", "switches"),
    [
        (16, 2, "wo_a", [UNCOPIED_WO_A]),
        (16, 2, "wo_b", []),
        (16, 1, "wo_a", []),
        (8, 2, "wo_a", []),
    ],
)
def test_only_a_stock_wo_a_of_many_groups_and_rows_has_a_copy(heads, rows, refused, switches):
    assert plan_block(H100, flash_pieces(heads), rows, True, {refused: "no"}).switches == switches


@pytest.mark.parametrize(
    "make",
    [
        lambda: ProjectionSpec("w", 768, (Linear("w", 128, True),)),
        lambda: ProjectionSpec("w", 512, (Linear("w", 64, True),)),
        lambda: ProjectionSpec("w", 4_096, (Linear("w", 48),), groups=2),
        lambda: ProjectionSpec("w", 2_048, (Linear("w", 16),), "inverse_rope"),
        lambda: HyperConnectionSpec(192),
    ],
)
def test_a_shape_that_the_kernels_would_misread_is_refused(make):
    with pytest.raises(ValueError, match="not a multiple of"):
        make()
