"""`wavefill bench` on the attention of a DeepSeek-V4 or DSA model."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from sglang_wavefill.bench.results import OURS, summarise
from sglang_wavefill.bench.sparse.results import SparseResults, SparseRow, load_sparse_results
from sglang_wavefill.cli.options import context_limit, refuse, sparse_specs
from sglang_wavefill.models.sparse import DsaModel, SparseModel
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.devices import SM90, Architecture
from sglang_wavefill.printing import format_table
from sglang_wavefill.settings import load_settings

from . import common

# By layout. The first is SGLang's default on sm90.
STOCK_KERNELS = {
    "v4": ("flashmla", "flashinfer", "sglang_triton"),
    "dsa": ("flashmla", "flashinfer"),
    "dsa_bf16": ("fa3", "flashmla"),
}
load = load_sparse_results


def stock_kernels(model: SparseModel) -> list[str]:
    """On any of its layouts."""
    layouts = ("dsa", "dsa_bf16") if isinstance(model, DsaModel) else ("v4",)
    return list(dict.fromkeys(name for layout in layouts for name in STOCK_KERNELS[layout]))


def measure(args: argparse.Namespace, model: SparseModel) -> Iterator[SparseResults]:
    def specs_on(sm: Architecture) -> list[SparseSpec]:
        return [spec for tp in args.tp or [4] for spec in sparse_specs(args, model, tp, sm)]

    refuse(args, "is for dense models", "--mix", "--page-size")
    common.baselines(args, stock_kernels(model), f"the attention of {args.model}")
    if args.confine:
        refuse(args, "cannot be timed with --confine", "--stock")
    settings, contexts = load_settings(), common.contexts(args, context_limit(args, model))
    specs_on(SM90)  # A bad option is named even where there is no GPU.
    common.require_gpu()

    from sglang_wavefill.bench.sparse.measure import Case, SparseBench

    bench = SparseBench(settings, (), args.confine, bool(args.as_sm120))
    specs = specs_on(bench.gpu.architecture)
    if not args.confine:  # A stock kernel plans for the whole card, which would be unfair to it.
        bench.baselines = list(args.stock or STOCK_KERNELS[specs[0].layout])
    if not (args.no_tables or args.confine or args.as_sm120):
        bench.tuned_tables = common.tables_for(bench, settings)
    cases = [
        Case(spec, batch, contexts, args.draft_tokens)
        for spec in specs
        for batch in args.batch or common.BATCHES
    ]
    sized = [(f"batch {case.batch}", partial(bench.measure, case, args.sweep)) for case in cases]
    return common.measure_all(SparseResults, sized, args, bench)


def report(results: SparseResults) -> str:
    lines = [format_table([_as_cells(row) for row in results.rows])]
    for heads, form in sorted({(row.heads, row.form) for row in results.rows}):
        rows = [row for row in results.rows if (row.heads, row.form) == (heads, form)]
        label = f"{heads} heads{form}"
        lines += common.over_stock(label, rows)
        if rows[0].layout:
            lines += common.over_each_stock(label, rows)
        if swept := [row for row in rows if row.sweep]:
            gaps = (row.us[OURS] / min(trial.us for trial in row.sweep) for row in swept)
            lines.append(f"{label}, time over the sweep's best: {summarise(gaps)}")
        lines += common.over_fixed_targets(label, rows)
    return common.framed(results, lines)


def draw(results: SparseResults, path: Path) -> None:
    from sglang_wavefill.bench.sparse.chart import draw_sparse_chart

    draw_sparse_chart(results, path)


def _as_cells(row: SparseRow) -> dict[str, object]:
    cells: dict[str, object] = {"layer": row.layer + row.form, "heads": row.heads}
    cells |= {"batch": row.batch, "BLOCK_H": row.block_h, "NSPLIT": row.nsplit}
    cells |= {"launch": f"{row.variant} {row.split.brief}"} if row.variant else {}
    return cells | common.time_cells(row) | {"route when timed": row.route}
