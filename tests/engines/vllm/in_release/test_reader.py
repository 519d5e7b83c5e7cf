"""`wavefill check` reads a command with this release's own parser and config classes."""

import json

import pytest
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from sglang_wavefill.engines.vllm.harmless import HARMLESS_OPTIONS
from tests.deploy.asking import REMOTE, ask_in_this_process, assert_same_nargs, model_in, report_of

from .engine import FLAG, LLAMA

SHORT = LLAMA | {"max_position_embeddings": 4_096}
FP8 = SHORT | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
FUSED = "-cc.pass_config.fuse_attn_quant=true -ac.backend_per_kind.full_attention=TRITON_ATTN"
WINDOW = SHORT | {"sliding_window": 128}


def test_the_subprocess_reads_a_config_file_and_overrides(wavefill, tmp_path, monkeypatch):
    monkeypatch.chdir(model_in(tmp_path, SHORT))
    (tmp_path / "c.yaml").write_text(f"tensor-parallel-size: 2\nattention-backend: {FLAG[1]}\n")
    words = "vllm", "serve", ".", "--config", "c.yaml", "--hf-overrides.head_dim=64"
    found = report_of(wavefill, "--", *words)
    assert found["ok"] and found["flagged"], found["problems"]
    assert found["facts"]["attention"] == "2/1x64 on each rank"
    assert found["facts"]["read by"] == "vLLM's parser and config classes"


@pytest.mark.parametrize(
    ("config", "words", "verdict", "said"),
    [
        (WINDOW, "", "passes", "4/2x128 window 128 on"),
        (WINDOW, "--disable-sliding-window", "passes", "4/2x128 on"),
        (SHORT, "--max-model-len auto -sc.method ngram --spec-tokens 2", "passes", "verify 3"),
        (SHORT, FUSED, "passes", "4/2x128"),
        (FP8, FUSED, "cannot tell", "fuse_attn_quant sends"),
        (SHORT | REMOTE, "--trust-remote-code", "cannot tell", "attention layers of remote"),
        (SHORT, "--api-kye hunter2", "fails", "unrecognized arguments: --api-kye REDACTED"),
        (SHORT, "-ac.use_non_causal true", "fails", "not simply causal"),
        (SHORT, "--max-model-len 1M", "cannot tell", "could not read the model"),
        (SHORT, "--runner pooling", "cannot tell", "would not generate text"),
    ],
)
def test_a_verdict(wavefill, tmp_path, monkeypatch, config, words, verdict, said):
    ask_in_this_process(monkeypatch)
    command = "vllm", "serve", model_in(tmp_path, config), *FLAG, *words.split()
    found = report_of(wavefill, "--", *command)
    assert found["verdict"] == verdict and said in json.dumps(found), found["problems"]
    assert "hunter2" not in json.dumps(found) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "start", ["-m vllm.entrypoints.openai.api_server --model llama-3-8b", "only arguments"]
)
def test_other_ways_to_give_the_command(wavefill, monkeypatch, start):
    ask_in_this_process(monkeypatch)
    words = ["python3", *start.split()] if start[0] == "-" else []
    found = report_of(wavefill, "--model", "llama-3-8b", "--", *words, "-tp", 2)
    assert found["ok"] and found["facts"]["attention"] == "16/4x128 on each rank"
    assert found["facts"]["read by"] == "vLLM's parser"


def test_each_harmless_option_is_one_of_this_releases():
    serve = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    assert_same_nargs(HARMLESS_OPTIONS, serve._option_string_actions)
