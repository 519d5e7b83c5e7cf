"""The race's own process, with made-up times in place of a GPU. TROUBLE strikes one case."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from sglang_wavefill.bench import race, runner
from sglang_wavefill.race.block import BlockRace
from sglang_wavefill.race.sparse import SparseRace

from .helpers import RACE, RTX, entry_of

TROUBLE = os.environ.get("TROUBLE")
rates = [RTX.gigabytes_per_second] * 2


def race_at(each, batch):
    print("A library prints what it likes.")
    trouble = TROUBLE if (each, batch) == (RACE, 8) else None
    if trouble == "wrong":
        runner.require_ours_right(0.5, "batch 8", "mma8")
    if trouble == "crash":
        print("an illegal memory access", file=sys.stderr, flush=True)
        os._exit(9)
    if trouble == "hang":
        subprocess.run(["sleep", "600"], start_new_session=True, check=True)  # As ninja's jobs are.
    if trouble == "busy":
        rates[1] /= 2
    return entry_of(each, batch)


def set_device(index):
    if TROUBLE == "device":
        raise torch.OutOfMemoryError("no room for a context")


def import_stock(engine):
    Path("imported").write_text(str(os.getpid()))
    if TROUBLE == "import":
        os._exit(11)


def block_at(batch):
    Path("raced").touch()
    return entry_of(RACE, batch)


if __name__ == "__main__":
    torch.cuda.set_device = set_device
    runner.current_device = lambda: torch.device("cpu")
    runner.describe_gpu = lambda *_: RTX
    runner.Timer = lambda: SimpleNamespace(read_rates=lambda: rates)
    race.PREPARE[SparseRace] = lambda each, bench: lambda batch: race_at(each, batch)
    race.PREPARE[BlockRace], race.import_stock = lambda each, bench: block_at, import_stock
    if TROUBLE == "start":
        runner.Timer = lambda: open("/no/compiler")  # noqa: SIM115
    race.main()
