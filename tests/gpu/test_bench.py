import json

import pytest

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
