"""Makes sure that whatever an A/B starts is cleaned up, even if the A/B is killed by `kill -9`.

A watchdog is a second process, which notices the end of its owner. A serve command is started from
one, by `supervise`.
"""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from threading import Thread
from typing import IO

import psutil

from sglang_wavefill.errors import Failed

# The grace is short because the server is idle by then, and SGLang ends itself with SIGKILL too.
GRACE_S, KILL_S = 5, 60
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl
# A watchdog imports from where we do, and not from the current folder.
_MAIN = "import sys; sys.path = sys.argv[1:]; import pickle; pickle.load(sys.stdin.buffer)()"


@contextmanager
def watchdog(
    task: Callable[[], None], stderr: IO[bytes] | int = subprocess.DEVNULL
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run `task` in a second process, and wait for its end on leaving.

    `task` should call `wait_for_owner` and then clean up.
    """
    with subprocess.Popen(
        [sys.executable, "-c", _MAIN, *sys.path], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        stderr=stderr, bufsize=0,  # `select` would miss a line that was already buffered.
        start_new_session=True,  # A signal to our process group must not reach it.
    ) as process:  # fmt: skip
        assert process.stdin
        pickle.dump(task, process.stdin)
        yield process


def wait_for_owner() -> None:
    """Block, in a watchdog, until its owner leaves the `with` or dies. Either closes the pipe."""
    sys.stdin.buffer.read()


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> None:
    """Run a server until the watchdog's owner is done, then end every process that it started.

    Two numbers are written to stdout: the errno of starting it, or 0, and later its exit status.
    """
    with reaping_descendants():
        try:
            server = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr,
                start_new_session=True,  # A script's `kill 0` must not reach this process.
                preexec_fn=partial(_prctl, PR_SET_PDEATHSIG, signal.SIGTERM),
            )  # fmt: skip
        except OSError as error:
            _report(error.errno)
            return
        _report(0)
        Thread(target=lambda: _report(server.wait()), daemon=True).start()
        wait_for_owner()


def _report(number: int | None) -> None:
    with suppress(BrokenPipeError):  # The owner has stopped listening.
        os.write(sys.stdout.fileno(), f"{number}\n".encode())


@contextmanager
def reaping_descendants() -> Iterator[None]:
    """End, on leaving, every process started meanwhile.

    GPU memory is free only once each has been reaped.
    """
    me = psutil.Process()
    earlier = set(me.children(recursive=True))
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # A crashed server's workers then become our children.
    try:
        yield
    finally:
        for number, timeout_s in ((signal.SIGTERM, GRACE_S), *[(signal.SIGKILL, KILL_S / 2)] * 2):
            left = set(me.children(recursive=True)) - earlier
            for process in left:
                with suppress(psutil.Error):
                    process.send_signal(number)
            _, alive = psutil.wait_procs(left, timeout=timeout_s)
        _prctl(PR_SET_CHILD_SUBREAPER, 0)
        if alive:
            pids = ", ".join(str(process.pid) for process in alive)
            raise Failed(f"the server's processes {pids} could not be ended, and may hold the GPU")
