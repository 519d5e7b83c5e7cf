"""Chooses the cases of `wavefill bench --layer indexer`."""

import argparse
from collections.abc import Iterator
from functools import partial

from sglang_wavefill.bench import command as common
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.selection import INDEXER, context_limit, refuse
from sglang_wavefill.models.sparse import SparseModel
from sglang_wavefill.settings import load_settings

from .results import (
    IndexerResults,
    load_indexer_results,
)

STOCK_KERNELS = ("deepgemm", "tilelang")
PACKAGES = (*common.PACKAGES, "sgl-deep-gemm", "tilelang")
load = load_indexer_results


def is_chosen(args: argparse.Namespace, model: object) -> bool:
    return isinstance(model, SparseModel) and INDEXER in (args.layer or ())


def measure(args: argparse.Namespace, model: SparseModel) -> Iterator[IndexerResults]:
    if len(args.layer) > 1:
        raise BadInput("--layer indexer has results of its own, and goes with no other layer")
    of_attention = ("--tp", "--kv-cache-dtype", "--mix", "--page-size", "--confine", "--as-sm120")
    refuse(args, "does not apply to the indexer", *of_attention)
    settings, baselines = load_settings(), common.baselines(args, STOCK_KERNELS, "the indexer")
    spec, limit = model.indexer(args.draft_tokens), context_limit(args, model)
    every_contexts = list(common.each_contexts(args, limit))
    common.require_gpu()

    from .measure import Case, IndexerBench  # It imports torch.

    bench = IndexerBench(settings, baselines)
    if not args.no_tables:
        bench.tuned_tables = common.tables_for(bench, settings)
    cases = [
        Case(spec, batch, contexts, limit, uneven)
        for contexts in every_contexts
        for uneven in ((False, True) if args.uneven else (False,))
        for batch in args.batch or common.BATCHES
    ]
    sized = [(str(c), partial(bench.measure, c, model.index_topk, args.sweep)) for c in cases]
    return common.measure_all(IndexerResults, sized, args, bench, PACKAGES)
