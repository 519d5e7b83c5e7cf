"""`wavefill tune` on the indexer, on DSA and for a verify, with the real kernels."""

import json

import pytest

from sglang_wavefill.bench.indexer import race
from sglang_wavefill.bench.sparse import race as sparse_race
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.indexer import scorer
from sglang_wavefill.ops.indexer.config import KernelConfig
from sglang_wavefill.tables.format import read_table

from .stand_ins import new_track

INDEXER = "tune --layer indexer --context-limit 256 --batch 1"
SLOW, FAST = KernelConfig(64, 4, 1), KernelConfig(128, 8, 1)


@pytest.fixture
def track(monkeypatch, tmp_path):
    track = new_track(monkeypatch)
    track.ours = lambda config: 5.0 if config and config.key_block == FAST.key_block else 9.0
    monkeypatch.setattr(race, "candidate_configs", lambda *_: [SLOW, FAST])
    monkeypatch.setenv("SGLANG_WAVEFILL_TUNED_DIR", str(tmp_path))
    return track


def planned(wavefill, options):
    return json.loads(wavefill(f"plan --gpu h100 --batch 1 --json {options}").out)


def test_every_tiling_is_recorded_and_the_fastest_is_planned(wavefill, track, tmp_path):
    assert "1 raced now, 0 to stock" in wavefill(INDEXER).out
    (path,) = tmp_path.glob("*-indexer-64-heads.json")
    (entry,) = read_table(path).indexer_entries
    assert [(trial.tiling, trial.us["typical"]) for trial in entry.trials] == [(SLOW, 9), (FAST, 5)]
    (plan,) = planned(wavefill, "--layer indexer")
    assert (plan["key_block"], plan["warps"], plan["table"]) == (128, 8, str(path))
    assert plan["reason"] == "faster than deepgemm when raced"
    assert "0 raced now" in wavefill(INDEXER).out
    assert "1 launches, 1 raced now" in wavefill(INDEXER.replace("256", "512")).out


def test_a_faster_stock_indexer_takes_only_the_steps_that_it_won(wavefill, track):
    track.us["tilelang"] = 4.0
    wavefill(f"{INDEXER} --draft-tokens 2 --stock tilelang")
    wavefill(INDEXER)
    (verify,), (decode,) = (
        planned(wavefill, f"--layer indexer --draft-tokens {n}") for n in (2, 1)
    )
    assert verify["reason"] == "no faster than tilelang when raced"
    assert decode["reason"] == "faster than deepgemm when raced"


@pytest.mark.full
@pytest.mark.parametrize(("wrong", "status"), [({FAST.warps}, 0), ({SLOW.warps, FAST.warps}, 1)])
def test_a_wrong_tiling_wins_nothing(wavefill, track, tmp_path, monkeypatch, wrong, status):
    def check_plan(plan, _):
        if plan.config.warps == FAST.warps:
            raise Unsupported("it is wrong")
        return 0.0

    launch = scorer.launch_indexer

    def spoilt(params, out, plan, use_gluon, **_):
        launch(params, out, plan, use_gluon)
        out *= 2 if plan.config.warps in wrong else 1

    monkeypatch.setattr(scorer, "launch_indexer", spoilt)
    monkeypatch.setattr(scorer, "check_plan", check_plan)
    done = wavefill(INDEXER)
    assert done.status == status and "is wrong" in done.err
    saved = [e.tiling for path in tmp_path.iterdir() for e in read_table(path).indexer_entries]
    assert saved == [SLOW] * (1 - status)


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtype", "name", "stock"), [("fp8", "dsa", "flashmla"), ("auto", "dsa-bf16", "fa3")]
)
def test_dsa_and_its_indexer_get_a_table_each(
    wavefill, track, tmp_path, monkeypatch, dtype, name, stock
):
    monkeypatch.setattr(sparse_race, "FIELD_SIZES", {True: (1, 1)})
    config = {"model_type": "deepseek_v32", "num_attention_heads": 4, "kv_lora_rank": 512}
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(json.dumps(config | {"index_topk": 32, "index_n_heads": 8}))
    options = f"--model {model} --kv-cache-dtype {dtype} --layer dsa,indexer --draft-tokens 2"
    track.us[stock] = 1.0
    done = wavefill(f"tune {options} --tp 1 --batch 1 --context-limit 64 --json")
    attention, indexer = json.loads(done.out)
    assert attention["file"].endswith(f"-{name}-4-heads.json"), done.err
    assert [entry.batch for entry in read_table(tmp_path / attention["file"]).entries] == [1, 2]
    assert [(plan["table"], plan["reason"]) for plan in planned(wavefill, options)] == [
        (attention["file"], f"no faster than {stock} when raced"),
        (indexer["file"], "faster than deepgemm when raced"),
    ]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--layer c4 --stock deepgemm", "--stock deepgemm runs none of these layers"),
        ("--layer indexer --stock flashmla", "--stock flashmla runs none of these layers"),
        ("--layer c4,indexer --stock deepgemm,tilelang", "--stock takes one of deepgemm"),
        ("--batch 2000 --draft-tokens 4", "--batch times --draft-tokens"),
        ("--model llama-3-8b --layer indexer", "--layer: llama-3-8b has no indexer"),
    ],
)
def test_a_bad_option_is_named(wavefill, options, named):
    done = wavefill(f"tune {options}")
    assert (done.status, done.out) == (2, "") and named in done.err
