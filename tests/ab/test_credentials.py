"""An A/B shows and saves only what is known to be harmless, and that is enough to be useful."""

import json
import shlex

import pytest

from sglang_wavefill.deploy.secrets import redacted
from tests.helpers import ROOT

from .servers import stand_in

RECORDED = [json.loads(f.read_text())["command"] for f in ROOT.glob("docs/ab/*/results.json")]


def shared(ab):
    return ab.stdout + ab.stderr + "".join(file.read_text() for file in ab.out.glob("*.*"))


@pytest.mark.parametrize("key", ["hunter2", "73519024", "HUNTER2QQ==", "ab/cd+hunter2"])
@pytest.mark.parametrize(
    "command",
    [
        "env ANY_NAME={} vllm serve m",
        "env 'HEADERS=Authorization=Bearer {}' 'PHRASE=two {}'",
        "vllm serve m --api-key first {} --new-option={} -p{}",
        "./serve.sh {}",
        "vllm serve m --api-key {}=x",
        "scripts/serve {}",
        "--model m {} --port 1 && login {}",
        "--model-path redis://me:{}@host/m --model https://host/m?sig={} --model s3://a/b#{}",
        "--model-path https://host/m?a=b@{} --tokenizer me:{}@host",
        "--url https://proxy/{} --status-url http://:{}@host",
        """--x-config '{{"a": [{{"b": "{}"}}], "{}": 1}}' --y '{{"a": "{}'""",
        "bash -c 'A={} vllm serve m --hf-token {}'",
        "--arm 'stock WAVEFILL_FLAGS=--api-key={} B={}'",
    ],
)
def test_a_key_is_hidden_wherever_it_stands(command, key):
    shown = " ".join(redacted(shlex.split(command.format(*[key] * 3))))
    assert key.rstrip("=")[-7:] not in shown


@pytest.mark.parametrize("key", ["--hunter2", "-Hu2", "-hunter2", "--hunter=2"])
def test_a_key_that_looks_like_an_option_is_hidden(key):
    shown = redacted(["--api-key", key, "--port", "8000", f"--hf-token={key}"])
    assert shown == ["--api-key", "REDACTED", "--port", "8000", "--hf-token=REDACTED"]


@pytest.mark.parametrize(
    "command",
    [
        *RECORDED,
        "env CUDA_VISIBLE_DEVICES=0,1 /opt/bin/vllm serve org/Model-8B -tp 2 -ac.backend=FLASH",
        "python3 -m sglang.launch_server --model-path s3://bucket/v4 --tp 8 --host 0.0.0.0",
        "ab --arm TARGET_CTAS=256 --arm 'stock OVERLAP=0' --prompts p.jsonl -- ./serve.sh",
        """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}' """,
        "--kv-cache-dtype fp8_e4m3 --context-length 32k --cuda-graph-bs 4 128 256",
    ],
)
def test_what_describes_a_server_is_shown(command):
    words = shlex.split(command.removeprefix("wavefill "))
    assert redacted(words) == words


def test_keys_reach_the_server_and_nothing_that_is_shared(ab, tmp_path):
    model = "redis://me:hunter2@models.invalid/llama"
    (script := tmp_path / "serve.sh").write_text(
        f'echo "$STORAGE"; exec {shlex.join(ab.server())} "$@"'
    )
    arms = (
        "--baseline",
        "STORAGE=hunter2a",
        "--arm",
        "STORAGE=hunter2b WAVEFILL_FLAGS=--ignored=hunter2",
    )
    command = "sh", script, "--model-path", model
    assert ab.run(*arms, "--url", f"127.0.0.1:{ab.port}", "--rounds", 1, "--", *command) == 0
    assert "hunter2" not in shared(ab) and "models.invalid/llama" in ab.stdout
    assert "--ignored=hunter2" in ab.starts[1]["words"]
    logs = sorted((ab.out / "logs").glob("round-*"))
    assert [log.read_text().split()[0] for log in logs] == ["hunter2a", "hunter2b"]
    assert not any("hunter2" in log.name for log in logs)


@pytest.mark.full
def test_arms_that_differ_only_in_a_hidden_value_are_both_gated(ab):
    arms = "--baseline", "NAME=first", "--arm", "NAME=second"
    assert ab.run(*arms, "--rounds", 1, "--", *ab.server()) == 0
    assert ab.run("--load", ab.out, "--gate") == 1
    assert "NAME=REDACTED-2 is not shown to reach" in ab.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    "fault", ["--fault crash", "--fault errors", "--refuse steps all", "--refuse status all"]
)
def test_a_servers_own_words_go_only_to_logs_that_others_cannot_read(ab, fault):
    (logs := ab.out / "logs").mkdir(parents=True)
    (logs / "round-1-stock.log").touch(0o644)
    ab.run("--rounds", 1, "--start-timeout", 10, "--", *ab.server(*fault.split()))
    assert "hunter2" not in shared(ab) and "logs/" in ab.stdout
    assert any("hunter2" in log.read_text() for log in logs.iterdir())
    assert not any(path.stat().st_mode & 0o077 for path in logs.iterdir())


def test_a_key_in_a_urls_path_is_not_shown(ab):
    with stand_in() as url:
        assert ab.run("--url", f"{url}/stock/1", "--url", f"{url}/hunter2") == 1
    assert f"{url}/REDACTED/server_info answered 404" in ab.stderr and "hunter2" not in shared(ab)
