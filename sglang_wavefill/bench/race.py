"""Runs races on this GPU, for `wavefill tune` or as the process that a starting server waits on."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from multiprocessing.connection import Connection
from operator import itemgetter
from typing import Any

import torch

from sglang_wavefill.errors import Failed, WrongKernel
from sglang_wavefill.log import one_line
from sglang_wavefill.race.base import Race
from sglang_wavefill.race.block import BlockRace
from sglang_wavefill.race.dense import DenseRace
from sglang_wavefill.race.indexer import IndexerRace
from sglang_wavefill.race.process import GpuBusy, Result
from sglang_wavefill.race.sharing import SharingRace
from sglang_wavefill.race.sparse import SparseRace
from sglang_wavefill.tables.entries.base import Entry

from .block import race as block
from .dense import race as dense
from .indexer import race as indexer
from .racing import RaceAt, RaceBench
from .sharing import race as sharing
from .sparse import race as sparse

PREPARE: dict[type[Race], Callable[[Any, RaceBench], RaceAt]] = {
    SparseRace: sparse.prepare,
    IndexerRace: indexer.prepare,
    DenseRace: dense.prepare,
    SharingRace: sharing.prepare,
    BlockRace: block.prepare,
}
BUDGET_SECONDS = 20.0  # The rest of a start's 30 s is for importing torch.
BUSY_TRIES = 3
ENDS = 2


def run_races(
    races: Sequence[Race], bench: RaceBench, announce: Callable[[Race], None] = lambda _: None
) -> Iterator[Result]:
    """Yield the result of each race at each of its batches. A race ends at a fault.

    Unless the bench is thorough, batches between a race's ends are left out once the budget is
    spent. `announce` is told of each case as it begins. Raises `GpuBusy` if other work shares the
    GPU, `WrongKernel` if ours is wrong, and `Unsupported` if a kernel has left the GPU unusable.
    """

    @cache
    def prepared(race: Race) -> RaceAt:
        return PREPARE[type(race)](race, bench)

    # The races take turns, so that those with many batches cannot use up the others' time.
    cases = [(*each, race) for race in races for each in enumerate(_coarse_to_fine(race.batches))]
    faulty, spent = set(), 0.0
    for turn, batch, race in sorted(cases, key=itemgetter(0)):
        if spent > BUDGET_SECONDS and turn >= ENDS and not bench.thorough:
            return
        if race in faulty:
            continue
        announce(race)
        started, compilers = time.monotonic(), os.times().children_user
        try:
            outcome: Entry | str = _undisturbed(bench, prepared(race), batch)
        except (GpuBusy, WrongKernel):
            raise
        except Exception as failure:  # Whatever another library raises, the other races go on.
            outcome = f"at batch {batch}, {bench.skip(str(race), failure)}"
            if not isinstance(failure, torch.OutOfMemoryError):  # Smaller batches may still fit.
                faulty.add(race)
        # Every library compiles by running another program, and such a case is not charged.
        if os.times().children_user == compilers:
            spent += time.monotonic() - started
        yield Result(race, outcome)


def _coarse_to_fine(batches: Sequence[int]) -> list[int]:
    """Put the ends first, and then halve the gaps, so that a short run still spans them all.

    >>> _coarse_to_fine([1, 2, 4, 8, 12, 16, 24])
    [1, 24, 12, 4, 2, 8, 16]
    """
    ends = 0, len(batches) - 1
    places = sorted(range(len(batches)), key=lambda place: (place not in ends, -(place & -place)))
    return [*batches[:1], *(batches[place] for place in places if place)]


def _undisturbed(bench: RaceBench, race_at: RaceAt, batch: int) -> Entry:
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
            for result in run_races(races, RaceBench(gpu, thorough=False), server.send):
                server.send(result)
        except (GpuBusy, WrongKernel) as failure:
            server.send(failure)
        except Exception as error:  # The server would end this process before a traceback is out.
            server.send(Failed(one_line(error)))
        else:
            server.send(None)


if __name__ == "__main__":
    main()
