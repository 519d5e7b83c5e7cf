"""Time our kernels beside every installed stock kernel and the read floor."""

import argparse
import shlex
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from .. import __version__
from ..bench.results import OURS, READ_FLOOR, Results, Row, load_results, summarise
from ..errors import BadInput, Unsupported
from ..planner.layers import LAYER_KINDS, TYPICAL_CONTEXT
from ..planner.models import MAX_CONTEXT, load_model
from ..settings import load_settings
from .options import add_model_arguments, count, list_of, one_of
from .table import format_table

BATCHES = "1,2,4,8,16,24,32,40,48,56,64,72,80,88,96,112,128,136,144,160,192,224,256"
MAX_BATCH = 4_096
STOCK_KERNELS = ("flashmla", "flashinfer", "sglang_triton")
PACKAGES = ("torch", "triton", "sglang", "sglang-kernel", "sgl-flash-mla", "flashinfer-python")
CHART_FORMATS = (".png", ".svg", ".pdf")
LOAD_OPTIONS = ("--load", "--save", "--chart", "--json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tp", type=list_of(count()), default="4", help="ranks that share the heads (default: 4)")
    add("--batch", type=list_of(count(MAX_BATCH)), default=BATCHES, help="default: 1 to 256")
    add("--layer", type=list_of(one_of(LAYER_KINDS.values())), default="swa,c4,c128")
    add("--context", type=count(MAX_CONTEXT), help=f"of each request (default: {TYPICAL_CONTEXT})")
    add("--longest", type=count(MAX_CONTEXT), help="give one request this context instead")
    add_model_arguments(parser)
    add("--stock", type=list_of(one_of(STOCK_KERNELS)), default=list(STOCK_KERNELS),
        help=f"{', '.join(STOCK_KERNELS)} (default: all that are installed)")  # fmt: skip
    add("--sweep", action="store_true", help="also time every split, and targets 256 and 512")
    add("--save", type=Path, metavar="FILE", help="write the results as JSON")
    add("--chart", type=Path, metavar="FILE", help=f"draw a chart: {', '.join(CHART_FORMATS)}")
    add(
        "--load",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="show saved results, and measure nothing",
    )


def run(args: argparse.Namespace) -> None:
    _check_outputs(args)
    results = _load(args) if args.load else _measure(args)
    if args.save:
        args.save.write_text(results.model_dump_json() + "\n", encoding="utf-8")
    print(results.model_dump_json(indent=2) if args.json else _report(results))
    if args.chart:
        from ..bench.chart import draw_chart

        draw_chart(results, args.chart)


def _check_outputs(args: argparse.Namespace) -> None:
    """Before measuring, so that no run is lost to a slip in its last step."""
    for path in filter(None, (args.save, args.chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise BadInput(f"{path} must be a file in a folder that exists")
    if args.chart and args.chart.suffix.lower() not in CHART_FORMATS:
        raise BadInput(f"--chart {args.chart} must end in one of {', '.join(CHART_FORMATS)}")
    if args.chart and not find_spec("matplotlib"):
        raise BadInput("--chart needs matplotlib: pip install matplotlib")


def _load(args: argparse.Namespace) -> Results:
    given = (word.partition("=")[0] for word in args.words if word.startswith("--"))
    if measuring := [option for option in given if option not in LOAD_OPTIONS]:
        raise BadInput(f"--load shows whole files, and takes no {', '.join(measuring)}")
    return load_results(*args.load)


def _measure(args: argparse.Namespace) -> Results:
    settings, model = load_settings(), load_model(args.model)
    limit = args.context_limit or model.max_position_embeddings
    context = args.context or min(TYPICAL_CONTEXT, limit)
    longest = args.longest or context
    if not context <= longest <= limit:
        raise BadInput(f"expected --context {context} <= --longest {longest} <= the limit, {limit}")
    layers = [x for tp in args.tp for x in model.layers(tp, limit) if x.kind in args.layer]
    if not layers:
        raise BadInput(f"--layer: {args.model} has no {' or '.join(args.layer)} layers")

    import torch

    from ..bench.sparse import Case, SparseBench
    from ..kernels.primitives import INTERPRETED

    if INTERPRETED or not torch.cuda.is_available():
        raise Unsupported("timing needs a GPU and no TRITON_INTERPRET; try `wavefill demo`")
    bench = SparseBench(settings, args.stock)
    cases = [Case(layer, batch, context, longest) for layer in layers for batch in args.batch]
    rows: list[Row] = []
    for case in cases:
        if sys.stderr.isatty():
            print(f"measuring {len(rows) + 1} of {len(cases)}", end="\r", file=sys.stderr)
        try:
            rows.append(bench.measure(case, args.sweep))
        except torch.OutOfMemoryError:
            raise Unsupported(
                f"the GPU has too little free memory for batch {case.batch}"
            ) from None
    installed = {name: d.version for name in PACKAGES for d in metadata.distributions(name=name)}
    return Results(
        command=shlex.join(["wavefill", *args.words]),
        gpu=str(bench.gpu),
        versions={OURS: __version__} | installed,
        skipped=bench.skipped,
        rows=rows,
    )


def _report(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    lines = [f"{results.gpu}; {versions}", f"Microseconds per layer, from: {results.command}"]
    lines.append(format_table([_as_cells(row) for row in results.rows]))
    for heads in sorted({row.heads for row in results.rows}):
        rows = [row for row in results.rows if row.heads == heads]
        if speed_ups := [row.speed_up for row in rows if row.speed_up]:
            lines.append(f"{heads} heads, speed-up over the fastest stock: {summarise(speed_ups)}")
        if swept := [row for row in rows if row.sweep]:
            gaps = (row.us[OURS] / min(trial.us for trial in row.sweep) for row in swept)
            lines.append(f"{heads} heads, time over the sweep's best: {summarise(gaps)}")
        for target in dict.fromkeys(target for row in rows for target in row.fixed_target_us):
            timed = [row for row in rows if target in row.fixed_target_us]
            gains = (row.fixed_target_us[target] / row.us[OURS] for row in timed)
            lines.append(f"{heads} heads, speed-up over TARGET_CTAS={target}: {summarise(gains)}")
    lines += [f"Skipped {name}: {why}" for name, why in results.skipped.items()]
    return "\n".join(lines)


def _as_cells(row: Row) -> dict[str, object]:
    cells: dict[str, object] = {"layer": row.layer, "heads": row.heads, "batch": row.batch}
    cells |= {"BLOCK_H": row.block_h, "NSPLIT": row.nsplit}
    cells |= {name.replace(READ_FLOOR, "read floor"): f"{us:.1f}" for name, us in row.us.items()}
    if row.speed_up:
        cells["speed-up"] = f"{row.speed_up:.2f}x"
    return cells | {"route when timed": row.route}
