"""Runs races on this GPU, for `wavefill tune` or as the process that a starting server waits on."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection

import torch

from sglang_wavefill.errors import Failed, Unsupported
from sglang_wavefill.log import one_line
from sglang_wavefill.race.base import Race
from sglang_wavefill.race.process import GpuBusy, Result
from sglang_wavefill.tables.entries.base import Entry

from .racing import RaceAt, RaceBench

BUDGET_SECONDS = 15.0  # This leaves half of a start's 30 s for importing torch and the engine.
COMPILING_SECONDS = 1.0  # A case that takes longer than this has been compiling.
BUSY_TRIES = 3


def run_races(races: Sequence[Race], bench: RaceBench) -> Iterator[Result]:
    """Yield the result of each race at each of its batches. A race ends at its first fault.

    Unless the bench is thorough, they stop when the budget is spent. Raises `GpuBusy` if other work
    shares the GPU, and `Unsupported` if a kernel has left it unusable.
    """

    @cache
    def prepared(race: Race) -> RaceAt:
        # Each module of `race/` has its namesake here, with a function that readies its races.
        operation = type(race).__module__.rpartition(".")[2]
        race_at: RaceAt = import_module(f".{operation}.race", __package__).prepare(race, bench)
        return race_at

    faulty, spent = set(), 0.0
    for race, batch in coarse_to_fine(races):
        if race in faulty:
            continue
        if spent > BUDGET_SECONDS and not bench.thorough:
            return
        started = time.monotonic()
        try:
            outcome: Entry | str = _undisturbed(bench, prepared(race), batch)
        except GpuBusy:
            raise
        except Exception as failure:  # Whatever another library raises, the other races go on.
            outcome = f"at batch {batch}, {bench.skip(str(race), failure)}"
            faulty.add(race)
        spent += min(time.monotonic() - started, COMPILING_SECONDS)
        yield Result(race, outcome)


def coarse_to_fine(races: Sequence[Race]) -> list[tuple[Race, int]]:
    """Order the cases so that, wherever they are cut short, each race spans its whole range."""

    def fineness(case: tuple[Race, int]) -> int:
        race, batch = case
        place = race.batches.index(batch)
        return -8 if place in (0, len(race.batches) - 1) else -math.gcd(place, 4)

    return sorted(((race, batch) for race in races for batch in race.batches), key=fineness)


def _undisturbed(bench: RaceBench, race_at: Callable[[int], Entry], batch: int) -> Entry:
    for _ in range(BUSY_TRIES):
        entry = race_at(batch)
        if not bench.is_busy():
            return entry
    raise GpuBusy("other work is running on the GPU")


def main() -> None:
    with Connection(int(sys.argv[1])) as server:
        races, gpu, device_index = server.recv()
        try:
            torch.cuda.set_device(device_index)
            for result in run_races(races, RaceBench(gpu, thorough=False)):
                server.send(result)
        except Failed as failure:
            server.send(failure)
        except (Unsupported, RuntimeError) as error:
            server.send(Failed(one_line(error)))
        else:
            server.send(None)


if __name__ == "__main__":
    main()
