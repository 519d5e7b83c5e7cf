"""`wavefill bench` on a DeepSeek-V4 model."""

import argparse
from functools import partial
from pathlib import Path

from ...bench.results import OURS, Results, Row, load_results, summarise
from ...errors import BadInput
from ...planner.layers import LAYER_KINDS, Contexts
from ...planner.models import Model
from ...planner.tables.shelf import whole_shelf
from ...settings import load_settings
from ..options import refuse
from ..table import format_table
from . import common

KINDS = tuple(LAYER_KINDS.values())
STOCK_KERNELS = ("flashmla", "flashinfer", "sglang_triton")
load = load_results


def measure(args: argparse.Namespace, model: Model) -> Results:
    refuse(args, "is for dense models", "--mix", "--page-size", "--kv-cache-dtype")
    if others := [name for name in args.stock or () if name not in STOCK_KERNELS]:
        raise BadInput(f"--stock {','.join(others)} has no kernel for DeepSeek-V4")
    if args.confine:
        refuse(args, "cannot be timed with --confine", "--stock")
    settings, limit = load_settings(), args.context_limit or model.max_position_embeddings
    contexts = Contexts(*common.contexts(args, limit))
    layers = common.chosen(args, [x for tp in args.tp or [4] for x in model.layers(tp, limit)])
    common.require_gpu()

    import triton

    from ...bench.sparse import SparseBench
    from ...bench.workload import Case

    # A stock kernel plans for the whole card, so to confine it would be unfair.
    rivals = () if args.confine else args.stock or STOCK_KERNELS
    bench = SparseBench(settings, rivals, args.confine, bool(args.as_sm120))
    if not (args.no_tables or args.confine or args.as_sm120):
        bench.shelf = whole_shelf(bench.gpu, triton.__version__, settings.tuned_dir)
    cases = [
        (f"batch {batch}", partial(bench.measure, Case(layer, batch, contexts), args.sweep))
        for layer in layers
        for batch in args.batch or common.BATCHES
    ]
    return Results(rows=common.measure_all(cases), **common.provenance(args, bench))


def report(results: Results) -> str:
    lines = [format_table([_as_cells(row) for row in results.rows])]
    for heads in sorted({row.heads for row in results.rows}):
        rows = [row for row in results.rows if row.heads == heads]
        lines += common.over_stock(f"{heads} heads", rows)
        if swept := [row for row in rows if row.sweep]:
            gaps = (row.us[OURS] / min(trial.us for trial in row.sweep) for row in swept)
            lines.append(f"{heads} heads, time over the sweep's best: {summarise(gaps)}")
        lines += common.over_fixed_targets(f"{heads} heads", rows)
    return common.framed(results, lines)


def draw(results: Results, path: Path) -> None:
    from ...bench.chart import draw_chart

    draw_chart(results, path)


def _as_cells(row: Row) -> dict[str, object]:
    cells: dict[str, object] = {"layer": row.layer, "heads": row.heads, "batch": row.batch}
    cells |= {"BLOCK_H": row.block_h, "NSPLIT": row.nsplit}
    cells |= {"launch": f"{row.variant} {row.cut.brief}"} if row.variant else {}
    return cells | common.time_cells(row) | {"route when timed": row.route}
