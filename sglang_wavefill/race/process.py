"""Runs races in processes of their own, and hands back the results as they come.

Such a process has no collective to call and no live cache to write. All of its memory is returned
when it exits, and a kernel that faults there cannot take the server with it.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import psutil

from sglang_wavefill.errors import Failed, WrongKernel
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.tables.entries.base import Entry

from .base import Race
from .block import BlockRace

MODULE = "sglang_wavefill.bench.race"
# It imports from where the server does. `python -m` would look in the working directory first.
START = "import sys; sys.path[:] = {!r}; import runpy; runpy.run_module({!r}, None, '__main__')"
SILENCE_SECONDS = 300.0  # It allows for a stock library that compiles its kernel first.
BLOCK_SECONDS = 5.0  # The block's few cases take about this much of the budget.


class Result(NamedTuple):
    """The outcome of one race at one batch size: an entry, or the reason why there is none."""

    race: Race
    outcome: Entry | str


class GpuBusy(Failed):
    """Raised when other work shares the GPU, so that no time from this run can be trusted."""


class RaceProcess:
    """A process that imports at once, but times nothing until `run` gives it the GPU."""

    def __init__(self, races: Sequence[Race], gpu: Gpu, device_index: int) -> None:
        self.races = races
        self._pipe, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        start = START.format([*map(str, sys.path)], MODULE)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, str(theirs.fileno())], pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log,
            )  # fmt: skip
            self._pipe.send((races, gpu, device_index))

    def run(self, reserved: float) -> Iterator[Race | Result]:
        """Yield each case's race as it begins, and then its result.

        The budget runs from now, and `reserved` seconds of it are left for a later process.
        """
        try:
            with suppress(ConnectionError):  # One that has already failed has sent its reason.
                self._pipe.send(time.monotonic() - reserved)
            while self._pipe.poll(SILENCE_SECONDS):
                if (message := self._pipe.recv()) is None:
                    return
                if isinstance(message, Failed | WrongKernel):
                    raise message
                yield message
            raise Failed(f"it timed nothing for {SILENCE_SECONDS:.0f} s")
        except (EOFError, ConnectionError):
            self._process.kill()
            self._log.seek(0)
            status, last_words = self._process.wait(), self._log.read().strip().rpartition("\n")[2]
            raise Failed(f"its process ended with status {status}: {last_words}") from None
        finally:
            self.close()

    def close(self) -> None:
        """Kill the process and its compilers, which would write files that the server builds."""
        compilers = []
        if self._process.poll() is None:  # Once it is reaped, its number may be another's.
            with suppress(psutil.Error):
                compilers = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for each in compilers:
            with suppress(psutil.Error):
                each.kill()
        self._process.wait()
        self._pipe.close()
        self._log.close()


def run_apart(races: Sequence[Race], gpu: Gpu, device_index: int) -> Iterator[Result]:
    """Yield the races' results.

    The block's rivals take as long to import as attention takes to race. So they get a second
    process, which imports in the meantime.

    Raises `GpuBusy`, `WrongKernel`, or `Failed` if a process stops before its first case.
    """
    block = [race for race in races if isinstance(race, BlockRace)]
    others = [race for race in races if race not in block]
    with ExitStack() as stack:

        def start(group: Sequence[Race]) -> RaceProcess:
            return stack.enter_context(closing(RaceProcess(group, gpu, device_index)))

        for process in [start(group) for group in (others, block) if group]:
            reserved = BLOCK_SECONDS if block and process.races == others else 0.0
            yield from _results(process, start, reserved)


def _results(
    process: RaceProcess, start: Callable[[Sequence[Race]], RaceProcess], reserved: float
) -> Iterator[Result]:
    """Yield a process's results. If a kernel ends it, a new one runs the other rivals."""
    reported: set[tuple[Race, int]] = set()
    while True:
        current = None
        try:
            for message in process.run(reserved):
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
            dropped = [race for race in process.races if (type(race), race.stock) == rival]
            yield from (Result(race, str(failure)) for race in dropped)
            if not (rest := [race for race in process.races if race not in dropped]):
                return
            process = start(rest)
