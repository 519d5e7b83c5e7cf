"""`wavefill bench --layer indexer`."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from sglang_wavefill.bench.indexer.results import (
    TIE,
    IndexerResults,
    IndexerRow,
    load_indexer_results,
)
from sglang_wavefill.bench.results import OURS, READ_FLOOR, summarise
from sglang_wavefill.cli.options import context_limit, refuse
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.sparse import SparseModel
from sglang_wavefill.ops.indexer.config import KernelConfig
from sglang_wavefill.printing import format_table
from sglang_wavefill.settings import load_settings

from . import common

STOCK_KERNELS = ("deepgemm", "tilelang")
PACKAGES = (*common.PACKAGES, "sgl-deep-gemm", "tilelang")
load = load_indexer_results


def measure(args: argparse.Namespace, model: SparseModel) -> Iterator[IndexerResults]:
    if len(args.layer) > 1:
        raise BadInput("--layer indexer has results of its own, and goes with no other layer")
    of_attention = ("--tp", "--kv-cache-dtype", "--mix", "--page-size", "--confine", "--as-sm120")
    refuse(args, "does not apply to the indexer", *of_attention)
    settings, baselines = load_settings(), common.baselines(args, STOCK_KERNELS, "the indexer")
    spec, limit = model.indexer(args.draft_tokens), context_limit(args, model)
    every_contexts = list(common.each_contexts(args, limit))
    common.require_gpu()

    from sglang_wavefill.bench.indexer.measure import Case, IndexerBench

    bench = IndexerBench(settings, baselines)
    if not args.no_tables:
        bench.tuned_tables = common.tables_for(bench, settings)
    cases = [
        Case(spec, batch, contexts, limit, uneven)
        for contexts in every_contexts
        for uneven in ((False, True) if args.uneven else (False,))
        for batch in args.batch or common.BATCHES
    ]
    sized = [(str(c), partial(bench.measure, c, model.index_topk, args.sweep)) for c in cases]
    return common.measure_all(IndexerResults, sized, args, bench, PACKAGES)


def report(results: IndexerResults) -> str:
    lines: list[str] = []
    for case in dict.fromkeys(row.case for row in results.rows):
        rows = [row for row in results.rows if row.case == case]
        lines += ["", f"{case}:", format_table([_as_cells(row) for row in rows])]
        lines += [*common.over_stock(case, rows), *common.over_each_stock(case, rows)]
        if floors := [row.us[OURS] / row.us[READ_FLOOR] for row in rows if READ_FLOOR in row.us]:
            lines.append(f"{case}, time over the read floor: {summarise(floors)}")
        lines += _by_config(case, [row for row in rows if row.sweep])
    same = sum(map(_has_the_same_top_k, results.rows))
    lines += [
        "",
        f"Our top-k is the reference's, ties aside, in {same} of {len(results.rows)} rows.",
    ]
    return common.framed(results, lines)


def draw(results: IndexerResults, path: Path) -> None:
    from sglang_wavefill.bench.indexer.chart import draw_indexer_chart

    draw_indexer_chart(results, path)


def _by_config(case: str, rows: Sequence[IndexerRow]) -> Iterator[str]:
    gaps: dict[KernelConfig, list[float]] = {}
    for row in rows:
        best = min(trial.us for trial in row.sweep)
        for trial in row.sweep:
            gaps.setdefault(trial.tiling, []).append(trial.us / best)
    for config, each in gaps.items():
        yield f"{case}, {config}, time over the sweep's best: {summarise(each)}"


def _has_the_same_top_k(row: IndexerRow) -> bool:
    return OURS in row.top_k_gap and row.top_k_gap[OURS] <= TIE


def _as_cells(row: IndexerRow) -> dict[str, object]:
    return {
        "batch": row.batch,
        "tiling": row.tiling,
        **common.time_cells(row),
        "error": f"{row.relative_error[OURS]:.0e}" if OURS in row.relative_error else "-",
        "top-k": "same" if _has_the_same_top_k(row) else "DIFFERS",
        "route when timed": row.route,
    }
