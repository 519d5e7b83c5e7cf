import json
import random
from dataclasses import replace

import pytest

from sglang_wavefill.ops.block import wins
from sglang_wavefill.ops.block.config import candidate_configs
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
