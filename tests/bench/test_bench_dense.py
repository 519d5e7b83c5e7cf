"""All of `wavefill bench` on a dense model but the timing, which `tests/gpu` covers."""

import json
from pathlib import Path

import pytest

from sglang_wavefill.bench.dense import command as dense
from sglang_wavefill.bench.dense.mixes import parse_mix
from sglang_wavefill.cli.main import build_parser

from .test_bench import DATA
from .test_bench import FORMAT_1 as SPARSE_FORMAT_1

# Never regenerate this: users hold files like it.
FORMAT_1 = Path(__file__).with_name("bench_dense_format_1.json")


def test_format_1_opens_whole(wavefill, tmp_path):
    copy = tmp_path / "copy.json"
    done = wavefill("bench --json --load", FORMAT_1, "--save", copy)
    assert json.loads(done.out) == json.loads(copy.read_text()) == json.loads(FORMAT_1.read_text())


def test_the_report_is_against_the_fastest_baseline_on_each_mix(wavefill):
    assert "MLA 16, speed-up over the fastest stock: 0.997x (0.96 to 1.04)" in (
        wavefill("bench --load", FORMAT_1).out
    )


def test_a_baseline_that_some_rows_lack_is_named(wavefill, tmp_path):
    results, path = json.loads(FORMAT_1.read_text()), tmp_path / "partial.json"
    del results["rows"][0]["us"]["flashmla"]
    path.write_text(json.dumps(results))
    assert "1 of those rows lack flashmla" in wavefill("bench --load", path).out


def test_files_are_joined_into_one_chart_whose_names_stay_text(wavefill, tmp_path):
    results, path, chart = json.loads(FORMAT_1.read_text()), tmp_path / "a.json", tmp_path / "a.svg"
    results["rows"][0]["mix"] = r"$\nonsense$ <b>"
    path.write_text(json.dumps(results))
    other = DATA / "dense" / "tenfold-8-1.json"
    assert wavefill("bench --chart", chart, "--load", path, other).status == 0
    assert all(text in chart.read_text() for text in ("MLA 16", "8/1x128", "fa3", "nonsense"))
    assert "<b>" not in chart.read_text()


@pytest.mark.parametrize(
    ("other", "cause"),
    [(FORMAT_1, "repeats a shape and mix"), (SPARSE_FORMAT_1, "of sparse decode")],
)
def test_a_file_that_cannot_be_joined_is_named(other, cause, wavefill):
    done = wavefill("bench --load", FORMAT_1, other)
    assert (done.status, done.out) == (2, "") and cause in done.err and other.name in done.err


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("--mix 8X512,9+2x3", ["8x512", "9+2x3"]),
        ("--batch 1,4 --context 100", ["1x100", "4x100"]),
        ("--batch 1,4 --context 100 --longest 900", ["1x900", "900+3x100"]),
    ],
)
def test_options_become_mixes(options, names):
    args = build_parser().parse_args(["bench", *options.split()])
    assert [mix.name for mix in dense._mixes(args)] == names


def test_a_mix_may_begin_with_shared_prefixes():
    mix = parse_mix("7+3X5@2x100")
    assert (mix.lengths(), mix.groups, mix.shared) == ([107, 105, 105, 105], 2, 100)


def test_the_log_normal_mix_is_the_published_one():
    lengths = parse_mix("64xlognormal").lengths()
    assert (sum(lengths), max(lengths)) == (159_804, 32_768)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--model llama-3-8b --mix 8x", "'8x' is not a mix"),
        ("--model llama-3-8b --mix 0x8", "'0x8' is not a mix"),
        ("--model llama-3-8b --mix 8x8@", "does not end in shared prefixes"),
        ("--model llama-3-8b --mix 8x8@3x64", "do not form 3 equal groups"),
        ("--model llama-3-8b --mix 5000x8", "past 4096 requests"),
        ("--model llama-3-8b --mix 8x8 --batch 2", "--batch cannot go with --mix"),
        ("--model llama-3-8b --layer window", "has no window layers"),
        ("--model llama-3-8b --tp 3", "--tp 3"),
        ("--mix 8x8", "--mix is for dense models"),
        ("--page-size 64", "--page-size is for dense models"),
    ],
)
def test_bad_options_are_named_before_any_timing(options, named, wavefill):
    done = wavefill(f"bench {options}")
    assert (done.status, done.out) == (2, "") and named in done.err
