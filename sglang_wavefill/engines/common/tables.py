"""Opens a rank's tuned tables, and runs the race at start for whatever they lack."""

from collections.abc import Sequence
from functools import partial

import torch
import triton

from sglang_wavefill.log import warn_once
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.race.base import Race
from sglang_wavefill.race.cache import RaceCache
from sglang_wavefill.race.process import run_apart
from sglang_wavefill.race.start import complete_tables
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables, load_tables

from .status import publisher


def open_tables(
    races: Sequence[Race], gpu: Gpu, device: torch.device, settings: Settings
) -> TunedTables:
    """Return the tables for a rank with these races. A race that fails only leaves them short.

    Give it all of the rank's races at once, because each call may start a process.
    Raises `Unsupported` if a race finds a kernel of ours wrong.
    """
    tuned_tables = load_tables(gpu, triton.__version__, settings.tuned_dir)
    for problem in tuned_tables.refused:
        warn_once(f"a tuned table is refused: {problem}")
    may_race = settings.race and not settings.overrides.force_ours and device.type == "cuda"
    run = partial(run_apart, gpu=gpu, device_index=device.index or 0) if may_race else None
    complete_tables(
        tuned_tables, races, RaceCache(settings.cache_dir, gpu, triton.__version__), run
    )
    publisher.set_races(tuned_tables, races)
    return tuned_tables
