"""A trained model, real text and the engine's default graphs, through `wavefill ab`."""

import json
import os
import sys
from pydoc_data.topics import topics

import pytest

from tests.helpers import ROOT, run_python

from .conftest import ENGINES

MODEL = os.environ.get("TRAINED_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPTS, LONGEST = 32, 4_000
# Only the cache's size is set, so that other servers fit on the card.
SERVE = {
    "sglang": [
        *(sys.executable, "-m", "sglang.launch_server", "--model-path", MODEL),
        *("--max-total-tokens", 80_000, "--mem-fraction-static", 0.95),
    ],
    "vllm": [
        *("vllm", "serve", MODEL),
        *("--kv-cache-memory-bytes", 2 << 30, "--gpu-memory-utilization", 0.05),
    ],
}

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("engine", ENGINES)
def test_answers_agree_unless_the_kernel_is_broken(engine, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/server_bench")
    from dummy_model import write_shim
    from server import free_port

    write_shim(tmp_path)
    # The start of each of Python's help topics: English with some code, of many lengths.
    texts = [text[:LONGEST] for _, text in sorted(topics.items())][:PROMPTS]
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps(text) + "\n" for text in texts))

    done = run_python(
        *("-m", "sglang_wavefill", "ab", "--out", tmp_path / "ab", "--rounds", 1),
        *("--arm", "wavefill", "--arm", "wavefill BENCH_SHIM=break", "--prompts", prompts),
        *("--concurrency", PROMPTS, "--requests", 1, "--tokens", 32),
        *("--", *SERVE[engine], "--port", free_port()),
        path=[tmp_path], SGLANG_WAVEFILL_STRICT=1,
    )  # fmt: skip
    print(done.stdout, done.stderr)
    results = json.loads((tmp_path / "ab/results.json").read_text())
    verdicts = [arm["answers"]["verdict"] for arm in results["summary"]["arms"]]
    assert (results["stopped"], verdicts) == (None, ["agree", "agree", "differ"])
    assert done.returncode == 1
