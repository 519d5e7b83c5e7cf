"""Starts stand-in servers, and `wavefill ab` as a user would."""

import json
import random
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.helpers import ROOT

STAND_IN = [sys.executable, str(Path(__file__).parent / "stand_ins/server.py")]
BRIEF = ["--concurrency", "2,4", "--requests", "2", "--tokens", "5", "--prompt-tokens", "16"]


def free_port():
    """From below the ephemeral range, where no outgoing connection can take it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def stand_in(*flags):
    port = free_port()
    with subprocess.Popen([*STAND_IN, "--port", str(port), *map(str, flags)]) as server:
        try:
            wait_for(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


class Ab:
    """One A/B in a folder of its own. The stand-in's starts are recorded there."""

    def __init__(self, folder):
        self.out, self.record, self.port = folder / "out", folder / "starts", free_port()

    def server(self, *flags):
        return [*STAND_IN, "--port", str(self.port), "--record", str(self.record), *map(str, flags)]

    def start(self, *words, under=()):
        # A test run in the background ignores SIGINT, and its children would inherit that.
        command = ["env", "--default-signal", *under, sys.executable, "-m", "sglang_wavefill"]
        command += ["ab", "--out", self.out, *BRIEF, *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(list(map(str, command)), cwd=ROOT, text=True, **pipes)

    def finish(self, process):
        self.stdout, self.stderr = process.communicate(timeout=600)
        assert "Traceback" not in self.stderr, self.stderr
        return process.returncode

    def run(self, *words):
        return self.finish(self.start(*words))

    @property
    def saved(self):
        return json.loads((self.out / "results.json").read_text())

    @property
    def starts(self):
        lines = self.record.read_text().splitlines() if self.record.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def survivors(self):
        return [pid for start in self.starts for pid in start["pids"] if is_alive(pid)]


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
