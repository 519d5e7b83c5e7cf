"""Time our kernels beside every installed stock kernel and the read floor."""

import argparse
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from sglang_wavefill.bench.dense.mixes import MAX_BATCH, Mix, parse_mix
from sglang_wavefill.bench.results import Provenance, family_of
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.checkpoint import load_model
from sglang_wavefill.models.selection import KINDS
from sglang_wavefill.planner.plan import MAX_CONTEXT, TYPICAL_CONTEXT

from .options import CHART_FORMATS, add_model_arguments, count, list_of, one_of, require_outputs

# Each has a folder in bench/, whose command.py is as sglang_wavefill.bench.command describes.
# Where several say that they are chosen, the last is, so none need know of those after it.
OPERATIONS = ("sparse", "dense", "indexer", "block")
COMMANDS = {name: import_module(f"sglang_wavefill.bench.{name}.command") for name in OPERATIONS}
LOAD_OPTIONS = ("--load", "--save", "--chart", "--json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    stock = dict.fromkeys(name for each in COMMANDS.values() for name in each.STOCK_KERNELS)
    add(
        "--tp", type=list_of(count()), help="ranks that share the heads (default: 4, or 1 if dense)"
    )
    add("--batch", type=list_of(count(MAX_BATCH)), help="default: 1 to 256; the block, to 128")
    add("--layer", type=list_of(one_of(KINDS)), help=f"{', '.join(KINDS)} (default: attention)")
    add(
        "--context",
        type=list_of(count(MAX_CONTEXT)),
        help=f"of each request (default: {TYPICAL_CONTEXT}); a list for the indexer",
    )
    add("--longest", type=count(MAX_CONTEXT), help="give one request this context instead")
    add("--uneven", action="store_true", default=None, help="the indexer: also time uneven lengths")
    add("--mix", type=list_of(_mix), help="a dense model's batches, like 8x8192,32768+31x1024")
    add("--page-size", type=count(256), help="of a dense model's cache (default: 1)")
    add_model_arguments(parser)
    add("--stock", type=list_of(one_of(stock)), help=f"{', '.join(stock)} (default: all)")
    add("--sweep", action="store_true", help="also time fixed targets and other launches")
    add("--no-tables", action="store_true", default=None, help="sparse: use no tuned tables")
    add("--confine", type=count(), metavar="SMS", help="sparse: run ours alone, on so many SMs")
    add("--as-sm120", action="store_true", default=None, help="as sm120 would plan")
    add("--save", type=Path, metavar="FILE", help="write the results as JSON")
    add("--chart", type=Path, metavar="FILE", help=f"draw a chart: {', '.join(CHART_FORMATS)}")
    add("--load", type=Path, nargs="+", metavar="FILE", help="show saved results, and time nothing")


def _mix(text: str) -> Mix:
    try:
        return parse_mix(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(args: argparse.Namespace) -> None:
    require_outputs(args.chart, args.save)
    stages = _load(args) if args.load else _measure(args)
    results = None
    try:
        for results in stages:
            # A kernel may yet kill the process. A pipe, though, can be written only once.
            if args.save and (args.save.is_file() or not args.save.exists()):
                _save(results, args.save)
    finally:
        if results:
            if args.save and not args.save.is_file():
                _save(results, args.save)
            print(results.model_dump_json(indent=2) if args.json else results.report())
    if results and args.chart:
        results.draw(args.chart)


def _save(results: Provenance, path: Path) -> None:
    path.write_text(results.model_dump_json() + "\n", encoding="utf-8")


def _load(args: argparse.Namespace) -> Iterable[Provenance]:
    given = (word.partition("=")[0] for word in args.words if word.startswith("--"))
    if measuring := [option for option in given if option not in LOAD_OPTIONS]:
        raise BadInput(f"--load shows whole files, and takes no {', '.join(measuring)}")
    return [COMMANDS[family_of(args.load, OPERATIONS)].load(*args.load)]


def _measure(args: argparse.Namespace) -> Iterable[Provenance]:
    model = load_model(args.model)
    command = next(each for each in reversed(COMMANDS.values()) if each.is_chosen(args, model))
    stages: Iterable[Provenance] = command.measure(args, model)
    return stages
