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
from .block.baselines import import_stock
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
BUDGET_SECONDS = 29.0  # The rest of a start's 30 s is for the last case, and for exiting.
# The pauses outlast a brief disturbance, such as another process that starts to use the GPU.
BUSY_TRIES, BUSY_PAUSE_SECONDS = 3, 1.0
# The result is kept for good, so slow imports must not leave a race with only its ends.
SURE_BATCHES = 6


def run_races(
    races: Sequence[Race], bench: RaceBench, announce: Callable[[Race], None] = lambda _: None,
    spent: float = 0.0,
) -> Iterator[Result]:  # fmt: skip
    """Yield the result of each race at each of its batches. A race ends at a fault.

    Unless the bench is thorough, each race stops at `SURE_BATCHES` once the budget is used up, of
    which `spent` seconds already are. `announce` is told of each case as it begins.

    Raises `GpuBusy` if other work shares the GPU, `WrongKernel` if ours is wrong, and
    `Unsupported` if a kernel has left the GPU unusable.
    """

    @cache
    def prepared(race: Race) -> RaceAt:
        return PREPARE[type(race)](race, bench)

    # The races take turns, so that those with many batches cannot use up the others' time.
    cases = [(*each, race) for race in races for each in enumerate(_coarse_to_fine(race.batches))]
    faulty = set()
    for turn, batch, race in sorted(cases, key=itemgetter(0)):
        if spent > BUDGET_SECONDS and turn >= SURE_BATCHES and not bench.thorough:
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
    """Put the ends first, and then split the widest gap, so that a short run still spans them all.

    Gaps are taken between square roots, because the best launch changes faster at small batches.

    >>> _coarse_to_fine([1, 2, 4, 8, 16, 24, 32, 64])
    [1, 64, 24, 8, 16, 4, 32, 2]
    """
    order = [*dict.fromkeys([*batches[:1], *batches[-1:]])]
    while rest := [batch for batch in batches if batch not in order]:
        order.append(max(rest, key=lambda new: min(abs(new**0.5 - old**0.5) for old in order)))
    return order


def _undisturbed(bench: RaceBench, race_at: RaceAt, batch: int) -> Entry:
    for tries in range(BUSY_TRIES):
        time.sleep(BUSY_PAUSE_SECONDS if tries else 0)
        entry = race_at(batch)
        if not bench.is_busy():
            return entry
    raise GpuBusy("other work is running on the GPU")


def main() -> None:
    with Connection(int(sys.argv[1])) as server:
        races, gpu, device_index = server.recv()
        try:
            if is_block := isinstance(first := races[0], BlockRace):
                server.send(first)  # A failure before its first case then costs only the block.
            torch.cuda.set_device(device_index)
            if is_block:
                import_stock(first.engine)
            started = server.recv()  # It comes when the GPU is ours. All processes share the clock.
            bench = RaceBench(gpu, thorough=False)
            for result in run_races(races, bench, server.send, time.monotonic() - started):
                server.send(result)
        except (GpuBusy, WrongKernel) as failure:
            server.send(failure)
        except Exception as error:  # The server would end this process before a traceback is out.
            server.send(Failed(one_line(error)))
        else:
            server.send(None)


if __name__ == "__main__":
    main()
