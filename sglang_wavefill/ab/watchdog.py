"""A second process that cleans up when this one ends, even by `kill -9`."""

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

# It imports from where we do, and not from the current folder.
_MAIN = "import sys; sys.path = sys.argv[1:]; import pickle; pickle.load(sys.stdin.buffer)()"


@contextmanager
def watchdog(
    task: Callable[[], None], stderr: IO[bytes] | int = subprocess.DEVNULL
) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs `task`, which calls `wait_for_owner` and then cleans up. Leaving waits for its end."""
    with subprocess.Popen(
        [sys.executable, "-c", _MAIN, *sys.path], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        stderr=stderr, bufsize=0,  # Or `select` would miss a line that was already buffered.
        start_new_session=True,  # Out of reach of a signal to our process group.
    ) as process:  # fmt: skip
        assert process.stdin
        pickle.dump(task, process.stdin)
        yield process


def wait_for_owner() -> None:
    """The pipe closes when the owner leaves its `with`, and the kernel closes it if it dies."""
    sys.stdin.buffer.read()
