import json

import pytest

from sglang_wavefill.bench.dense.results import load_dense_results
from sglang_wavefill.bench.results import load_results
from sglang_wavefill.bench.rivals import RIVALS
from sglang_wavefill.cli.main import main

pytestmark = pytest.mark.gpu


def test_bench_times_or_accounts_for_every_kernel(tmp_path, capsys):
    saved, chart = tmp_path / "results.json", tmp_path / "chart.png"
    options = f"--layer c4 --batch 2,64 --sweep --json --save {saved} --chart {chart}"
    assert main(["bench", *options.split()]) == 0
    results = load_results(saved)
    assert json.loads(capsys.readouterr().out) == results.model_dump(mode="json")
    small, large = results.rows
    assert 0 < large.us["read_floor"] < large.us["wavefill"] > small.us["wavefill"]
    assert {*large.us, *results.skipped} == {"wavefill", "read_floor", *RIVALS}
    assert {trial.nsplit for trial in large.sweep} == set(range(1, 21))
    assert chart.read_bytes().startswith(b"\x89PNG")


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
