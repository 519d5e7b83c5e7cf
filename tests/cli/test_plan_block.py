import json

import pytest

from sglang_wavefill.planner.plan import NOT_RACED
from tests.helpers import ROOT

CONFIG = json.loads((ROOT / "scripts/server_bench/v4_flash_small_experts.json").read_text())
PLAN = "plan --gpu h100 --layer block"
PIECES = ["hyper_connection", "wqkv_a", "c4_wqkv_a", "c128_wqkv_a"]
PIECES += ["wq_b", "c4_wq_b", "wo_a", "wo_b"]


@pytest.fixture
def folder_with(tmp_path):
    def write(**changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        return tmp_path

    return write


def test_the_block_comes_last_with_a_row_for_each_piece_and_row_count(wavefill):
    options = "plan --gpu h100 --tp 4 --batch 1,16 --draft-tokens 3 --layer block,c4,indexer"
    rows = json.loads(wavefill(f"{options} --json").out)
    assert [row["layer"] for row in rows[:4]] == ["c4", "c4", "indexer", "indexer"]
    assert [(row["layer"], row["batch"], row["route"]) for row in rows[4:]] == [
        (piece, count, "ours" if count == 3 or piece == "hyper_connection" else "stock")
        for piece in PIECES
        for count in (3, 48)
    ]
    out = wavefill(f"{options} --explain").out
    assert "the fused block at 16 heads per rank, verify 3" in out and "wo_a: 48 rows take" in out


def test_the_block_is_planned_only_when_asked_for(wavefill, monkeypatch):
    before = wavefill("plan --gpu h100").out
    monkeypatch.setenv("SGLANG_WAVEFILL_FUSED_BLOCK", "on")
    assert wavefill("plan --gpu h100").out == before and "block" not in before


@pytest.mark.parametrize(
    ("setting", "reasons", "extended"),
    [
        ("auto", [NOT_RACED.reason, "it is for at most 32 rows"], "none"),
        ("on", ["it is for at most 32 rows"], "96, 128"),
        ("off", ["SGLANG_WAVEFILL_FUSED_BLOCK=off"], "none"),
    ],
)
def test_the_notes_follow_the_setting(wavefill, monkeypatch, setting, reasons, extended):
    monkeypatch.setenv("SGLANG_WAVEFILL_FUSED_BLOCK", setting)
    monkeypatch.setenv("SGLANG_WAVEFILL_RACE", "0")
    out = wavefill(f"{PLAN} --sm-count 120 --batch 1,64,96,128").out
    assert out.splitlines()[34:-1] == [
        *[f"Pinned: FUSED_BLOCK={setting}."] * (setting != "auto"),
        *(f"On stock: {reason}." for reason in reasons),
        f"Row counts with side_streams: {extended}.",
        f"Row counts with uncopied_wo_a: {'64, 96, 128' if setting == 'on' else 'none'}.",
    ]
    assert out.splitlines()[-1].startswith("These are SGLang's pieces.")
    assert ("ours" in out) == (setting == "on")


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ("--tp 4", [4_096, 1_536, 8_192, 2_048, 4_096]),
        ("--tp 2 --model deepseek-v4-pro", [7_168, 2_048, 32_768, 8_192, 7_168]),
    ],
)
def test_the_tiles_cover_a_ranks_share_of_the_model(wavefill, options, columns):
    rows = json.loads(wavefill(f"{PLAN} --batch 1 --json {options}").out)
    covered = {row["layer"]: row["ctas"] * row["tile_columns"] for row in rows}
    assert [covered[piece] for piece in PIECES if piece[0] != "c" and piece in covered] == columns


def test_a_folder_has_the_pieces_of_its_own_layers(wavefill, folder_with):
    done = wavefill(f"{PLAN} --batch 1 --json --model", folder_with(compress_ratios=[0, 4]))
    assert [row["layer"] for row in json.loads(done.out)] == [p for p in PIECES if "c128" not in p]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 4_000}, "the hidden size is 4000"),
        ({"q_lora_rank": None}, "q_lora_rank is None"),
        ({"o_lora_rank": 0}, "o_lora_rank is 0"),
        ({"o_groups": 3}, "64 heads do not form 3 output groups"),
        ({"hc_mult": 2}, "hc_mult is 2"),
        ({"index_head_dim": 64}, "index_head_dim is 64"),
    ],
)
def test_a_shape_that_is_refused_still_plans_attention(wavefill, folder_with, changes, cause):
    done = wavefill(f"{PLAN} --model", folder := folder_with(**changes))
    assert (done.status, done.out) == (2, "") and cause in done.err
    assert wavefill("plan --gpu h100 --batch 1 --model", folder).status == 0


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{PLAN} --tp 16", "--tp 16 does not divide 8 output groups"),
        (f"{PLAN} --model glm-5", "is for DeepSeek-V4, which glm-5 is not"),
        (f"{PLAN},full --model llama-3-8b", "is for DeepSeek-V4, which llama-3-8b is not"),
    ],
)
def test_what_has_no_block_says_so(wavefill, command, cause):
    done = wavefill(command)
    assert (done.status, done.out) == (2, "") and cause in done.err
