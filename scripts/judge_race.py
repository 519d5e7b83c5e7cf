"""Judges the race at start against a full sweep, on this GPU.

    SGLANG_WAVEFILL_SM_COUNT=114 judge_race.py --save v4.json --model deepseek-v4-flash --tp 4

It takes the options of `wavefill tune`. The race runs at all of a server's batch sizes. At each of
`--batch`, its plan is then timed beside stock and every other launch, on each context of the mix.
Last, our kernels are slowed on purpose, and raced again.

With several `--runs` it only repeats the race at `--batch`, and compares the routes.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sglang_wavefill.bench import emulate
from sglang_wavefill.bench.command import current_gpu
from sglang_wavefill.bench.dense import race as dense
from sglang_wavefill.bench.dense.race import STOCK
from sglang_wavefill.bench.race import run_races
from sglang_wavefill.bench.racing import RaceBench
from sglang_wavefill.bench.sparse import race as sparse
from sglang_wavefill.bench.sparse.baselines import baseline_for
from sglang_wavefill.bench.sparse.measure import build_decoder
from sglang_wavefill.cli.races import add_race_arguments, races_of
from sglang_wavefill.ops.dense.decoder import DenseDecoder
from sglang_wavefill.ops.dense.plan import plan_dense
from sglang_wavefill.ops.sparse.config import LaunchConfig
from sglang_wavefill.ops.sparse.decoder import SparseDecoder
from sglang_wavefill.ops.sparse.plan import candidate_launches
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.plan import is_measured
from sglang_wavefill.race.base import Race, graph_batches, ladder
from sglang_wavefill.race.cache import installed_versions
from sglang_wavefill.race.dense import DenseRace
from sglang_wavefill.race.indexer import IndexerRace
from sglang_wavefill.race.process import Result, run_apart
from sglang_wavefill.race.sparse import SparseRace
from sglang_wavefill.race.start import Runner
from sglang_wavefill.settings import load_settings
from sglang_wavefill.tables.entries.base import Entry, mean_us
from sglang_wavefill.tables.lookup import TunedTables

SLOWDOWN = 8
Row = dict[str, Any]


def sweep_sparse(
    race: SparseRace, batches: Sequence[int], bench: RaceBench, tables: TunedTables
) -> Iterator[Row]:
    spec, mix = race.spec, race.spec.context_mix()
    decoder = build_decoder(bench, spec.heads, spec.layout, bench.as_sm120)
    planner = build_decoder(bench, spec.heads, spec.layout, bench.as_sm120, tables)
    sample = sparse.sample_of(race, bench.device)
    for batch in batches:
        plan, times = planner.plan(batch, spec), {}
        launches = [plan.launch, *candidate_launches(bench.gpu, spec, batch, decoder.configs)]
        for contexts in mix:
            workload = sparse.workload_at(race, sample, batch, contexts)
            calls = {_name(each): workload.calls(workload.ours(decoder, each)) for each in launches}
            stock = baseline_for(race.stock, spec, race.engine)(workload.problem)
            times[contexts.name] = bench.in_turns(calls | {STOCK: workload.calls(stock)})
        schedule_us = sparse.schedule_share(bench, decoder, workload, launches)
        extra_us = {_name(each): schedule_us for each in launches if each.split.parts}
        ran = _name(plan.launch) if plan.route.ours else STOCK
        weights = {contexts.name: weight for contexts, weight in mix.items()}
        yield _row(race, batch, ran, weights, times, extra_us)


def _name(launch: LaunchConfig) -> str:
    return " ".join([launch.config.name, *(str(int(n)) for n in vars(launch.split).values())])


def sweep_dense(
    race: DenseRace, batches: Sequence[int], bench: RaceBench, tables: TunedTables
) -> Iterator[Row]:
    decoder = DenseDecoder(race.spec, bench.device, gpu=bench.gpu, selftest=False)
    baseline = dense.BASELINES[race.engine][race.stock]
    for batch in batches:
        plan = plan_dense(bench.gpu, race.spec, batch, tuned_tables=tables)
        parts = [*{plan.partitions, *dense.partitionings(decoder.plan(batch))}]
        weights = dense.mixes(race, plan)
        times = {m: dense.time_mix(race, bench, decoder, plan, m, parts, baseline) for m in weights}
        ran = plan.partitions if plan.route.ours else STOCK
        yield _row(race, batch, ran, weights, times, {})


def _row(
    race: Race, batch: int, ran: object, weights: Mapping[str, float],
    times: Mapping[str, dict[Any, float]], extra_us: dict[Any, float],
) -> Row:  # fmt: skip
    """Compare what `ran` with the best. `times` has one dict for each context, typical first."""
    typical, *_ = times.values()
    us = {each: [context[each] for context in times.values()] for each in typical}

    def mean(contender: object) -> float:
        own = {name: context[contender] for name, context in times.items()}
        return mean_us(weights, own, extra_us.get(contender, 0))

    return {
        "race": str(race), "batch": batch, "ran": ran,
        "over_best": round(mean(ran) / min(map(mean, us)), 3),
        "over_best_typical": round(typical[ran] / min(typical.values()), 3),
        "speedup": round(typical[STOCK] / typical[ran], 3),
        "weights": [*weights.values()], "us": us,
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


def repeat(races: Sequence[Race], batches: Sequence[int], runs: int, run: Runner) -> Row:
    """Return each case's speed-ups and how often it was ours. Print those whose route differed."""
    fewer = [replace(race, batches=(*sorted({*batches} & {*race.batches}),)) for race in races]
    results = [entries_of(run(fewer)) for _ in range(runs)]
    rows, differed = [], []
    for case in results[0]:
        entries = [result[case] for result in results if case in result]
        ours = sum(not entry.use_stock for entry in entries)
        speedups = [round(entry.speedup, 3) for entry in entries if entry.speedup]
        rows.append(row := {"case": case, "runs_ours": ours, "speedups": speedups})
        if 0 < ours < len(entries):
            differed.append(row)
    print(f"{len(differed)} of {len(rows)} routes differed between runs:", differed)
    return {"rows": rows}


def judge(races: Sequence[Race], batches: Sequence[int], bench: RaceBench, run: Runner) -> Row:
    started = time.monotonic()
    entries = entries_of(run(races))
    seconds = round(time.monotonic() - started, 1)

    (tables := TunedTables(fitted=is_measured(bench.gpu))).add(entries.values(), "the race")
    swept = [race for race in races if type(race) in SWEEPS]
    rows = [row for race in swept for row in SWEEPS[type(race)](race, batches, bench, tables)]
    slow_down(SparseDecoder)
    slow_down(DenseDecoder)
    slowed = entries_of(run_races([replace(race, batches=(1, 64)) for race in swept], bench))
    ours_when_slowed = [case for case, entry in slowed.items() if not entry.use_stock]

    wanted = sum(len(race.batches) for race in races)
    print(f"{len(entries)} of {wanted} cases in {seconds} s. Ours when slowed: {ours_when_slowed}")
    print("worst over the best:", max((row["over_best"] for row in rows), default=None))
    print("least over stock:", min((row["speedup"] for row in rows), default=None))
    return {
        "seconds": seconds, "cases": len(entries), "cases_wanted": wanted,
        "stock_wins": [case for case, entry in entries.items() if entry.use_stock],
        "speedups": [[*case, round(entry.speedup or 0, 3)] for case, entry in entries.items()],
        "rows": rows, "ours_when_slowed": ours_when_slowed,
    }  # fmt: skip


def server_races(args: argparse.Namespace, gpu: Gpu) -> list[Race]:
    every = graph_batches(args.requests, args.draft_tokens)
    return [
        replace(race, batches=ladder(max(race.batches))) if isinstance(race, IndexerRace) else race
        for race in races_of(argparse.Namespace(**vars(args) | {"batch": every}), gpu)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_race_arguments(parser)
    add = parser.add_argument
    add("--runs", type=int, default=1)
    add("--requests", type=int, default=256, help="the most that the server decodes")
    add("--cold", action="store_true", help="give each run a process, as a server does")
    add("--as-sm120", action="store_true", help="with sm120's variants and shared memory")
    add("--save", type=Path, required=True)
    parser.set_defaults(batch=[1, 3, 16, 24, 64, 80, 136, 256])
    args = parser.parse_args()

    gpu = current_gpu(load_settings())
    gpu = emulate.as_sm120(gpu) if args.as_sm120 else gpu
    races, bench = server_races(args, gpu), RaceBench(gpu, thorough=False)

    def run(chosen: Sequence[Race]) -> Iterator[Result]:
        return run_apart(chosen, gpu, 0) if args.cold else run_races(chosen, bench)

    record: Row = {
        "format_version": 1, "command": " ".join(sys.argv[1:]), "gpu": str(gpu),
        "versions": installed_versions(),
    }  # fmt: skip
    if args.runs > 1:
        record |= repeat(races, args.batch, args.runs, run)
    else:
        record |= judge(races, args.batch, bench, run)
    args.save.write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
