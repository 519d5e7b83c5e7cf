"""`wavefill ab --unit` puts the unit back, however it ends."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from .servers import is_listening, wait_for

pytestmark = pytest.mark.full

AS_FOUND = {"WAVEFILL_FLAGS": "--attention-backend wavefill", "SGLANG_WAVEFILL_TARGET_CTAS": "128"}


@pytest.fixture
def unit(ab, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(__file__).with_name("stand_ins")), prepend=os.pathsep)

    def install(*flags, running=True, text="[Service]"):
        (file := tmp_path / "sglang.service").write_text(text)
        record = {"command": ab.server(*flags), "variables": AS_FOUND, "file": str(file)}
        (tmp_path / "unit.json").write_text(json.dumps(record))
        if running:
            subprocess.run(["systemctl", "--user", "restart", "sglang.service"], check=True)
            wait_for(lambda: is_listening(ab.port))
        return ["--unit", "sglang", "--user", "--url", f"127.0.0.1:{ab.port}", "--rounds", 1]

    return install


def assert_put_back(ab, tmp_path, starts):
    wait_for(lambda: len(ab.starts) == starts)
    assert (ab.starts[-1]["ours"], ab.starts[-1]["target"]) == (True, "128")
    assert ab.survivors == ab.starts[-1]["pids"]
    assert not list((tmp_path / "systemd/user").iterdir())


def test_it_switches_arms_and_puts_the_unit_back(ab, unit, tmp_path):
    assert ab.run(*unit(), "--arm", "TARGET_CTAS=512 NOTE='a \"b\" c'") == 0, ab.stderr
    assert_put_back(ab, tmp_path, starts=4)
    assert [(each["ours"], each["target"]) for each in ab.starts[1:3]] == [
        (False, "128"),
        (True, "512"),
    ]


def test_a_unit_that_was_stopped_is_left_stopped(ab, unit):
    assert ab.run(*unit(running=False)) == 0, ab.stderr
    assert len(ab.starts) == 2 and not ab.survivors


@pytest.mark.parametrize(
    ("start", "options"),
    [("/opt/bin/vllm serve m $WAVEFILL_FLAGS", []), ("/missing/serve.sh", ["--engine", "vLLM"])],
)
def test_a_vllm_unit_gets_vllms_flag(ab, unit, start, options):
    words = unit("--vllm", running=False, text=f"[Service]\nExecStart={start}\n")
    assert ab.run(*words, *options, "--no-answers") == 0, ab.stderr
    assert [start["backend"] for start in ab.starts] == ["", "wavefill"]


def test_it_is_put_back_after_a_crash(ab, unit, tmp_path):
    assert ab.run(*unit("--fault", "crash")) == 1
    assert "sglang.service is failed (exit-code): see `journalctl --user -u" in ab.stderr
    assert_put_back(ab, tmp_path, starts=4)


def test_it_is_put_back_after_ctrl_c_twice(ab, unit, tmp_path):
    running = ab.start(*unit("--fault", "hang"))
    wait_for(lambda: len(ab.starts) == 3)
    running.send_signal(signal.SIGINT)
    wait_for(lambda: not ab.survivors or len(ab.starts) == 4)
    running.send_signal(signal.SIGINT)
    assert ab.finish(running) == 130
    assert_put_back(ab, tmp_path, starts=4)


@pytest.mark.parametrize("was_running", [True, False])
def test_it_is_put_back_after_kill_9(ab, unit, tmp_path, was_running):
    running = ab.start(*unit("--fault", "hang", running=was_running), "--arm", "KEY=hunter2")
    wait_for(lambda: len(ab.starts) == 2 + was_running)
    variables = tmp_path / "systemd/user/sglang.service.d/zz-wavefill-ab.env"
    assert 'KEY="hunter2"' in variables.read_text() and variables.stat().st_mode & 0o077 == 0
    running.kill()
    ab.finish(running)
    if was_running:
        assert_put_back(ab, tmp_path, starts=4)
    else:
        wait_for(lambda: not ab.survivors)
        assert not variables.parent.exists()


def test_it_touches_neither_an_unknown_unit_nor_one_that_another_ab_has(ab, unit, tmp_path):
    words = unit()
    assert ab.run(*words, "--unit", "slang") == 2 and "not-found" in ab.stderr
    drop_in = tmp_path / "systemd/user/sglang.service.d/zz-wavefill-ab.conf"
    drop_in.parent.mkdir(parents=True)
    drop_in.touch()
    assert ab.run(*words) == 1 and "another A/B has this unit" in ab.stderr
    assert drop_in.exists() and len(ab.starts) == len(ab.survivors) == 1
