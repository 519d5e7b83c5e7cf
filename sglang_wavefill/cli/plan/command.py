"""Show the launch that each layer kind and batch would get. Needs no GPU."""

import argparse
from dataclasses import asdict, replace

from sglang_wavefill.cli.options import (
    KINDS,
    add_model_arguments,
    count,
    list_of,
    number_in,
    one_of,
    or_auto,
)
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.checkpoint import load_model
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.ops.indexer.config import KEY_BLOCKS, WARP_COUNTS
from sglang_wavefill.ops.sparse.config import BLOCK_HS, MAX_NSPLIT
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.settings import load_settings, unfit_indexer_overrides

from . import dense, sparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", type=one_of(GPUS), required=True, help=", ".join(GPUS))
    parser.add_argument("--tp", type=count(), default=1, help="ranks that share the heads")
    parser.add_argument("--batch", type=list_of(count()), default="1,8,32,48,64,80,96,128,256")
    parser.add_argument(
        "--layer", type=list_of(one_of(KINDS)), help=f"{', '.join(KINDS)} (default: attention)"
    )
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
        "--block-h": number_in(BLOCK_HS),
        "--ctas-per-sm": count(32),
        "--sm-count": count(),
        "--indexer-block": number_in(KEY_BLOCKS),
        "--indexer-warps": number_in(WARP_COUNTS),
    }
    for flag, parse in what_ifs.items():
        what_if.add_argument(flag, type=or_auto(parse), default=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    settings, given = load_settings(), vars(args)
    if "indexer_block" in given:
        given["key_block"] = given["indexer_block"]
    overrides = replace(
        settings.overrides, **{name: given[name] for name in asdict(Overrides()) if name in given}
    )
    if problem := unfit_indexer_overrides(overrides, "--indexer-block", "--indexer-warps"):
        raise BadInput(problem)
    gpu = GPUS[args.gpu]
    gpu = replace(gpu, sms=given.get("sm_count", settings.sm_count) or gpu.sms)
    model = load_model(args.model)
    if isinstance(model, DenseModel):
        dense.show(args, model, gpu, overrides)
    else:
        sparse.show(args, model, gpu, overrides, settings.tuned_dir)
