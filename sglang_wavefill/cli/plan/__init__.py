"""Show the launch that each layer kind and batch would get. Needs no GPU."""

import argparse
from dataclasses import asdict, replace

from ...planner.dense.models import DenseModel
from ...planner.devices import GPUS
from ...planner.grid import MAX_NSPLIT
from ...planner.models import load_model
from ...planner.pins import Pins
from ...planner.variants import BLOCK_HS
from ...settings import load_settings
from ..options import add_model_arguments, count, list_of, one_of, or_auto
from . import dense, sparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", type=one_of(GPUS), required=True, help=", ".join(GPUS))
    parser.add_argument("--tp", type=count(), default=1, help="ranks that share the heads")
    parser.add_argument("--batch", type=list_of(count()), default="1,8,32,48,64,80,96,128,256")
    add_model_arguments(parser)
    parser.add_argument(
        "--triton", type=str.strip, help="whose tuned tables apply (default: the installed version)"
    )
    parser.add_argument("--explain", action="store_true", help="add a sentence on each plan")
    what_if = parser.add_argument_group(
        "what-ifs", "Each overrides its SGLANG_WAVEFILL_ variable; `auto` clears it."
    )
    what_ifs = {
        "--target-ctas": count(),
        "--nsplit": count(MAX_NSPLIT),
        "--block-h": _block_h,
        "--ctas-per-sm": count(32),
        "--sm-count": count(),
    }
    for flag, parse in what_ifs.items():
        what_if.add_argument(flag, type=or_auto(parse), default=argparse.SUPPRESS)


def _block_h(text: str) -> int:
    return int(one_of([str(block_h) for block_h in BLOCK_HS])(text))


def run(args: argparse.Namespace) -> None:
    settings, given = load_settings(), vars(args)
    pins = replace(settings.pins, **{name: given[name] for name in asdict(Pins()) if name in given})
    gpu = GPUS[args.gpu]
    gpu = replace(gpu, sms=given.get("sm_count", settings.sm_count) or gpu.sms)
    model = load_model(args.model)
    if isinstance(model, DenseModel):
        dense.show(args, model, gpu, pins)
    else:
        sparse.show(args, model, gpu, pins, settings.tuned_dir)
