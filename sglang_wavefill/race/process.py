"""Runs races in a process of their own, and hands back its results as they come.

That process has no collective to call and no live cache to write. All of its memory is returned
when it exits, and a kernel that faults there cannot take the server with it.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from sglang_wavefill.errors import Failed, WrongKernel
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.tables.entries.base import Entry

from .base import Race

MODULE = "sglang_wavefill.bench.race"
# It imports from where the server does. `python -m` would look in the working directory first.
START = "import sys; sys.path[:] = {!r}; import runpy; runpy.run_module({!r}, None, '__main__')"
SILENCE_SECONDS = 300.0  # It allows for a stock library that compiles its kernel first.


class Result(NamedTuple):
    """The outcome of one race at one batch size: an entry, or the reason why there is none."""

    race: Race
    outcome: Entry | str


class GpuBusy(Failed):
    """Raised when other work shares the GPU, so that no time from this run can be trusted."""


def run_apart(races: Sequence[Race], gpu: Gpu, device_index: int) -> Iterator[Result]:
    """Yield the races' results. If a kernel ends the process, a new one runs the other rivals.

    Raises `GpuBusy`, `WrongKernel`, or `Failed` if the process stops before its first case.
    """
    reported: set[tuple[Race, int]] = set()
    while races:
        current = None
        try:
            for message in _messages(races, gpu, device_index):
                if isinstance(message, Race):
                    current = message
                elif isinstance(message.outcome, str):
                    yield message
                elif (case := (message.race, message.outcome.batch)) not in reported:
                    reported.add(case)
                    yield message
            return
        except Failed as failure:
            if isinstance(failure, GpuBusy) or not current:
                raise
            rival = type(current), current.stock
            dropped = [race for race in races if (type(race), race.stock) == rival]
            yield from (Result(race, str(failure)) for race in dropped)
            races = [race for race in races if race not in dropped]


def _messages(races: Sequence[Race], gpu: Gpu, device_index: int) -> Iterator[Race | Result]:
    """Yield each case's race as it begins, and then its result."""
    ours, theirs = multiprocessing.Pipe()
    start = START.format([*map(str, sys.path)], MODULE)
    with ours, tempfile.TemporaryFile("w+", errors="replace") as log:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", start, str(theirs.fileno())], pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            )  # fmt: skip
        try:
            ours.send((races, gpu, device_index, time.monotonic()))
            while ours.poll(SILENCE_SECONDS):
                if (message := ours.recv()) is None:
                    return
                if isinstance(message, Failed | WrongKernel):
                    raise message
                yield message
            raise Failed(f"it timed nothing for {SILENCE_SECONDS:.0f} s")
        except (EOFError, ConnectionError):
            process.kill()
            log.seek(0)
            last_words = log.read().strip().rpartition("\n")[2]
            raise Failed(f"its process ended with status {process.wait()}: {last_words}") from None
        finally:
            _end(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    """Kill the process and its compilers, which would write the files that the server builds."""
    compilers = []
    if process.poll() is None:  # Once it is reaped, its number may be another's.
        with suppress(psutil.Error):
            compilers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for each in compilers:
        with suppress(psutil.Error):
            each.kill()
    process.wait()
