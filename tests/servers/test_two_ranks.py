"""The log-probability check, with each arm on two real ranks that share the card."""

import json

import pytest

from tests.helpers import ROOT, run_python

V4 = "--heads 64"
SERVERS = {
    "v4-tp": f"{V4} --ranks tp",
    "v4-dp": f"{V4} --ranks dp",
    "v4-tp-mtp": f"{V4} --ranks tp --speculate",
    # Every part is forced on here. Under data-parallel attention that misses the check.
    "v4-tp-block": f"{V4} --ranks tp",
    "v4-tp-mtp-block": f"{V4} --ranks tp --speculate",
    "llama-tp": "--model llama-3-8b --ranks tp",
    # SGLang's own Llama does not start with data-parallel attention.
    "v2-lite-dp": "--model deepseek-v2-lite --ranks dp",
}
# The ranks take turns on the card at every collective, so long prompts would take minutes.
CONTEXT = 640
MIN_STEPS = 200

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("server", SERVERS)
def test_answers_agree_unless_the_kernel_is_broken(server, tmp_path):
    saved, block = tmp_path / f"{server}.json", server.endswith("block")
    done = run_python(
        *(ROOT / "scripts/server_bench/logprobs.py", *SERVERS[server].split()),
        *("--context", CONTEXT, "--work", tmp_path, "--save", saved),
        SGLANG_WAVEFILL_FUSED_BLOCK="on" if block else None,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    record = json.loads(saved.read_text())
    arms = record["arms"]
    assert arms["wavefill"]["agrees"] and not arms["broken"]["agrees"]
    assert arms["wavefill"]["steps"] >= MIN_STEPS
    if block:
        assert sum(" rows: hyper_connection" in line for line in record["log"]) >= 2
