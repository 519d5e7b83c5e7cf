"""`wavefill check` reads a command with this release's own parser and config classes."""

import argparse
import json

import pytest
import sglang
from sglang.srt.server_args import ServerArgs

from sglang_wavefill.engines.sglang.harmless import HARMLESS_OPTIONS
from tests.deploy.asking import REMOTE, ask_a_subprocess, assert_same_nargs, model_in, report_of

FLAG = "--attention-backend", "wavefill"
LLAMA = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 4_096,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 4_096,
}  # fmt: skip
GEMMA3 = {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text"}


def test_the_subprocess_reads_a_config_file_and_overrides(wavefill, tmp_path, monkeypatch):
    ask_a_subprocess(monkeypatch)
    monkeypatch.chdir(model_in(tmp_path, LLAMA))
    (tmp_path / "sglang.py").write_text("raise SystemExit('a file of the user was imported')")
    (tmp_path / "c.yaml").write_text("tp-size: 2\nattention-backend: wavefill\n")
    overrides = "--json-model-override-args", '{"num_key_value_heads": 4}'
    words = "sglang", "serve", ".", "--config", "c.yaml", *overrides
    found = report_of(wavefill, "--at-start", "--", *words)
    assert found["ok"] and found["flagged"], found["problems"]
    assert found["facts"]["attention"] == "16/2x128 on each rank"
    assert found["facts"]["read by"] == "SGLang's parser and config classes"


@pytest.mark.parametrize(
    ("config", "words", "verdict", "said"),
    [
        (GEMMA3, "", "passes", "8/4x256 and 8/4x256 window 4096"),
        (LLAMA, "--gc-warning-threshold-secs 1", "passes", "32/8x128"),
        (LLAMA | REMOTE, "--trust-remote-code", "cannot tell", "attention layers of remote"),
        (LLAMA, "--api-kye hunter2", "fails", "unrecognized arguments: --api-kye REDACTED"),
        (LLAMA, "--kv-cache-dtype fp7", "fails", "invalid choice"),
        (LLAMA, "--context-length 1M", "cannot tell", "could not read the model"),
        (LLAMA, "--is-embedding", "cannot tell", "would not generate text"),
        (LLAMA, '--json-model-override-args {"attn_temperature_len":8}', "fails", "temperature"),
        (LLAMA | {"architectures": ["NewForCausalLM"]}, "", "cannot tell", "NewForCausalLM"),
    ],
)
def test_a_verdict(wavefill, tmp_path, config, words, verdict, said):
    command = "sglang", "serve", model_in(tmp_path, config), *FLAG, *words.split()
    found = report_of(wavefill, "--", *command)
    assert found["verdict"] == verdict and said in json.dumps(found), found["problems"]
    assert "hunter2" not in json.dumps(found) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("words", ["--cuda-graph-max-bs 8", "--dp 2 --enable-dp-attention"])
def test_a_removed_option_stops_the_start_only_where_it_is_gone(wavefill, words):
    command = f"python3 -m sglang.launch_server --model deepseek-v4-flash --tp 4 {words}"
    done = wavefill(f"check --gpu h100 --at-start -- {command}", *FLAG)
    gone = sglang.__version__.startswith("1.") or (
        "graph" in words and "--cuda-graph-max-bs" not in options()
    )
    assert (done.status, "SGLang refuses" in done.err) == (gone, gone), done.err


def options():
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    return parser._option_string_actions


def test_each_harmless_option_is_one_of_this_releases():
    assert_same_nargs(HARMLESS_OPTIONS, options())
