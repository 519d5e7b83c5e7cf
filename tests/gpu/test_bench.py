import json
from importlib.util import find_spec
from statistics import fmean

import pytest
import torch

from sglang_wavefill.bench.block.results import load_block_results
from sglang_wavefill.bench.dense.results import load_dense_results
from sglang_wavefill.bench.indexer.results import load_indexer_results
from sglang_wavefill.bench.sparse.baselines import BASELINES
from sglang_wavefill.bench.sparse.results import load_sparse_results
from sglang_wavefill.bench.timing import LAYERS, Timer
from sglang_wavefill.cli.main import main
from sglang_wavefill.tables.format import read_table
from tests.helpers import ON_SM90, run_python

pytestmark = [pytest.mark.gpu, pytest.mark.timing]


def test_bench_times_or_accounts_for_every_kernel(tmp_path, capsys):
    saved, chart = tmp_path / "results.json", tmp_path / "chart.png"
    options = f"--layer c4 --batch 2,64 --sweep --json --save {saved} --chart {chart}"
    assert main(["bench", *options.split()]) == 0
    results = load_sparse_results(saved)
    assert json.loads(capsys.readouterr().out) == results.model_dump(mode="json")
    small, large = results.rows
    assert 0 < large.us["read_floor"] < large.us["wavefill"] > small.us["wavefill"]
    by_default = BASELINES.keys() - {"vllm_v41"}
    assert {*large.us, *results.skipped} == {"wavefill", "read_floor", *by_default}
    assert {trial.split.brief for trial in large.sweep} >= {"uniform", "uniform+join", "balanced"}
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_the_timer_goes_on_after_a_call_that_cannot_be_captured():
    timer, values = Timer(), torch.ones(1 << 24, device="cuda")
    with pytest.raises(RuntimeError):
        timer.microseconds([lambda: values.sum().item()] * LAYERS)
    assert timer.microseconds([values.clone] * LAYERS) > 1
    torch.cuda.empty_cache()  # These two raise if torch believes that the capture goes on.
    torch.randn_like(values)


def test_a_fresh_process_times_as_it_does_later(tmp_path):
    files = [tmp_path / name for name in ("first.json", "second.json")]
    options = ["bench", "--layer", "indexer", "--context", "4096", "--batch", "1,2,4", "--save"]
    calls = "".join(f"assert not main({[*options, str(file)]});" for file in files)
    done = run_python("-c", f"from sglang_wavefill.cli.main import main; {calls}")
    assert done.returncode == 0, done.stderr
    for name in ("wavefill", "read_floor"):
        first, second = (fmean(r.us[name] for r in load_indexer_results(f).rows) for f in files)
        assert first == pytest.approx(second, abs=0.15)


def test_a_confined_kernel_has_fewer_sms(tmp_path):
    rows = []
    for sms in (8, 32):
        options = f"bench --layer c4 --batch 64 --confine {sms} --save {tmp_path}/results.json"
        assert run_python("-m", "sglang_wavefill", *options.split()).returncode == 0
        rows += load_sparse_results(tmp_path / "results.json").rows
    assert [row.sms for row in rows] == [8, 32]
    assert rows[0].us["wavefill"] > 2.5 * rows[1].us["wavefill"]


def test_what_tune_saves_is_what_then_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_TUNED_DIR", str(tmp_path))
    assert main(["tune", "--batch", "3,70"]) == 0
    (table,) = (each for each in map(read_table, tmp_path.iterdir()) if each.entries)
    saved = tmp_path / "results.txt"
    assert main(["bench", "--batch", "3,70", "--stock", "flashmla", "--save", str(saved)]) == 0
    ran = {
        (r.as_spec(), r.batch, r.variant, r.split)
        for r in load_sparse_results(saved).rows
        if r.tuned
    }
    assert len(ran) == 6 and ran == {(e.spec, e.batch, e.variant, e.cut) for e in table.entries}


@pytest.mark.parametrize("model", ["llama-3-8b", "deepseek-v2-lite"])
def test_dense_bench_times_or_accounts_for_every_kernel(model, tmp_path):
    saved = tmp_path / "results.json"
    stock = {"fa3", "flashinfer", "sglang_triton", "sglang_triton_cap64"}
    stock |= {"flashmla"} if "deepseek" in model else set()
    options = f"--model {model} --batch 1,16 --context 2048 --longest 4096 --sweep --save {saved}"
    assert main(["bench", *options.split()]) == 0
    results = load_dense_results(saved)
    small, large = results.rows
    assert (small.mix, large.mix) == ("1x4096", "4096+15x2048")
    assert 0 < large.us["read_floor"] < large.us["wavefill"] > small.us["wavefill"]
    assert {*large.us, *results.skipped} == {"wavefill", "read_floor", *stock}
    assert {*large.fixed_target_us} == {256, 512}


def test_block_bench_times_or_accounts_for_every_sequence(tmp_path):
    saved = tmp_path / "results.json"
    assert main(["bench", "--layer", "block", "--batch", "1,40", "--save", str(saved)]) == 0
    rows = {(row.piece, row.batch): row for row in load_block_results(saved).rows}
    assert len(rows) == 18
    for (piece, _), row in rows.items():
        fused = {"sglang_fused_mhc"} if piece in ("hyper_connection", "chain") else set()
        assert {*row.us, *(row.skipped or ())} == {"wavefill", "read_floor", "sglang", *fused}
    assert rows["chain", 1].us["wavefill"] > rows["wo_a", 1].us["wavefill"]
    # Where SGLang has its kernels, a skip would mean that we call one wrongly.
    if ON_SM90 and find_spec("sglang") and find_spec("deep_gemm"):
        assert not [row.skipped for row in rows.values() if row.skipped]
