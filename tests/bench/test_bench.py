"""All of `wavefill bench` but the timing, which `tests/gpu` covers."""

import json
from pathlib import Path

import pytest

from tests.helpers import ROOT, run_python

# Never regenerate this: users hold files like it.
FORMAT_1 = Path(__file__).with_name("bench_format_1.json")
DATA = ROOT / "docs" / "data"
SWEEPS = ROOT / "tests/planner/sweeps"


def edited(folder, **fields):
    path = folder / "edited.json"
    path.write_text(json.dumps(json.loads(FORMAT_1.read_text()) | fields))
    return path


def test_format_1_opens_whole(wavefill, tmp_path):
    copy = tmp_path / "copy.json"
    done = wavefill("bench --json --load", FORMAT_1, "--save", copy)
    assert json.loads(done.out) == json.loads(copy.read_text()) == json.loads(FORMAT_1.read_text())


def test_the_report_gives_rows_and_geometric_means(wavefill):
    done = wavefill("bench --load", FORMAT_1)
    assert "H100 80GB HBM3 (sm90, 132 SMs); wavefill 0.1.0" in done.out
    assert "--layer c128 --batch 64,136" in done.out
    (row,) = (line.split() for line in done.out.splitlines() if " 136 " in line and "ours" in line)
    assert row[-5:] == ["15.0", "37.2", "6.5", "2.48x", "ours"]
    assert "16 heads, speed-up over the fastest stock: 2.112x (1.80 to 2.48)" in done.out


def test_the_speed_up_is_over_the_fastest_baseline(wavefill, tmp_path):
    row = json.loads(FORMAT_1.read_text())["rows"][0]
    row["us"] = {"wavefill": 10, "flashmla": 30, "flashinfer": 5, "read_floor": 1}
    done = wavefill("bench --load", edited(tmp_path, rows=[row], skipped={"other": "no binary"}))
    assert "fastest stock: 0.500x" in done.out and "Skipped other: no binary" in done.out


def test_files_are_joined_into_one_chart(wavefill, tmp_path):
    chart = tmp_path / "chart.SVG"
    done = wavefill("bench --json --chart", chart, "--load", *SWEEPS.glob("headline-*.json"))
    assert len(json.loads(done.out)["rows"]) == 112
    for text in ("C4 layer, 8 heads", "C128 layer, 16 heads", "flashmla", "read floor"):
        assert text in chart.read_text()


def test_a_name_stays_text_in_the_chart(wavefill, tmp_path):
    chart = tmp_path / "chart.svg"
    path = edited(tmp_path, gpu=r"$\nonsense$ <b>")
    assert wavefill("bench --load", path, "--chart", chart).status == 0
    assert "nonsense" in chart.read_text() and "<b>" not in chart.read_text()


def test_a_file_saved_on_windows_gives_the_same_report(wavefill, tmp_path):
    path = tmp_path / "windows.json"
    path.write_text(FORMAT_1.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert wavefill("bench --load", path).out == wavefill("bench --load", FORMAT_1).out


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"format_version": 2}, "format_version"),
        ({"rows": []}, "lacks timings"),
        ({"gpu": "H200"}, "another GPU"),
        ({}, "repeats a layer"),
    ],
)
def test_a_file_that_cannot_be_joined_is_named(wavefill, tmp_path, fields, cause):
    path = edited(tmp_path, **fields)
    done = wavefill("bench --load", FORMAT_1, path)
    assert (done.status, done.out) == (2, "") and str(path) in done.err and cause in done.err


def test_other_contexts_are_not_joined_into_one_mean(wavefill):
    done = wavefill("bench --load", SWEEPS / "headline-c4.json", DATA / "one-1m.json")
    assert done.status == 2 and "one-1m.json has other contexts" in done.err


def test_a_truncated_file_is_named(wavefill, tmp_path):
    path = tmp_path / "cut.json"
    path.write_bytes(FORMAT_1.read_bytes()[:700])
    done = wavefill("bench --load", path)
    assert done.status == 2 and f"{path} is not a benchmark result" in done.err


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--batch 5000", "--batch"),
        ("--tp 3", "--tp 3"),
        ("--layer c8", "--layer"),
        ("--stock fa3", "--stock"),
        ("--context 9000 --longest 100", "--longest 100"),
        ("--context 9000 --context-limit 4096", "--context 9000"),
        ("--chart chart.txt", "chart.txt"),
        ("--save no/such/folder.json", "no/such/folder.json"),
        ("--load absent.json", "absent.json"),
        ("--load absent.json --json --tp=8 --sweep", "takes no --tp, --sweep"),
        ("--confine 48 --stock flashmla", "--stock"),
        ("--model llama-3-8b --confine 8", "--confine"),
        ("--context-lim 4096", "--context-lim"),
    ],
)
def test_bad_options_are_named_before_any_timing(wavefill, options, named):
    done = wavefill(f"bench {options}")
    assert (done.status, done.out) == (2, "") and named in done.err


@pytest.mark.full
def test_without_a_gpu_it_times_nothing():
    done = run_python(
        "-m", "sglang_wavefill", "bench", TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES=""
    )
    assert (done.returncode, done.stdout) == (1, "") and "timing needs a GPU" in done.stderr
