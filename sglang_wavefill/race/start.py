"""Gives a starting server its tuned tables, by racing whatever they lack for its layers."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from sglang_wavefill.errors import Failed
from sglang_wavefill.log import logger, warn_once
from sglang_wavefill.tables.entries.base import Entry
from sglang_wavefill.tables.lookup import TunedTables

from .base import Race
from .cache import RaceCache
from .process import GpuBusy, Result

Runner = Callable[[Sequence[Race]], Iterator[Result]]
PROGRESS_SECONDS = 5.0


def complete_tables(
    tuned_tables: TunedTables, races: Sequence[Race], cache: RaceCache, run: Runner | None
) -> None:
    """Add the result of each race that the tables lack, from the cache or else by `run`.

    Raises `WrongKernel` if a race finds ours wrong, which counts as a failed start-up check.
    """
    for race in races:
        tuned_tables.keep_routes_against(race.spec, race.stock)
    lacking = [*dict.fromkeys(filter(None, (_undecided(race, tuned_tables) for race in races)))]

    def take_cached(wanted: Sequence[Race]) -> list[Race]:
        found = {race: cache.read(race) for race in wanted}
        for entries in found.values():
            tuned_tables.add(entries, f"the races in {cache.folder}")
        return [race for race in wanted if not found[race]]

    if not (unraced := take_cached(lacking)) or not run:
        return
    with cache.first_or_after(lacking):
        if not (unraced := take_cached(unraced)):
            return
        results, unfinished = _collect(unraced, run)
        for race, entries in results.items():
            tuned_tables.add(entries, "this start's race")
            if entries and race not in unfinished:
                cache.write(race, entries)


def _undecided(race: Race, tuned_tables: TunedTables) -> Race | None:
    """Return the race at only those batches for which the tables give no route, if any."""
    choices = {batch: tuned_tables.find(race.spec, batch) for batch in race.batches}
    batches = tuple(batch for batch, each in choices.items() if not (each and each.entry.stock))
    return replace(race, batches=batches) if batches else None


def _collect(races: Sequence[Race], run: Runner) -> tuple[dict[Race, list[Entry]], set[Race]]:
    """Return each race's entries, and the races that met a fault and so must be run again."""
    results: dict[Race, list[Entry]] = {race: [] for race in races}
    unfinished: set[Race] = set()
    total, started = sum(len(race.batches) for race in races), time.monotonic()
    reported = started
    logger.info(f"wavefill race: timing {', '.join(dict.fromkeys(map(str, races)))} on this GPU")
    try:
        for done, (race, outcome) in enumerate(run(races), 1):
            if isinstance(outcome, str):
                warn_once(f"the race of {race} could not finish: {outcome}")
                unfinished.add(race)
            else:
                results[race].append(outcome)
            if (now := time.monotonic()) >= reported + PROGRESS_SECONDS:
                logger.info(f"wavefill race: {done} of {total} cases, after {now - started:.0f} s")
                reported = now
    except (Failed, OSError) as error:
        warn_once(f"the race could not finish, and the next start will run it again: {error}")
        unfinished = set(races)
        results = {} if isinstance(error, GpuBusy) else results
    entries = [entry for each in results.values() for entry in each]
    wins, seconds = sum(not entry.use_stock for entry in entries), time.monotonic() - started
    logger.info(f"wavefill race: ours won {wins} of {len(entries)} cases, in {seconds:.1f} s")
    if not unfinished and len(entries) < total:
        logger.info(
            f"wavefill race: there was no time for {total - len(entries)} of {total} cases, which "
            "follow the nearest batch sizes. `wavefill tune` races them all"
        )
    return results, unfinished
