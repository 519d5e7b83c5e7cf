"""The options and files of `wavefill ab`. tests/ab runs it against servers."""

import json
import re
from pathlib import Path

import pytest

from sglang_wavefill.ab import prompts
from sglang_wavefill.errors import BadInput
from tests.helpers import ROOT

# Never regenerate this: users hold files like it.
FORMAT_1 = Path(__file__).with_name("ab_format_1.json")
REPORTS = sorted((ROOT / "docs/ab").glob("*/results.json"))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "give a serve command"),
        ("--arm stock -- x", "every arm is stock"),
        ("--baseline wavefill -- x", "two arms are both `wavefill`"),
        ("--arm TARGET_CTA=256 -- x", "did you mean SGLANG_WAVEFILL_TARGET_CTAS"),
        ("--arm NSPLIT=0 -- x", "SGLANG_WAVEFILL_NSPLIT='0'"),
        ("--arm fast -- x", "arm 2, 'REDACTED': a word is not `stock`, `wavefill` or NAME=value"),
        ("--arm stock,NSPLIT=2 -- x", "a stock server does not read"),
        ("--arm A=1 -- env A=0 sglang serve m", "sets A, which would override arm `A=1`"),
        ("--arm WAVEFILL_FLAGS=-ac.backend=a -- vllm serve m", "only a stock arm can name a"),
        ("--url 127.0.0.1:1", "one --url for each arm, in this order: stock, wavefill"),
        ("--url ftp://x", "is not a URL"),
        ("--unit a -- x", "not both"),
        ("--unit a", "--unit needs the --url"),
        ("--unit ../a --url 127.0.0.1:1", "is not a unit's name"),
        ("--prompts unevn -- x", "is not even, uneven, shared or a file"),
        ("--prompt-tokens 9999999 -- x", "tokens in all"),
        ("--gate 5% -- x", "is not `faster` or a ratio"),
        ("--load README.md", "is not the results of `wavefill ab`"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(wavefill, tmp_path, words, said):
    done = wavefill(f"ab --out {tmp_path}/out {words}")
    assert done.status == 2 and said in done.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "words",
    ["--url http://me:hunter2@host", "--url http://:hunter2@host", "serve --api-key=hunter2"],
)
def test_a_refusal_does_not_repeat_a_key(wavefill, words):
    done = wavefill(f"ab {words}")
    assert done.status == 2 and "REDACTED" in done.err and "hunter2" not in done.err


@pytest.mark.parametrize("file", [FORMAT_1, *REPORTS], ids=lambda path: path.parent.name)
def test_saved_results_open_whole(wavefill, file):
    saved = json.loads(file.read_text())
    for run in saved["runs"]:  # Earlier files lack these keys.
        run.setdefault("vllm", None)
        run["agreement"].setdefault("cut_short", 0)
        (run["status"] or {}).setdefault("fused_block", {})
        (run["status"] or {}).setdefault("sharing", None)
        (run["status"] or {}).setdefault("stock_layers", {})
        (run["status"] or {}).setdefault("races", [])
        (run["status"] or {}).setdefault("steps", None)
    done = wavefill("ab --json --load", file)
    assert done.status == 0 and json.loads(done.out) == saved


def test_untested_answers_pass_the_gate_only_when_waived(wavefill):
    shown = wavefill("ab --load", FORMAT_1)
    assert shown.status == 0 and shown.out.endswith("but its answers are untested\n")
    gated = wavefill("ab --gate 0.5 --load", FORMAT_1)
    assert gated.status == 1 and "wavefill's answers are untested (--no-answers" in gated.err
    assert wavefill("ab --gate 0.5 --no-answers --load", FORMAT_1).status == 0


@pytest.mark.parametrize("options", ["", "--no-answers", "--gate 0.5 --no-answers"])
@pytest.mark.parametrize(("run", "arm"), [(0, "stock"), (1, "wavefill")])
def test_answers_that_differ_always_fail(wavefill, tmp_path, options, run, arm):
    saved = json.loads(FORMAT_1.read_text())
    saved["runs"][run]["agreement"]["broken_steps"] = 1
    (tmp_path / "results.json").write_text(json.dumps(saved))
    done = wavefill(f"ab {options} --load", tmp_path)
    assert done.status == 1 and f"{arm}'s answers differ" in done.err


@pytest.mark.parametrize("file", REPORTS, ids=lambda path: path.parent.name)
def test_the_published_reports_are_current(wavefill, tmp_path, file):
    assert wavefill(f"ab --out {tmp_path} --load", file).status == 0
    pages = [(folder / "report.html").read_text() for folder in (tmp_path, file.parent)]
    assert len({re.sub(r'base64,[^"]+', "", page) for page in pages}) == 1
    assert re.findall(r'(?:src|href)="(\w+)', pages[0]) == ["data"]


def test_an_arms_name_stays_text(wavefill, tmp_path):
    name = "<script>$_{</script>"
    results = FORMAT_1.read_text().replace(': "stock"', f': "{name}"')
    (tmp_path / "results.json").write_text(
        results.replace(f'"backend": "{name}"', '"backend": "stock"')
    )
    done = wavefill(f"ab --load {tmp_path} --out {tmp_path} --chart {tmp_path}/chart.png")
    assert done.status == 0 and name in done.out and (tmp_path / "chart.png").stat().st_size
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;$_{" in page


def test_a_saved_models_name_and_error_stay_text(wavefill, tmp_path):
    saved = json.loads(FORMAT_1.read_text())
    for run in saved["runs"]:
        run["model"] = "<b>model</b>"
        run["points"][0] |= {"errors": 1, "first_error": "out of <memory>"}
    (tmp_path / "results.json").write_text(json.dumps(saved))
    assert wavefill(f"ab --load {tmp_path} --out {tmp_path}").status == 0
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page and "<memory>" not in page
    assert "&lt;b&gt;model" in page and "&lt;memory&gt;" in page


def test_prompts_are_read_as_people_save_them(tmp_path):
    lines = [
        '\ufeff{"prompt": "a\u2028b", "id": 7}',
        "",
        '  {"Text ": "ü"} ',
        '"c"',
        '{"input_ids": [5, 6]}',
        '{"messages": [{"role": "system", "content": "d"}, {"role": "user", "Content": "e"}]}',
        "never read",
    ]
    (file := tmp_path / "p.jsonl").write_bytes("\r\n".join(lines).encode())
    assert prompts.read_prompts(file, 5) == ["a\u2028b", "ü", "c", [5, 6], "d\ne"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"\n\n", "holds no prompts"),
        (b'"a"\n\nhello', "line 3 is not JSON"),
        (b'[\n{"prompt": "a"}]', "one prompt on each line"),
        (b'{"question": "a"}', 'line 1 has no "prompt"'),
        (b'{"input_ids": [1.5]}', 'line 1 has no "prompt"'),
        ('"a"'.encode("utf-16"), "is not UTF-8"),
        (b'"' + b"a" * 100, "line 1 is longer than 80"),
    ],
)
def test_a_bad_prompts_file_names_the_line(tmp_path, monkeypatch, content, said):
    monkeypatch.setattr(prompts, "MAX_LINE_CHARACTERS", 80)
    (file := tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(BadInput, match=said):
        prompts.read_prompts(file, 9)
