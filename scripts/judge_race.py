"""Judges the race at start against a full sweep, on this GPU.

    SGLANG_WAVEFILL_SM_COUNT=114 judge_race.py --save v4.json --model deepseek-v4-flash --tp 4

It takes the options of `wavefill tune`. The race runs several times, at a server's batch sizes. At
each of `--batch`, the first run's plan is then timed beside stock and every other launch, on the
typical contexts. Last, our kernels are slowed on purpose, and raced again.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sglang_wavefill.bench import emulate
from sglang_wavefill.bench.command import current_gpu
from sglang_wavefill.bench.dense import race as dense
from sglang_wavefill.bench.race import run_races
from sglang_wavefill.bench.racing import RaceBench
from sglang_wavefill.bench.sparse.baselines import baseline_for
from sglang_wavefill.bench.sparse.measure import Case, Workload, build_decoder
from sglang_wavefill.cli.races import add_race_arguments, races_of
from sglang_wavefill.ops.dense.decoder import DenseDecoder
from sglang_wavefill.ops.dense.plan import plan_dense
from sglang_wavefill.ops.sparse.decoder import SparseDecoder
from sglang_wavefill.ops.sparse.plan import candidate_launches
from sglang_wavefill.ops.sparse.reference import random_problem
from sglang_wavefill.ops.sparse.spec import TYPICAL
from sglang_wavefill.race.base import Race, ladder
from sglang_wavefill.race.cache import installed_versions
from sglang_wavefill.race.dense import DenseRace
from sglang_wavefill.race.process import Result, run_apart
from sglang_wavefill.race.sparse import SparseRace
from sglang_wavefill.settings import load_settings
from sglang_wavefill.tables.entries.base import Entry
from sglang_wavefill.tables.lookup import TunedTables

CLEAR_MARGIN = 1.05
SLOWDOWN = 8
Row = dict[str, Any]


def sweep_sparse(
    race: SparseRace, batches: Sequence[int], bench: RaceBench, tables: TunedTables
) -> Iterator[Row]:
    spec = race.spec
    decoder = build_decoder(bench, spec.heads, spec.layout, bench.as_sm120)
    planner = build_decoder(bench, spec.heads, spec.layout, bench.as_sm120, tables)
    for batch in batches:
        case, plan = Case(spec, batch, TYPICAL), planner.plan(batch, spec)
        problem = random_problem(spec.heads, case.lists(), bench.device, layout=spec.layout)
        workload = Workload(case, problem)
        launches = {plan.launch, *candidate_launches(bench.gpu, spec, batch, decoder.configs)}
        calls: dict[object, Any] = {
            launch: workload.calls(workload.ours(decoder, launch)) for launch in launches
        }
        calls[dense.STOCK] = workload.calls(baseline_for(race.stock, spec, race.engine)(problem))
        yield _row(race, batch, plan.route.ours, plan.launch, bench.in_turns(calls))


def sweep_dense(
    race: DenseRace, batches: Sequence[int], bench: RaceBench, tables: TunedTables
) -> Iterator[Row]:
    decoder = DenseDecoder(race.spec, bench.device, gpu=bench.gpu, selftest=False)
    baseline = dense.BASELINES[race.engine][race.stock]
    for batch in batches:
        plan = plan_dense(bench.gpu, race.spec, batch, tuned_tables=tables)
        parts = [*{plan.partitions, *dense.partitionings(decoder.plan(batch), thorough=True)}]
        typical = next(iter(dense.mixes(race, plan)))
        times = dense.time_mix(race, bench, decoder, plan, typical, parts, baseline)
        yield _row(race, batch, plan.route.ours, plan.partitions, times)


def _row(race: Race, batch: int, ours: bool, launch: object, us: dict[Any, float]) -> Row:
    ran = us[launch if ours else dense.STOCK]
    return {
        "race": str(race), "batch": batch, "ours": ours, "launches": len(us) - 1,
        "over_best": round(ran / min(us.values()), 3), "speedup": round(us[dense.STOCK] / ran, 3),
    }  # fmt: skip


SWEEPS: dict[type[Race], Callable[..., Iterator[Row]]] = {
    SparseRace: sweep_sparse,
    DenseRace: sweep_dense,
}


def slow_down(decoder: Any) -> None:
    """Make each of a decoder class's calls launch its kernels several times."""
    run = decoder.run
    decoder.run = lambda *given, **options: [run(*given, **options) for _ in range(SLOWDOWN)][-1]


def entries_of(results: Iterator[Result]) -> dict[tuple[str, int], Entry]:
    entries = {}
    for race, outcome in results:
        if isinstance(outcome, str):
            raise SystemExit(f"{race}: {outcome}")
        entries[str(race), outcome.batch] = outcome
    return entries


def disagreements(runs: Sequence[dict[tuple[str, int], Entry]]) -> list[Row]:
    """Return the cases whose route differed between runs, and whether any margin was clear."""
    rows = []
    for case in runs[0]:
        entries = [run[case] for run in runs if case in run]
        if len({entry.use_stock for entry in entries}) > 1:
            ratios = [round(entry.speedup, 3) for entry in entries if entry.speedup]
            clear = all(max(ratio, 1 / ratio) > CLEAR_MARGIN for ratio in ratios)
            rows.append({"case": case, "speedups": ratios, "clear": clear})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_race_arguments(parser)
    add = parser.add_argument
    add("--runs", type=int, default=10)
    add("--requests", type=int, default=256, help="the most that the server decodes")
    add("--cold", action="store_true", help="give each run a process, as a server does")
    add("--as-sm120", action="store_true", help="with sm120's variants and shared memory")
    add("--save", type=Path, required=True)
    parser.set_defaults(batch=[1, 3, 16, 24, 64, 80, 136, 256])
    args = parser.parse_args()

    gpu = current_gpu(load_settings())
    gpu = emulate.as_sm120(gpu) if args.as_sm120 else gpu
    bench = RaceBench(gpu, thorough=False)
    races = races_of(argparse.Namespace(**vars(args) | {"batch": ladder(args.requests)}), gpu)
    runs, seconds = [], []
    for _ in range(args.runs):
        started = time.monotonic()
        runs.append(entries_of(run_apart(races, gpu, 0) if args.cold else run_races(races, bench)))
        seconds.append(round(time.monotonic() - started, 1))

    (tables := TunedTables()).add(runs[0].values(), "the race")
    swept = [race for race in races if type(race) in SWEEPS]
    rows = [row for race in swept for row in SWEEPS[type(race)](race, args.batch, bench, tables)]
    slow_down(SparseDecoder)
    slow_down(DenseDecoder)
    slowed = entries_of(run_races([replace(race, batches=(1, 64)) for race in swept], bench))
    record = {
        "format_version": 1, "command": " ".join(sys.argv[1:]), "gpu": str(gpu),
        "versions": installed_versions(), "seconds": seconds, "cases": [*map(len, runs)],
        "stock_wins": [case for case, entry in runs[0].items() if entry.use_stock],
        "speedups": [[*case, round(entry.speedup or 0, 3)] for case, entry in runs[0].items()],
        "disagreements": disagreements(runs), "rows": rows,
        "ours_when_slowed": [case for case, entry in slowed.items() if not entry.use_stock],
    }  # fmt: skip
    args.save.write_text(json.dumps(record) + "\n")
    for name in ("seconds", "cases", "stock_wins", "disagreements", "ours_when_slowed"):
        print(name, record[name])
    print("worst over the best:", max(rows, key=lambda row: row["over_best"], default=None))
    print("least over stock:", min(rows, key=lambda row: row["speedup"], default=None))


if __name__ == "__main__":
    main()
