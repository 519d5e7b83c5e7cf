"""Race our launches and the stock kernels thoroughly on this GPU, and save the winners."""

import argparse
import json
import os
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from sglang_wavefill.bench.command import current_gpu
from sglang_wavefill.errors import BadInput, Failed, Unsupported
from sglang_wavefill.ops.dense.spec import DenseSpec, SharingSpec
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.devices import GPUS, Gpu
from sglang_wavefill.planner.plan import Spec
from sglang_wavefill.printing import say
from sglang_wavefill.race.base import Race
from sglang_wavefill.race.indexer import IndexerRace
from sglang_wavefill.settings import load_settings
from sglang_wavefill.tables.entries.base import Entry
from sglang_wavefill.tables.entries.indexer import IndexerEntry
from sglang_wavefill.tables.format import add_entry, empty_table, file_name, read_table
from sglang_wavefill.tables.lookup import installed_triton

from .races import add_race_arguments, races_of

FOLDER = Path("wavefill-tuned")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_race_arguments(parser)
    add("--out", type=Path, metavar="DIR", help=f"default: SGLANG_WAVEFILL_TUNED_DIR, or {FOLDER}")
    add("--again", action="store_true", help="also race what the table already holds")


def run(args: argparse.Namespace) -> None:
    settings, triton = load_settings(), installed_triton()
    try:
        gpu = current_gpu(settings)
    except Unsupported:
        races_of(args, GPUS["h100"])  # A bad option is named even where there is no GPU.
        raise
    races = races_of(args, gpu)
    folder = (args.out or settings.tuned_dir or FOLDER).expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise BadInput(f"{folder} cannot be written to")

    paths = {race.spec: folder / file_name(gpu, triton, _subject(race.spec)) for race in races}
    held = {path: _entries_in(path, gpu, triton) for path in paths.values()}
    lacking = races if args.again else [_lacking(race, held[paths[race.spec]]) for race in races]
    raced, faults = _race_into(paths, lacking, gpu, triton)

    tables = {path: _entries_in(path, gpu, triton) for path in held}
    summaries = [
        {"file": str(path), "entries": len(entries), "raced": raced[path]}
        | {"stock": sum(entry.use_stock for entry in entries)}
        for path, entries in tables.items()
        if entries
    ]
    lines = ["{file}: {entries} launches, {raced} raced now, {stock} to stock".format(**each)
             for each in summaries]  # fmt: skip
    if summaries and not (settings.tuned_dir and settings.tuned_dir.samefile(folder)):
        lines.append(f"To use them, set SGLANG_WAVEFILL_TUNED_DIR to {folder}")
    if not races:
        lines.append(f"Nothing to race: these layers were timed in a server on {gpu}")
    print(json.dumps(summaries, indent=2) if args.json else "\n".join(lines))
    if faults:
        raise Failed("; ".join(faults))


def _subject(spec: Spec) -> str:
    """Return the words that name the file for a spec's entries."""
    match spec:
        case SparseSpec(heads=heads, layout=layout):
            return f"{'' if layout == 'v4' else layout} {heads} heads"
        case IndexerSpec(heads=heads):
            return f"indexer {heads} heads"
        case DenseSpec(heads=heads) | SharingSpec(layer=DenseSpec(heads=heads)):
            return f"dense {heads} heads"
    return "block"


def _entries_in(path: Path, gpu: Gpu, triton: str) -> list[Entry]:
    if not path.exists():
        return []
    try:
        table = read_table(path)
    except BadInput as damage:
        raise BadInput(f"{damage}. Delete it to tune afresh") from None
    if not table.is_for(gpu, triton):
        raise BadInput(f"{path} was tuned for another GPU or Triton than its name says")
    return table.all_entries


def _lacking(race: Race, entries: list[Entry]) -> Race:
    """Return the race at only those batches which no entry has timed in the same way."""
    if isinstance(race, IndexerRace):
        limit = race.context_limit
        entries = [e for e in entries if isinstance(e, IndexerEntry) and e.context_limit == limit]
    done = {each.batch for each in entries if (each.spec, each.stock) == (race.spec, race.stock)}
    return replace(race, batches=tuple(batch for batch in race.batches if batch not in done))


def _race_into(
    paths: dict[Spec, Path], races: list[Race], gpu: Gpu, triton: str
) -> tuple[Counter[Path], list[str]]:
    """Run the races, and return the number of new entries in each file, and any faults.

    A file is rewritten after each entry, so an interrupted run keeps what it finished.
    """
    from sglang_wavefill.bench.race import run_races  # It imports torch.
    from sglang_wavefill.bench.racing import RaceBench

    raced: Counter[Path] = Counter()
    faults, started, total = [], time.monotonic(), sum(len(race.batches) for race in races)
    say(f"{total} cases to race on {gpu}")
    bench = RaceBench(gpu, thorough=True)
    for number, (race, outcome) in enumerate(run_races(races, bench), 1):
        if isinstance(outcome, str):
            faults.append(f"{race} could not be raced: {outcome}")
            continue
        add_entry(outcome, paths[race.spec], empty_table(gpu, triton))
        raced[paths[race.spec]] += 1
        progress = f"[{number}/{total}, {time.monotonic() - started:.0f} s]"
        verdict = f"{outcome.speedup:.2f}x" + ", stock wins" * outcome.use_stock
        say(f"{progress} {race}, batch {outcome.batch}: {outcome.launch}, {verdict}")
    for name in bench.skipped.keys() - set(map(str, races)):
        say(f"{name} was left out: {bench.skipped[name]}")
    return raced, faults
