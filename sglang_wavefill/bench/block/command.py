"""Chooses the cases of `wavefill bench --layer block`."""

import argparse
from collections.abc import Iterator
from functools import partial

from sglang_wavefill.bench import command as common
from sglang_wavefill.bench.dense.mixes import MAX_BATCH
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.selection import asks_for_block, block_pieces, refuse
from sglang_wavefill.models.sparse import SparseModel
from sglang_wavefill.settings import load_settings

from .results import BlockResults, load_block_results

BATCHES = (1, 2, 4, 8, 16, 32, 64, 96, 128)
STOCK_KERNELS = ("sglang", "sglang_fused_mhc")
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
    ranks = [block_pieces(args, model, tp) for tp in args.tp or [4]]
    refuse(args, "does not apply to the block", *NOT_OF_THE_BLOCK)
    row_counts = [batch * args.draft_tokens for batch in args.batch or BATCHES]
    if max(row_counts) > MAX_BATCH:
        raise BadInput(f"--batch times --draft-tokens is past {MAX_BATCH}")
    settings, baselines = load_settings(), common.baselines(args, STOCK_KERNELS, "the block")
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
