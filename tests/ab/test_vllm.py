"""`wavefill ab` with vLLM's commands, against the stand-in in vLLM's protocol."""

import shlex

import pytest

from sglang_wavefill.ab.setup import serve_command_of

from .servers import STAND_IN, stand_in

TRITON = "stock WAVEFILL_FLAGS=--attention-backend=TRITON_ATTN"


@pytest.fixture
def vllm(ab, tmp_path):
    program = tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\nshift 2\nexec {shlex.join(STAND_IN)} --vllm "$@"\n')
    program.chmod(0o755)
    return [program, "serve", "org/model", *ab.server()[len(STAND_IN) :]]


def test_each_arm_gets_its_backend_and_the_key_is_read(ab, vllm):
    command = ["env", "VLLM_API_KEY=hunter2", *vllm, "-ac.backend", "FLASHINFER"]
    assert ab.run("--rounds", 1, "--arm", TRITON, "--arm", "wavefill", "--", *command) == 0, (
        ab.stderr
    )
    assert [start["backend"] for start in ab.starts] == ["FLASHINFER", "TRITON_ATTN", "wavefill"]
    assert ["FLASHINFER" in start["words"] for start in ab.starts] == [True, False, False]
    assert {(run["vllm"], run["sglang"]) for run in ab.saved["runs"]} == {("0.26.0", None)}
    assert "org/model, vLLM 0.26.0" in ab.stdout and "prefix cache" not in ab.stdout
    assert "hunter2" not in (ab.out / "results.json").read_text()


@pytest.mark.full
def test_three_running_servers(ab):
    with stand_in("--vllm") as url:
        urls = [f"--url={url}/{each}" for each in ("stock/60", "stock/120", "wavefill/30")]
        arms = "--arm", TRITON, "--arm", "wavefill"
        assert ab.run(*urls, *arms, "--rounds", 1, "--requests", 1) == 0, ab.stderr
    _, triton, ours = ab.saved["summary"]["arms"]
    assert triton["name"] == "stock TRITON_ATTN" and ours["answers"]["verdict"] == "agree"
    assert triton["overall"]["ratio"] < 0.8 < 1.25 < ours["overall"]["ratio"]
    assert triton["rows"][0]["itl_p50_ms"] == pytest.approx(120, rel=0.2)


@pytest.mark.full
def test_a_dead_engine_is_reported_by_its_cause(ab, vllm):
    assert ab.run("--no-answers", "--", *vllm, "--fault", "crash") == 1
    assert "status 0 (RuntimeError); its log is" in ab.stderr and "foreground" not in ab.stderr


@pytest.mark.parametrize(
    ("typed", "stock", "ours"),
    [
        ("--attention_backend=Custom", "", ""),
        ("--attention-config.backend WAVEFILL -tp 2", "-tp 2", "-tp 2"),
        ("--attention-backend FLASH_ATTN", "--attention-backend FLASH_ATTN", ""),
        ('-ac {"backend":"wavefill","a":1}', '-ac {"a":1}', '-ac {"a":1}'),
    ],
)
def test_the_flag_is_taken_out_however_it_is_spelt(typed, stock, ours):
    head = ["vllm", "serve", "m"]
    serve_command = serve_command_of(command := head + typed.split())
    assert serve_command.url == "http://127.0.0.1:8000"
    assert serve_command.switched(command, [], ours=False) == (head + stock.split(), [])
    flags = ["--attention-backend", "wavefill"]
    assert serve_command.switched(command, [], ours=True) == (head + ours.split(), flags)
