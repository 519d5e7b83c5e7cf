"""`wavefill bench` on DSA, the indexer and verify, with the real kernels and a test's stopwatch."""

import json
import sys
from pathlib import Path

import pytest
import torch

from sglang_wavefill.bench.indexer import measure
from sglang_wavefill.bench.indexer.measure import top_k_gap
from sglang_wavefill.bench.sparse import baselines
from sglang_wavefill.ops.dense.decoder import DenseDecoder
from sglang_wavefill.ops.indexer import scorer
from sglang_wavefill.ops.indexer.config import KernelConfig

from .stand_ins import new_track

# Never regenerate this: users hold files like it.
INDEXER_FORMAT_1 = Path(__file__).with_name("bench_indexer_format_1.json")
INDEXER = "--layer indexer --context-limit 4096"
DSA = "--model glm-5 --tp 8 --context 20"


@pytest.fixture
def track(monkeypatch):
    return new_track(monkeypatch)


@pytest.fixture
def bench(wavefill, track, tmp_path):
    """Also draws the chart, and requires that the saved file gives the same report."""

    def run(options, status=0):
        saved, chart = tmp_path / "results.json", tmp_path / "chart.svg"
        done = wavefill(f"bench {options} --save", saved)
        assert done.status == status, done.err
        assert wavefill("bench --chart", chart, "--load", saved).out == done.out
        done.rows, done.chart = json.loads(saved.read_text())["rows"], chart.read_text()
        return done

    return run


@pytest.mark.full
def test_the_indexer_meets_both_baselines_at_each_context(bench, track):
    track.us = {"deepgemm": 12.0, "tilelang": 30.0}
    done = bench(f"{INDEXER} --batch 2 --context 128,2400 --uneven")
    assert [(row["context"], row["uneven"]) for row in done.rows] == [
        (128, False), (128, True), (2400, False), (2400, True),
    ]  # fmt: skip
    assert done.rows[2]["keys"] == 1_200 and 600 < done.rows[3]["keys"] < 900
    for row in done.rows:
        assert row["us"].keys() == {"wavefill", "deepgemm", "tilelang", "read_floor"}
        assert row["top_k"] == 512 and row["top_k_gap"].keys() == row["relative_error"].keys()
    case = "2400 tokens, uneven, V4 64-head indexer"
    for line in ("speed-up over deepgemm: 1.200x", "speed-up over tilelang: 3.000x"):
        assert f"{case}, {line}" in done.out
    assert "ties aside, in 4 of 4 rows" in done.out and "tilelang" in done.chart


def test_a_dsa_indexer_verifies_on_one_key_to_a_token(bench):
    (row,) = bench(f"{INDEXER} --model glm-5 --batch 2 --context 100 --draft-tokens 3").rows
    assert (row["layer"], row["keys"]) == ({"heads": 32, "tokens": 3, "ratio": 1}, 200)
    assert "skipped" not in row and row["top_k"] == 2_048


def test_another_top_k_shows_even_where_the_error_is_small(bench, monkeypatch):
    real_launch = scorer.launch_indexer

    def launch(params, out, plan, use_gluon, **_):
        real_launch(params, out, plan, use_gluon)
        logits = out[0, :600]
        logits[logits.argsort(descending=True)[512]] += 0.1 * logits.square().mean().sqrt()

    monkeypatch.setattr(scorer, "launch_indexer", launch)
    done = bench(f"{INDEXER} --batch 1 --context 2400")
    assert "DIFFERS" in done.out and "ties aside, in 0 of 1 rows" in done.out
    assert done.rows[0]["top_k_gap"]["deepgemm"] == 0


def test_a_lost_key_counts_though_a_tie_takes_its_place():
    reference = torch.tensor([3.0, 0.0, 0.0, 0.0])
    assert top_k_gap(torch.tensor([-1.0, 2.0, 1.0, 0.0]), reference, 2) == 2


@pytest.mark.full
def test_a_sweep_times_each_tiling_and_names_one_that_fails(bench, track, monkeypatch):
    good, broken = [KernelConfig(64, 4, 1), KernelConfig(128, 8, 1)], KernelConfig(100, 4, 1)
    monkeypatch.setattr(measure, "candidate_configs", lambda *_: [broken, *good])
    track.ours = lambda config: config.key_block / 8 if config else 1.0
    done = bench(f"{INDEXER} --batch 1 --context 800 --sweep")
    assert done.rows[0]["sweep"] == [{"tiling": vars(t), "us": t.key_block / 8} for t in good]
    assert f"{good[1]}, time over the sweep's best: 2.000x" in done.out
    assert f"Skipped {broken}: " in done.out


def test_a_missing_or_wrong_baseline_is_named_in_its_row(bench, track, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    track.spoil["tilelang"] = lambda logits: -logits if len(logits) == 2 else logits
    done = bench(f"{INDEXER} --batch 2,1 --context 256")
    first, second = (row["skipped"] for row in done.rows)
    assert "it is wrong by 2" in first["tilelang"] and "ModuleNotFoundError" in first["deepgemm"]
    assert first["tilelang"].endswith(" on the 64-head indexer at batch 2, up to 256 tokens")
    assert [*second] == ["deepgemm"] and "1 of those rows lack tilelang" in done.out


def test_a_baseline_that_breaks_the_gpu_leaves_the_finished_rows(bench, track, monkeypatch):
    def fault(*_, **__):
        raise RuntimeError("an illegal memory access")

    def spoil(logits):
        if len(logits) == 2:
            monkeypatch.setattr(torch, "zeros", fault)
            fault()
        return logits

    track.spoil["deepgemm"] = spoil
    done = bench(f"{INDEXER} --batch 1,2,3 --context 256", status=1)
    assert [row["batch"] for row in done.rows] == [1]
    assert "deepgemm left the GPU unusable: RuntimeError: an illegal" in done.err


def test_each_row_is_on_disk_before_the_next_is_timed(wavefill, track, tmp_path):
    saved, seen = tmp_path / "results.json", {}

    def look(logits):
        seen[len(logits)] = saved.exists() and len(json.loads(saved.read_text())["rows"])
        return logits

    track.spoil["deepgemm"] = look
    wavefill(f"bench {INDEXER} --batch 1,2,3 --context 256 --save", saved)
    assert seen == {1: False, 2: 1, 3: 2}


@pytest.mark.parametrize(
    ("dtype", "layout", "timed", "form"),
    [("fp8", "dsa", {"flashmla"}, "FP8"), ("auto", "dsa_bf16", {"fa3", "flashmla"}, "bf16")],
)
def test_dsa_meets_the_baselines_that_read_its_rows(bench, dtype, layout, timed, form):
    done = bench(f"{DSA} --batch 2 --kv-cache-dtype {dtype}")
    (row,) = done.rows
    assert (row["layer"], row["layout"], row["heads"], row["capacity"]) == ("dsa", layout, 8, 2048)
    assert row["us"].keys() == {"wavefill", "read_floor", *timed}
    assert f"8 heads, {form}, speed-up over flashmla: 2.000x" in done.out
    assert f"DSA layer, {form}, 8 heads" in done.chart


@pytest.mark.parametrize(
    "options", [f"{DSA} --kv-cache-dtype fp8", "--tp 8 --layer c4 --context 20"]
)
def test_a_sparse_verify_has_a_row_of_lists_for_each_token(bench, options, monkeypatch):
    problems = []
    for table in (baselines.BASELINES, baselines.DSA_BASELINES):
        monkeypatch.setitem(table, "flashmla", problems.append)
    done = bench(f"{options} --batch 2 --draft-tokens 2 --stock flashmla")
    assert (done.rows[0]["batch"], done.rows[0]["tokens"]) == (2, 2) and "verify 2" in done.chart
    q, lists = problems[0].q, problems[0].caches[-1].indices
    assert len(q) == 4 and not q[0].equal(q[1])
    assert lists[0].equal(lists[1]) and not lists[1].equal(lists[2])


@pytest.mark.full(sample=1)
@pytest.mark.parametrize("model", ["llama-3-8b --tp 8", "deepseek-v2-lite --tp 8"])
def test_a_dense_verify_is_set_beside_a_step_of_one_token(bench, track, model, monkeypatch):
    real_run = DenseDecoder.run

    def run(self, meta, **arguments):
        track.last = meta.plan.spec
        return real_run(self, meta, **arguments)

    monkeypatch.setattr(DenseDecoder, "run", run)
    track.ours = lambda spec: 7.0 + spec.tokens if spec else 1.0
    done = bench(f"--model {model} --mix 2x40 --draft-tokens 3 --stock sglang_triton")
    row = done.rows[0]
    assert (row["layer"]["tokens"], row["us"]["wavefill"], row["one_token_us"]) == (3, 10, 8)
    assert "verify 3, time over our one-token step: 1.250x" in done.out
    assert "No module named" in row["skipped"]["sglang_triton"]


def test_the_indexers_format_1_opens_whole(wavefill):
    done = wavefill("bench --json --load", INDEXER_FORMAT_1)
    assert json.loads(done.out) == json.loads(INDEXER_FORMAT_1.read_text())
    twice = wavefill("bench --load", INDEXER_FORMAT_1, INDEXER_FORMAT_1)
    assert twice.status == 2 and "repeats a context and batch" in twice.err


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--layer indexer,c4", "no other layer"),
        ("--layer indexer --tp 4", "--tp does not apply"),
        ("--layer indexer --stock flashmla", "--stock flashmla has no kernel for the indexer"),
        ("--layer indexer --model deepseek-v3.2 --context 4096,262144", "the limit, 163840"),
        ("--layer indexer --model llama-3-8b", "has no indexer layers"),
        ("--context 4096,8192", "--context takes a list only"),
        ("--uneven", "--uneven is for --layer indexer"),
        ("--draft-tokens 17", "--draft-tokens"),
        ("--model glm-5 --layer c4", "has no c4 layers"),
        ("--model glm-5 --stock sglang_triton", "--stock sglang_triton"),
        ("--model glm-5 --kv-cache-dtype fp8_e5m2", "fp8_e5m2"),
        ("--model llama-3-8b --stock deepgemm", "--stock deepgemm"),
    ],
)
def test_bad_options_are_named_before_any_timing(wavefill, options, named):
    done = wavefill(f"bench {options}")
    assert (done.status, done.out) == (2, "") and named in done.err
