"""Turns the options of `wavefill tune` and `report` into the races of a server of that model."""

import argparse
from importlib.util import find_spec
from typing import get_args

from sglang_wavefill.bench.block import command as block
from sglang_wavefill.bench.dense import command as dense
from sglang_wavefill.bench.indexer import command as indexer
from sglang_wavefill.bench.sparse import command as sparse
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.checkpoint import load_model
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.selection import KINDS
from sglang_wavefill.ops.sparse.config import MAX_BALANCED_BATCH
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.race.base import GRAPH_BATCHES, SPECULATIVE_BATCHES, EngineName, Race

from .options import add_model_arguments, count, list_of, one_of

OPERATIONS = sparse, indexer, dense, block
ENGINES = get_args(EngineName)
# A verify with more tokens than this takes long to tune, and much memory.
MAX_DEFAULT_TOKENS = 1_024


def add_engine_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine", type=one_of(ENGINES), default=next(filter(find_spec, ENGINES), ENGINES[0]),
        help=f"whose kernels to race: {' or '.join(ENGINES)} (default: the one installed)",
    )  # fmt: skip


def add_race_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    stock_names = [*dict.fromkeys(name for each in OPERATIONS for name in each.STOCK_KERNELS)]
    add("--tp", type=list_of(count()), help="ranks that share the heads (default: 4; if dense, 1)")
    add("--batch", type=list_of(count(MAX_BALANCED_BATCH)), help="default: SGLang's, 1 to 512")
    add("--layer", type=list_of(one_of(KINDS)), help=f"{', '.join(KINDS)} (default: all)")
    add_model_arguments(parser)
    add_engine_argument(parser)
    add("--stock", type=list_of(one_of(stock_names)), help="kernels (default: the engine's)")


def races_of(args: argparse.Namespace, gpu: Gpu) -> list[Race]:
    """Return the races that the options choose, or raise `BadInput` for options that conflict."""
    model, tokens = load_model(args.model), args.draft_tokens
    verified = [n for n in SPECULATIVE_BATCHES if n * tokens <= MAX_DEFAULT_TOKENS]
    batches = args.batch or (verified if tokens > 1 else GRAPH_BATCHES)
    if max(batches) * tokens > MAX_BALANCED_BATCH:
        raise BadInput(f"--batch times --draft-tokens is past {MAX_BALANCED_BATCH}")
    tp = args.tp or [1 if isinstance(model, DenseModel) else 4]
    whole = argparse.Namespace(**vars(args) | {"batch": batches, "tp": tp})
    races = [race for each in OPERATIONS for race in each.races(whole, model, args.engine, gpu)]
    if unused := set(args.stock or ()) - {race.stock for race in races}:
        raise BadInput(f"--stock {', '.join(sorted(unused))} runs none of these layers")
    if isinstance(model, DenseModel) and not races:
        raise BadInput(f"--layer: {args.model} has no {' or '.join(args.layer)} layers")
    return [*dict.fromkeys(races)]
