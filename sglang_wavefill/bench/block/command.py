"""Chooses the block's cases for `wavefill bench`, and its races for `wavefill tune`."""

import argparse
from collections.abc import Iterator
from functools import partial

from sglang_wavefill.bench import command as common
from sglang_wavefill.bench.dense.mixes import MAX_BATCH
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.selection import asks_for_block, block_pieces, refuse
from sglang_wavefill.models.sparse import SparseModel
from sglang_wavefill.ops.block.spec import PieceSpec, as_in_vllm
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.race.base import EngineName, Race
from sglang_wavefill.race.block import FUSED_MHC, SGLANG, STOCK_KERNELS, VLLM, piece_races
from sglang_wavefill.race.cache import installed_versions
from sglang_wavefill.settings import load_settings

from .results import BlockResults, load_block_results

BATCHES = (1, 2, 4, 8, 16, 32, 64, 96, 128)
IN_SGLANG = (SGLANG, FUSED_MHC)
PACKAGES = (*common.PACKAGES, "sgl-deep-gemm", "tilelang")
NOT_OF_THE_BLOCK = (
    *("--context", "--longest", "--uneven", "--mix", "--context-limit"),
    *("--kv-cache-dtype", "--page-size", "--no-tables", "--confine", "--as-sm120"),
)
load = load_block_results


def is_chosen(args: argparse.Namespace, model: object) -> bool:
    return asks_for_block(args)


def measure(args: argparse.Namespace, model: SparseModel | DenseModel) -> Iterator[BlockResults]:
    if len(args.layer) > 1:
        raise BadInput("--layer block has results of its own, and goes with no other layer")
    baselines = common.baselines(args, STOCK_KERNELS, "the block") if args.stock else IN_SGLANG
    if VLLM in baselines and len(baselines) > 1:
        raise BadInput(f"--stock {VLLM} has pieces of its own, and goes with no other")
    ranks = [_pieces(args, model, tp, VLLM in baselines) for tp in args.tp or [4]]
    refuse(args, "does not apply to the block", *NOT_OF_THE_BLOCK)
    row_counts = [batch * args.draft_tokens for batch in args.batch or BATCHES]
    if max(row_counts) > MAX_BATCH:
        raise BadInput(f"--batch times --draft-tokens is past {MAX_BATCH}")
    settings = load_settings()
    common.require_gpu()

    from .measure import CHAIN, BlockBench, Case  # It imports torch.

    bench = BlockBench(settings, baselines)
    cases = [
        Case(pieces, name, rows)
        for pieces in ranks
        for name in (*(spec.kind for spec in pieces), CHAIN)
        for rows in row_counts
    ]
    sized = [(str(case), partial(bench.measure, case, args.sweep)) for case in cases]
    return common.measure_all(BlockResults, sized, args, bench, PACKAGES)


def races(
    args: argparse.Namespace, model: SparseModel | DenseModel, engine: EngineName, gpu: Gpu
) -> list[Race]:
    """Return the races of a server of this model. They have row counts of their own."""
    if args.layer and not asks_for_block(args):
        return []
    try:
        ranks = [_pieces(args, model, tp, engine == VLLM) for tp in args.tp]
    except BadInput:
        if args.layer:
            raise
        return []
    # SGLang joins each post to the next pre from 0.5.18.
    apart = installed_versions().get("sglang", "").startswith("0.5.17")
    named = (name for name in args.stock or () if name in IN_SGLANG)
    fused = engine == SGLANG and next(named, SGLANG if apart else FUSED_MHC) == FUSED_MHC
    of_ranks = (race for pieces in ranks for race in piece_races(pieces, gpu, engine, fused))
    return [*dict.fromkeys(of_ranks)]


def _pieces(
    args: argparse.Namespace, model: SparseModel | DenseModel, tp: int, in_vllm: bool
) -> list[PieceSpec]:
    pieces = block_pieces(args, model, tp)
    return as_in_vllm(pieces) if in_vllm else pieces
