"""The parent of a serve command. It runs in a watchdog, and ends all that the command started."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from threading import Thread

import psutil

from sglang_wavefill.errors import Failed

from .watchdog import wait_for_owner

# The server is idle by then, and SGLang ends its own shutdown with SIGKILL.
GRACE_S, KILL_S = 5, 60
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> None:
    """Reports two numbers: the errno of starting it, or 0, and later its exit status."""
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
    """Ends every process started meanwhile. GPU memory is free only once each has been reaped."""
    me = psutil.Process()
    earlier = set(me.children(recursive=True))
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # A crashed server's workers then become our children.
    try:
        yield
    finally:
        for number, patience in ((signal.SIGTERM, GRACE_S), *[(signal.SIGKILL, KILL_S / 2)] * 2):
            left = set(me.children(recursive=True)) - earlier
            for process in left:
                with suppress(psutil.Error):
                    process.send_signal(number)
            _, alive = psutil.wait_procs(left, timeout=patience)
        _prctl(PR_SET_CHILD_SUBREAPER, 0)
        if alive:
            pids = ", ".join(str(process.pid) for process in alive)
            raise Failed(f"the server's processes {pids} could not be ended, and may hold the GPU")
