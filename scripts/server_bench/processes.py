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
    """Make SIGTERM raise `SystemExit`, so that the servers are stopped.

    They have sessions of their own, and would otherwise outlive a script that `timeout` ends.
    """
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
    """Hold a shared lock on the GPU, and yield a call that waits for an exclusive one.

    Runs thus load together, and each is then timed alone.
    """
    with lock_file.open("a") if lock_file else TemporaryFile() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield lambda: fcntl.flock(lock, fcntl.LOCK_EX)
