"""Several samples from each long prompt, as a trainer draws them, scored again in float32."""

import json
import os
import random
import statistics
import sys
import time
import urllib.request
from contextlib import ExitStack
from pydoc_data.topics import topics

import pytest
import torch

from sglang_wavefill.status import SHARING_REPORT_S
from tests.helpers import ROOT

from .test_trained_weights import MODEL

PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS = 6, 6_000, 8, 96
MAX_OF_STOCKS_GAP, START_S = 1.25, 400
# Neither backend needs nvcc. Only the cache's size is set besides, so that all arms fit the card.
SERVE = [
    *(sys.executable, "-m", "sglang.launch_server", "--model-path", MODEL),
    *("--attention-backend", "triton", "--sampling-backend", "pytorch"),
    *("--max-total-tokens", "60000", "--mem-fraction-static", "0.95"),
    *("--cuda-graph-bs-decode", "8", "16", "32", "48", "--disable-prefill-cuda-graph"),
]
OURS = ["--decode-attention-backend", "wavefill"]
ARMS = {"stock": ([], ""), "wavefill": (OURS, ""), "broken": (OURS, "break")}
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def ask(port, path, body=None):
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)
    with HTTP.open(request, timeout=START_S) as reply:
        return json.load(reply)


def sample(port, prompts, tokens=NEW_TOKENS):
    """Return each sample's tokens with their log-probabilities, prompt after prompt."""
    sampling = {"n": SAMPLES, "temperature": 1, "max_new_tokens": tokens, "ignore_eos": True}
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
    return [each["meta_info"]["output_token_logprobs"] for each in ask(port, "generate", body)]


@torch.no_grad()
def mean_gap(model, prompts, samples):
    gaps = []
    for index, steps in enumerate(samples):
        served, tokens, _ = zip(*steps, strict=True)
        ids = torch.tensor([[*prompts[index // SAMPLES], *tokens]], device="cuda")
        logits = model(ids[:, :-1], logits_to_keep=len(tokens)).logits[0]
        exact = logits.log_softmax(1).gather(1, ids[0, -len(tokens) :, None])[:, 0].tolist()
        gaps += [abs(a - b) for a, b in zip(served[1:], exact[1:], strict=True)]
    return statistics.fmean(gaps)


def test_samples_are_as_near_to_float32_as_stocks(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.syspath_prepend(ROOT / "scripts/server_bench")
    from dummy_model import write_shim
    from processes import kill_group, start_group
    from server import free_port

    write_shim(tmp_path)
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    ports = {arm: free_port() for arm in ARMS}
    with ExitStack() as stack:
        for arm, (flags, shim) in ARMS.items():
            variables = {"PYTHONPATH": path, "BENCH_SHIM": shim, "SGLANG_WAVEFILL_STRICT": "1"}
            command = [*SERVE, *flags, "--port", str(ports[arm])]
            stack.callback(kill_group, start_group(command, tmp_path / arm, os.environ | variables))
        tokenizer, texts = AutoTokenizer.from_pretrained(MODEL), sorted(topics.values())
        essays = ("\n".join(random.Random(seed).sample(texts, 30)) for seed in range(PROMPTS))
        prompts = [tokenizer.encode(essay)[:PROMPT_TOKENS] for essay in essays]
        deadline = time.monotonic() + START_S
        for log in (tmp_path / arm for arm in ARMS):
            while "fired up" not in (text := log.read_text(errors="replace")):
                assert time.monotonic() < deadline and "hit an exception" not in text, text
                time.sleep(1)

        samples = {arm: sample(port, prompts) for arm, port in ports.items()}
        time.sleep(SHARING_REPORT_S)
        sample(ports["wavefill"], [prompts[0][:8]], tokens=4)
        (state,) = ask(ports["wavefill"], "server_info")["internal_states"]
        sharing = state["wavefill"]["ranks"][0]["sharing"]

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).cuda()
    gaps = {arm: mean_gap(model, prompts, each) for arm, each in samples.items()}
    print(gaps, sharing)
    assert sharing["reads_saved"] > sharing["keys_listed"] / 2
    assert len({tuple(token for _, token, _ in each) for each in samples["wavefill"]}) > PROMPTS
    assert gaps["wavefill"] <= MAX_OF_STOCKS_GAP * gaps["stock"] < gaps["broken"]
