"""A local SGLang server with dummy weights."""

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

from dummy_model import add_model_arguments, write_model

HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
TIMEOUT_S = 400


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add_model_arguments(parser)
    parser.add_argument("--stock", help="a backend to name in both arms, in place of the default")
    parser.add_argument("--control", help="for logprobs.py: a second stock backend to compare")
    parser.add_argument("--context-limit", type=int, default=4_096)
    parser.add_argument("--work", type=Path, required=True, help="a folder for models and logs")
    parser.add_argument("--save", type=Path, required=True)
    return parser.parse_args()


def prompts(count: int, tokens: int) -> list[list[int]]:
    generator = random.Random(0)
    return [generator.choices(range(10, 30_000), k=tokens) for _ in range(count)]


def provenance(args: argparse.Namespace) -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    packages = ("sglang-wavefill", "sglang", "torch", "triton")
    return {
        "format_version": 1,
        "gpu": subprocess.check_output(query, text=True).strip(),
        "versions": {name: metadata.version(name) for name in packages},
        **({"model": args.model} if args.model else {"heads": args.heads}),
    }


class Server:
    """Starts on construction, so that several can load at once. Stops as its `with` block ends."""

    def __init__(
        self, args: argparse.Namespace, arm: str, *, ours: bool, batches: Sequence[int],
        tokens: int, layers: int | None = None, graphs: Sequence[int] = (),
        shim: str = "", route: str = "auto",
    ) -> None:  # fmt: skip
        folder = args.work / arm
        self.ours, self.shim = ours, f"{shim} pad" if args.heads == 16 else shim
        self.log, self.port = folder / "server.log", _free_port()
        config = write_model(folder, args, layers)
        backend = f"--attention-backend {args.stock} " if args.stock else ""
        if ours:
            backend += f"--{'decode-' if args.stock else ''}attention-backend wavefill "
        # V4's pages hold 256 tokens, and its window pool is a share of the whole.
        room = int(max(batches) * (tokens + 256) * (1 if args.model else 1.875))
        self.flags = (
            f"{backend}--load-format dummy --skip-tokenizer-init "
            f"--context-length {args.context_limit} --mem-fraction-static 0.95 --random-seed 1 "
            f"--max-running-requests {max(batches)} --max-total-tokens {room} "
            f"--swa-full-tokens-ratio {1 if args.model else 0.6} --decode-log-interval 20 "
            "--disable-prefill-cuda-graph "
            f"--cuda-graph-bs-decode {' '.join(map(str, graphs or batches))}"
        )
        if "linear_num_key_heads" in config:  # Or its states would take the whole card.
            self.flags += f" --max-mamba-cache-size {8 * max(batches)}"
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(folder)]
        command += ["--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--nccl-port", str(_free_port()), *self.flags.split()]
        paths = filter(None, (str(folder), os.environ.get("PYTHONPATH")))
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
        if bool(self.lines("wavefill active")) != self.ours:
            raise RuntimeError(f"the server is running the wrong backend: see {self.log}")
        at_start = {"pad", "seed"}.intersection(self.shim.split())
        if not all(self.lines(f"shim: {name}") for name in at_start):
            raise RuntimeError(f"the shim did not run: see {self.log}")

    def generate(self, inputs: list[list[int]], new_tokens: int, **options: Any) -> list[Any]:
        sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        reply = self.post("generate", {"input_ids": inputs, "sampling_params": sampling, **options})
        return [answer["meta_info"] for answer in json.loads(reply)]

    def post(self, path: str, body: dict[str, Any]) -> bytes:
        url, headers = f"http://127.0.0.1:{self.port}/{path}", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with HTTP.open(request, timeout=TIMEOUT_S) as reply:
            return bytes(reply.read())


def _free_port() -> int:
    """From below the ephemeral range, where no other server's connection can take it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(15_000, 30_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
