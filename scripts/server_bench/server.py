"""A local SGLang server with dummy weights."""

import argparse
import json
import os
import random
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from http.client import HTTPException
from importlib import metadata
from typing import Any, ClassVar, TypeVar

from dummy_model import DRAFT, write_model
from flags import DRAFT_TOKENS, server_flags
from models import DSA, EAGLE, Config
from processes import exit_on_sigterm, kill_group, start_group

from sglang_wavefill.status import SHARING_REPORT_S, RankStatus

HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
TAIL_LINES, TAIL_WIDTH = 40, 300
RECORDED = ("context", "layers", "true_experts")
DECODE_LINE = re.compile(r"#running-req: (\d+).*graph: True.*\(token/s\): ([\d.]+)")
T = TypeVar("T")


def prompts(count: int, tokens: int, seed: int = 0) -> list[list[int]]:
    generator = random.Random(seed)
    return [generator.choices(range(10, 30_000), k=tokens) for _ in range(count)]


def provenance(args: argparse.Namespace) -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    packages = ("sglang-wavefill", args.engine, "torch", "triton")
    return {
        "format_version": 1,
        "gpu": subprocess.check_output(query, text=True).strip(),
        "versions": {name: metadata.version(name) for name in packages},
        **({"model": args.model} if args.model else {"heads": args.heads}),
        **{name: value for name in RECORDED if (value := getattr(args, name))},
    }


class Server:
    """A server process, which stops as its `with` block ends.

    It starts on construction, so that several can load at once.
    """

    VARIABLES: ClassVar[dict[str, str]] = {"SGLANG_DSV4_FP4_EXPERTS": "0"}
    READY: tuple[str, ...] = ("fired up", "Uvicorn running")

    def __init__(
        self, args: argparse.Namespace, arm: str, *, ours: bool, batches: Sequence[int],
        tokens: int, layers: int | None = None, graphs: Sequence[int] = (),
        shim: str = "", route: str = "auto", accept_drafts: bool = False, more_flags: str = "",
        variables: Mapping[str, str] | None = None,
    ) -> None:  # fmt: skip
        folder = args.work / arm
        self.ours, self.shim, self.timeout = ours, shim, args.timeout
        self.accepts_drafts = args.speculate and accept_drafts
        self.log, self.port = folder / "server.log", free_port()
        config = write_model(folder, args, layers)
        command = self._command(args, config, max(batches), tokens, graphs or batches)
        command += more_flags.split()
        paths = filter(None, (str(folder), os.environ.get("PYTHONPATH")))
        environment = (
            os.environ
            | self.VARIABLES
            | {
                "PYTHONPATH": os.pathsep.join(paths),
                "BENCH_SHIM": self.shim,
                "SGLANG_WAVEFILL_ROUTE": route,
                "SGLANG_WAVEFILL_STRICT": "1",
                **(variables or {}),
            }
        )
        if args.model in DSA:  # Short prompts would take FlashAttention, which nothing else needs.
            environment["SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD"] = "0"
        if self.accepts_drafts:
            environment["SGLANG_SIMULATE_ACC_LEN"] = str(DRAFT_TOKENS)
            environment["SGLANG_SIMULATE_ACC_TOKEN_MODE"] = "real-draft-token"
        exit_on_sigterm()
        self.started = time.monotonic()
        self.log.write_text("")
        self.processes: list[subprocess.Popen[bytes]] = []
        self._start(command, environment)

    def _start(self, command: list[str], environment: dict[str, str]) -> None:
        self.processes.append(start_group(command, self.log, environment))

    def _command(
        self, args: argparse.Namespace, config: Config, batch: int, tokens: int,
        graphs: Sequence[int],
    ) -> list[str]:  # fmt: skip
        """Return the server's command line, and set `flags` and `shim`."""
        folder = self.log.parent
        self.shim += (
            " pad" * (args.heads in (8, 16, 32) and not args.ranks) + " fill" * args.skip_prefill
        )
        self.flags = server_flags(args, config, self.ours, batch, tokens, graphs)
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(folder)]
        command += ["--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--nccl-port", str(free_port()), *self.flags.split()]
        if args.speculate and args.model in EAGLE:
            command += ["--speculative-draft-model-path", str(folder / DRAFT)]
        return command

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            kill_group(process)

    def lines(self, containing: str) -> list[str]:
        lines = self.log.read_text(errors="replace").splitlines()
        return [line[line.index(containing) :] for line in lines if containing in line]

    def reports(self) -> list[str]:
        """Return the log lines in which our backend says what it serves, and how."""
        kinds = "active", "plan", "block"
        return [line for kind in kinds for line in self.lines(f"wavefill {kind}")]

    def share_saved(self) -> float:
        """Return the share of key reads that shared prefixes have saved, by the server's status."""
        time.sleep(SHARING_REPORT_S)  # The status is then updated at the next step.
        self.generate(prompts(1, 8), 4)
        ranks = json.loads(subprocess.check_output([*self._check_command(), "--json"]))["ranks"]
        sharing = RankStatus.model_validate(ranks[0]).sharing
        return sharing.share_saved if sharing else 0.0

    def _check_command(self) -> list[str]:
        return [sys.executable, "-m", "sglang_wavefill", "check", f"--url=127.0.0.1:{self.port}"]

    def wait_for(self, *words: str) -> None:
        while not all(map(self.lines, words)):
            ended = any(process.poll() is not None for process in self.processes)
            if ended or self.lines("Scheduler hit an exception"):
                raise self.failure("the server did not start")
            if time.monotonic() > self.started + self.timeout:
                raise self.failure(f"the server did not start in {self.timeout} s")
            time.sleep(0.25)

    def wait_until_ready(self) -> None:
        """Wait for the server, and check that it runs the backend and the shim that it names."""
        self.wait_for(*self.READY)
        if bool(self.lines("wavefill active")) != self.ours:
            raise self.failure("the server is running the wrong backend")
        at_start = {"pad", "seed", "fill", "exact", "window"}.intersection(self.shim.split())
        if not all(self.lines(f"shim: {name}") for name in at_start):
            raise self.failure("the shim did not run")
        print(f"{self.log.parent}: ready within {time.monotonic() - self.started:.0f} s")

    def failure(self, what: str) -> RuntimeError:
        lines = self.log.read_text(errors="replace").splitlines()[-TAIL_LINES:]
        tail = "\n".join(line[:TAIL_WIDTH] for line in lines)
        return RuntimeError(f"{what}. The end of {self.log}:\n{tail}")

    def prefill(self, inputs: list[list[int]]) -> None:
        self.generate(inputs, 1)

    def decode_together(self, inputs: list[list[int]], steps: int) -> None:
        """Generate, so that for about `steps` steps every prompt is decoding."""
        self.generate(inputs, steps)

    def rates(self, inputs: list[list[int]], new_tokens: int) -> list[float]:
        """Generate, and return the scheduler's own tokens/s figures while the batch is full.

        The first figure is dropped, because it spans the prefill.
        """
        earlier = len(self.lines("Decode batch"))
        self.generate(inputs, new_tokens)
        found = filter(None, map(DECODE_LINE.search, self.lines("Decode batch")[earlier:]))
        full = [float(match[2]) for match in found if int(match[1]) == len(inputs)][1:]
        if not full:
            raise self.failure(f"{len(inputs)} requests never decoded together under a graph")
        return full

    def generate(self, inputs: list[list[int]], new_tokens: int, **options: Any) -> list[Any]:
        sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        reply = self.post("generate", {"input_ids": inputs, "sampling_params": sampling, **options})
        return [answer["meta_info"] for answer in json.loads(reply)]

    def post(self, path: str, body: dict[str, Any] | None) -> bytes:
        """Send `body`, or with `None` a GET, and return the reply."""
        url, headers = f"http://127.0.0.1:{self.port}/{path}", {"Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, headers)
        try:
            with HTTP.open(request, timeout=self.timeout) as reply:
                return bytes(reply.read())
        except (OSError, HTTPException) as error:
            raise self.failure(f"/{path} failed: {error}") from None


def on_each(job: Callable[[Server], T], servers: Mapping[str, Server]) -> dict[str, T]:
    """Run `job` on all servers at once, and return the results by arm.

    The first failure is raised at once, since stopping the servers ends the other jobs.
    """
    pool = ThreadPoolExecutor(len(servers))
    try:
        running = {pool.submit(job, server): arm for arm, server in servers.items()}
        done = {running[future]: future.result() for future in as_completed(running)}
        return {arm: done[arm] for arm in servers}
    finally:
        pool.shutdown(wait=False)


def free_port(count: int = 1) -> int:
    """Return the first of `count` consecutive free ports.

    They are below the ephemeral range, where no other server's connection can take one meanwhile.
    """
    while True:
        first = random.SystemRandom().randrange(15_000, 30_000)
        with ExitStack() as probes, suppress(OSError):
            for port in range(first, first + count):
                probes.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
