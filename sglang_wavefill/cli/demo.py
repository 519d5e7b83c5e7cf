"""With a GPU, a brief benchmark. Without one, a plan, and the kernel in Triton's interpreter."""

import argparse
import os
from types import ModuleType

from ..errors import Unsupported
from . import bench, plan

BRIEF_BENCH = "--tp 4 --layer c4,c128 --batch 1,8,32,64,96,128,136,256"
OFFLINE_PLAN = "--gpu rtx-pro-6000 --model deepseek-v4-flash --tp 4 --batch 1,48,64,80,96"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="use the interpreter even with a GPU")


def run(args: argparse.Namespace) -> None:
    import torch

    if torch.cuda.is_available() and not args.cpu and os.environ.get("TRITON_INTERPRET") != "1":
        _show("bench", bench, BRIEF_BENCH)
        return
    _show("plan", plan, OFFLINE_PLAN)
    _interpret()


def _show(name: str, command: ModuleType, options: str) -> None:
    print(f"$ wavefill {name} {options}", flush=True)
    parser, words = argparse.ArgumentParser(), options.split()
    command.add_arguments(parser)
    command.run(parser.parse_args(words, argparse.Namespace(words=[name, *words])))


def _interpret() -> None:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as kernels are defined, just below.
    from ..decode.sparse import sparse_decode
    from ..decode.synthetic import SM_SCALE, ListShape, random_problem
    from ..decode.verdict import TOLERANCE, relative_error

    print("\nA C4 layer at 16 heads, in Triton's interpreter: requests of 640, 46 and 0 keys.")
    lists = [ListShape(256, 128, (128, 37, 0)), ListShape(64, 512, (512, 9, 0))]
    problem = random_problem(16, lists, "cpu")
    q, caches, reference = problem.q, problem.caches, problem.reference()
    for nsplit in (1, 4):
        result = sparse_decode(q, caches, sm_scale=SM_SCALE, sinks=problem.sinks, nsplit=nsplit)
        error = relative_error(result, reference)
        print(f"NSPLIT={nsplit}: relative error {error:.1e} against float64 (limit {TOLERANCE})")
        if error > TOLERANCE:
            raise Unsupported("the kernel does not match the reference")
    print("Nothing was timed: that needs a GPU.")
