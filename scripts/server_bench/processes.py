"""Starts and ends servers' processes, on a GPU that other runs may share."""

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile


def exit_on_sigterm() -> None:
    """Servers have sessions of their own, so they would outlive a script that `timeout` ends."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def start_group(
    command: Sequence[str], log: Path, environment: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    with log.open("a") as out:
        return subprocess.Popen(
            command, env=environment, stdout=out, stderr=out, start_new_session=True
        )


def kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextmanager
def sharing_gpu(lock_file: Path | None) -> Iterator[Callable[[], None]]:
    """Runs load together, and each is then timed alone. Yields a call that waits for that turn."""
    with lock_file.open("a") if lock_file else TemporaryFile() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield lambda: fcntl.flock(lock, fcntl.LOCK_EX)
