"""A local SGLang server on a V4-Flash-shaped model with dummy weights."""

import argparse
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
TIMEOUT_S = 400


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--heads", type=int, choices=(16, 64), required=True)
    parser.add_argument("--context-limit", type=int, default=4_096)
    parser.add_argument("--work", type=Path, required=True, help="a folder for models and logs")
    parser.add_argument("--save", type=Path, required=True)
    return parser.parse_args()


def prompts(count: int, tokens: int) -> list[list[int]]:
    generator = random.Random(0)
    return [generator.choices(range(10, 30_000), k=tokens) for _ in range(count)]


def provenance() -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    packages = ("sglang-wavefill", "sglang", "torch", "triton")
    return {
        "format_version": 1,
        "gpu": subprocess.check_output(query, text=True).strip(),
        "versions": {name: metadata.version(name) for name in packages},
    }


class Server:
    """Starts on construction, so that several can load at once. Stops as its `with` block ends."""

    def __init__(
        self, folder: Path, *, backend: str, heads: int, layers: int, batches: Sequence[int],
        tokens: int, context_limit: int, shim: str = "", route: str = "auto",
    ) -> None:  # fmt: skip
        self.backend, self.shim = backend, f"{shim} pad" if heads < 64 else shim
        self.log, self.port = folder / "server.log", _free_port()
        _write_model(folder, heads, layers)
        _declare_shim(folder)
        self.flags = (
            f"--attention-backend {backend} --load-format dummy --skip-tokenizer-init "
            f"--context-length {context_limit} --mem-fraction-static 0.95 --random-seed 1 "
            f"--max-running-requests {max(batches)} --swa-full-tokens-ratio 0.6 "
            f"--max-total-tokens {2 * max(batches) * (tokens + 256)} --decode-log-interval 20 "
            f"--disable-prefill-cuda-graph --cuda-graph-bs-decode {' '.join(map(str, batches))}"
        )
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(folder)]
        command += ["--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--nccl-port", str(_free_port()), *self.flags.split()]
        paths = filter(None, (str(folder), str(HERE), os.environ.get("PYTHONPATH")))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "BENCH_SHIM": self.shim,
            "SGLANG_WAVEFILL_ROUTE": route,
            "SGLANG_WAVEFILL_STRICT": "1",
            "SGLANG_DSV4_FP4_EXPERTS": "0",
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def lines(self, containing: str) -> list[str]:
        lines = self.log.read_text(errors="replace").splitlines()
        return [line[line.index(containing) :] for line in lines if containing in line]

    def wait_until_ready(self) -> None:
        """Also proves that the arm runs the backend and the shim that it names."""
        deadline = time.monotonic() + TIMEOUT_S
        while not self.lines("fired up"):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start: see {self.log}")
            time.sleep(0.25)
        if bool(self.lines("wavefill active")) != (self.backend == "wavefill"):
            raise RuntimeError(f"the server is not running {self.backend}: see {self.log}")
        if not all(self.lines(f"shim: {name}") for name in self.shim.split() if name != "break"):
            raise RuntimeError(f"the shim did not run: see {self.log}")

    def generate(self, inputs: list[list[int]], new_tokens: int, **options: Any) -> list[Any]:
        sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body = json.dumps({"input_ids": inputs, "sampling_params": sampling, **options})
        url, headers = (
            f"http://127.0.0.1:{self.port}/generate",
            {"Content-Type": "application/json"},
        )
        request = urllib.request.Request(url, body.encode(), headers)
        with HTTP.open(request, timeout=TIMEOUT_S) as reply:
            return [answer["meta_info"] for answer in json.load(reply)]


def _free_port() -> int:
    """From below the ephemeral range, where no other server's connection can take it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(15_000, 30_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def _write_model(folder: Path, heads: int, layers: int) -> None:
    config = json.loads((HERE / "v4_flash_small_experts.json").read_text())
    config |= {"num_attention_heads": heads, "o_groups": heads // 8, "num_hidden_layers": layers}
    config["compress_ratios"] = [0, 0, *((4, 128)[i % 2] for i in range(layers - 2))]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def _declare_shim(folder: Path) -> None:
    """An entry point that only this server's path holds, so that the shim is never installed."""
    record = folder / "server_shim-0.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: server-shim\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[sglang.srt.plugins]\nshim = server_shim:register\n")
