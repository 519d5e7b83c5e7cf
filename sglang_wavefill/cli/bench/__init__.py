"""Time our kernels beside every installed stock kernel and the read floor."""

import argparse
from pathlib import Path
from types import ModuleType

from ...bench.dense.mixes import MAX_BATCH, Mix, parse_mix
from ...bench.results import Provenance, family_of
from ...errors import BadInput
from ...planner.dense.models import DenseModel
from ...planner.layers import MAX_CONTEXT, TYPICAL_CONTEXT
from ...planner.models import load_model
from ..options import CHART_FORMATS, add_model_arguments, count, list_of, one_of, require_outputs
from . import dense, sparse

FAMILIES = {"sparse": sparse, "dense": dense}
LOAD_OPTIONS = ("--load", "--save", "--chart", "--json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds, stock = sparse.KINDS + dense.KINDS, dense.STOCK_KERNELS
    add("--tp", type=list_of(count()), help="ranks that share the heads (default: 4 for V4, or 1)")
    add("--batch", type=list_of(count(MAX_BATCH)), help="default: 1 to 256")
    add("--layer", type=list_of(one_of(kinds)), help=f"{', '.join(kinds)} (default: all)")
    add("--context", type=count(MAX_CONTEXT), help=f"of each request (default: {TYPICAL_CONTEXT})")
    add("--longest", type=count(MAX_CONTEXT), help="give one request this context instead")
    add("--mix", type=list_of(_mix), help="a dense model's batches, like 8x8192,32768+31x1024")
    add("--page-size", type=count(256), help="of a dense model's cache (default: 1)")
    add_model_arguments(parser)
    add("--stock", type=list_of(one_of(stock)), help=f"{', '.join(stock)} (default: all)")
    add("--sweep", action="store_true", help="also time targets 256 and 512, and V4's every launch")
    add("--no-tables", action="store_true", default=None, help="V4: plan by the cost model alone")
    add("--confine", type=count(), metavar="SMS", help="V4: run ours alone, on so many SMs")
    add("--as-sm120", action="store_true", default=None, help="V4: sm120's variants and residency")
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
    family, results = _load(args) if args.load else _measure(args)
    if args.save:
        args.save.write_text(results.model_dump_json() + "\n", encoding="utf-8")
    print(results.model_dump_json(indent=2) if args.json else family.report(results))
    if args.chart:
        family.draw(results, args.chart)


def _load(args: argparse.Namespace) -> tuple[ModuleType, Provenance]:
    given = (word.partition("=")[0] for word in args.words if word.startswith("--"))
    if measuring := [option for option in given if option not in LOAD_OPTIONS]:
        raise BadInput(f"--load shows whole files, and takes no {', '.join(measuring)}")
    family = FAMILIES[family_of(*args.load)]
    return family, family.load(*args.load)


def _measure(args: argparse.Namespace) -> tuple[ModuleType, Provenance]:
    model = load_model(args.model)
    family = dense if isinstance(model, DenseModel) else sparse
    return family, family.measure(args, model)
