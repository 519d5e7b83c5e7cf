"""`wavefill check` and the A/B's client, against the Rust front end in vLLM's wheel."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sglang_wavefill.ab.arms import parse_arm
from sglang_wavefill.cli.main import main
from sglang_wavefill.deploy.client import Client, open_session
from sglang_wavefill.errors import Failed
from tests.ab.servers import free_port, wait_for
from tests.helpers import ROOT

from . import engine

THEIR_WORKER = f"{__package__}.modelless_server.Worker"
USUAL = (
    "--host 127.0.0.1 --enforce-eager --no-async-scheduling --no-enable-prefix-caching "
    "--max-model-len 64 --distributed-executor-backend uni --disable-log-stats"
)


@contextmanager
def serving(folder, *flags, **variables):
    (folder / "config.json").write_text(json.dumps(engine.LLAMA))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')

    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", f"{__package__}.modelless_server", "serve", folder]
    command += ["--port", str(port), *USUAL.split(), *flags]
    variables.setdefault("VLLM_USE_RUST_FRONTEND", "1")
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    variables |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"SGLANG_WAVEFILL_ROUTE": "ours"}  # The tests' small card has not been raced.

    def is_ready():
        assert server.poll() is None
        with suppress(OSError):
            return build_opener(ProxyHandler({})).open(f"{url}/health", timeout=5).status == 200

    environment = os.environ | variables
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as server:
        try:
            wait_for(is_ready, seconds=600)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def ask(url):
    async def questions():
        async with open_session(60) as session:
            client = Client(session, url)
            info = await client.server_info()
            assert (await client.stream([5, 6], 3)).usage["completion_tokens"] == 3
            return info

    return asyncio.run(questions())


def test_each_replica_of_a_flagged_server_reports(tmp_path, capsys):
    with serving(tmp_path, "--attention-backend", "wavefill", "-dp", "2") as url:
        assert main(["check", "--allow-idle", "--url", url]) == 0
        info = ask(url)
    assert "wavefill is active on all 2 rank(s)" in capsys.readouterr().out
    parse_arm("wavefill").check_server(info, decoded=False)
    with pytest.raises(Failed, match="should be stock"):
        parse_arm("stock").check_server(info, decoded=False)


def test_a_flagged_server_that_kept_stock_says_why(tmp_path):
    with serving(tmp_path, "--attention-backend", "wavefill", "--worker-cls", THEIR_WORKER) as url:
        assert ask(url).problem.startswith(f"rank 0 is stock: vLLM's worker is {THEIR_WORKER}")


def test_a_stock_server_is_stock(tmp_path):
    with serving(tmp_path) as url:
        parse_arm("stock").check_server(ask(url), decoded=True)


def test_the_python_front_end_has_gauges_that_count_the_schedulers_steps(tmp_path):
    labels = 'rank="0",reason="other",replica="0",route="stock"'  # These steps attend nothing.
    counted = f"vllm:wavefill_decode_tokens{{{labels}}} 2.0".encode()
    with serving(tmp_path, *engine.FLAG, VLLM_USE_RUST_FRONTEND="0") as url:
        ask(url)  # Of its three tokens, the prefill gives the first.
        wait_for(lambda: counted in build_opener(ProxyHandler({})).open(f"{url}/metrics").read())
