"""Beside an engine, `wavefill check` passes only a server that would start in its environment."""

import json
import sys
from pathlib import Path

import pytest
import torch

from sglang_wavefill.deploy import check as check_module

ARGUMENTS = "-m sglang.launch_server --model llama-3-8b --attention-backend wavefill"
OURS = Path(sys.executable).parent
UNIT = "[Service]\n"
LLAMA = {"model_type": "llama", "num_attention_heads": 32, "hidden_size": 4096}


@pytest.fixture
def check(wavefill, tmp_path, monkeypatch):
    """`ours/.venv` is this environment, and `other/.venv` has a link to the same Python."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(OURS))
    monkeypatch.delenv("UV_PROJECT_ENVIRONMENT", raising=False)
    monkeypatch.setattr(check_module, "installed_release", lambda _: "0.5.17")
    (tmp_path / "ours/deeper").mkdir(parents=True)
    (tmp_path / "ours/.venv").symlink_to(OURS.parent)
    (other := tmp_path / "other/.venv/bin").mkdir(parents=True)
    (other / "python3").symlink_to(sys.executable)
    (other / "activate").touch()
    (tmp_path / "uv").touch(0o755)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))

    def run(text, *more, model="HERE"):
        text = f"{text} {ARGUMENTS.replace('llama-3-8b', model)}\n"
        (tmp_path / "file").write_text(text.replace("HERE", str(tmp_path)))
        return json.loads(wavefill("check --json --gpu h100 --script file", *more).out)

    return run


@pytest.mark.parametrize(
    "text",
    [
        "python3",
        "ours/.venv/bin/python",
        "PATH=/nowhere:$PATH:$(hostname) python3",
        "export PATH=/usr/bin; . ours/.venv/bin/activate; python3",
        "cd ours/deeper; PATH=/usr/bin:HERE uv run python3",
        "PATH=/usr/bin:HERE uv run --project ours python3",
        f"{UNIT}User=root\nExecStart={OURS}/python3",
        f"{UNIT}User=54321\nExecStart={OURS}/python3",
        f"{UNIT}User=made-at-start\nDynamicUser=yes\nExecStart={OURS}/python3",
        f"{UNIT}Environment=PATH={OURS}\nExecStart=env python3",
    ],
)
def test_a_server_in_this_environment_passes(check, text):
    found = check(text)
    assert found["ok"] and found["facts"]["engine"] == "SGLang 0.5.17", found["problems"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("other/.venv/bin/python3", "other/.venv/bin/python3, which is not in"),
        (". other/.venv/bin/activate; python3", "other/.venv/bin/python3, which is not in"),
        ("cd other; uv run python3", "other/.venv/bin/python3, which is not in"),
        ("uv run --with sglang python3", "which `python3` it runs"),
        ("\nPATH=$(pyenv prefix)/bin:$PATH\npython3", "line 2 would say which `python3`"),
        ("PATH=/nowhere python3", "python3 is not on its PATH"),
        (f"{UNIT}ExecStart=HERE/venv/bin/python", "venv/bin/python is not on this machine"),
        (f"{UNIT}Environment=PATH={OURS}\nExecStart=python3", "bin/python3"),
        (f"{UNIT}User=no-such-user\nExecStart={OURS}/python3", "user, no-such-user, is not"),
        (f"{UNIT}Group=no-such-group\nExecStart={OURS}/python3", "group, no-such-group, is not"),
        (f"{UNIT}ExecStartPost=/no/wait\nExecStart={OURS}/python3", "/no/wait is not on"),
        (f"{UNIT}StandardError=file:/no/log\nExecStart={OURS}/python3", "/no is not on"),
        (f"[Unit]\nRequires=no.service\n{UNIT}ExecStart={OURS}/python3", "no.service, which the"),
        ("numactl -N 0 python3", "numactl is not on its PATH"),
    ],
)
def test_any_other_is_not_guessed_at(check, monkeypatch, text, said):
    found = check(text)
    assert found["verdict"] == "cannot tell" and said in found["problems"][0]
    assert check(text, "--what-if")["ok"]
    monkeypatch.setattr(check_module, "installed_release", lambda _: None)
    found = check(text)
    assert found["ok"] and said in str(found["warnings"])


def test_a_presets_short_name_is_not_taken_for_a_missing_folder(check):
    assert "llama-3-8b, was not found" in check("python3", model="llama-3-8b")["problems"][0]
    assert check("python3", "--what-if", model="llama-3-8b")["ok"]
    assert check("python3", model="deepseek-ai/DeepSeek-V4-Flash")["ok"]


def test_of_several_kinds_of_gpu_none_is_guessed(wavefill, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["T400", "H100"].__getitem__)
    done = wavefill(f"check --at-start -- {sys.executable} {ARGUMENTS}")
    assert done.status == 0 and "GPUs differ (H100, T400)" in done.err
