"""Chooses what `wavefill bench` and `tune` time for the indexer."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from sglang_wavefill.bench import command as common
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.selection import INDEXER, context_limit, refuse
from sglang_wavefill.models.sparse import SparseModel, V4Model
from sglang_wavefill.planner.devices import SM90, Gpu
from sglang_wavefill.race.base import EngineName, Race
from sglang_wavefill.race.indexer import RIVALS, TOGETHER, indexer_races, scored_together
from sglang_wavefill.settings import load_settings

from .results import (
    IndexerResults,
    load_indexer_results,
)

STOCK_KERNELS = (*RIVALS["sglang"], TOGETHER)
PACKAGES = (*common.PACKAGES, "sgl-deep-gemm", "tilelang")
load = load_indexer_results


def is_chosen(args: argparse.Namespace, model: object) -> bool:
    return isinstance(model, SparseModel) and INDEXER in (args.layer or ())


def measure(args: argparse.Namespace, model: SparseModel) -> Iterator[IndexerResults]:
    if len(args.layer) > 1:
        raise BadInput("--layer indexer has results of its own, and goes with no other layer")
    of_attention = ("--tp", "--kv-cache-dtype", "--mix", "--page-size", "--confine", "--as-sm120")
    refuse(args, "does not apply to the indexer", *of_attention)
    settings, baselines = load_settings(), common.baselines(args, RIVALS["sglang"], "the indexer")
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


def races(args: argparse.Namespace, model: object, engine: EngineName, gpu: Gpu) -> list[Race]:
    """Return the races of `wavefill tune`. Without `--layer`, they are of any indexer we score."""
    if not isinstance(model, SparseModel) or INDEXER not in (args.layer or [INDEXER]):
        return []
    try:
        specs = [*dict.fromkeys([model.indexer(), model.indexer(args.draft_tokens)])]
    except BadInput:
        if args.layer:
            raise
        return []
    on_tilelang = engine == "sglang" and isinstance(model, V4Model) and gpu.architecture != SM90
    named = [name for name in args.stock or () if name in STOCK_KERNELS]
    stock, *others = named or ["tilelang" if on_tilelang else "deepgemm"]
    if others or stock not in RIVALS[engine]:
        raise BadInput(f"--stock takes one of {', '.join(RIVALS[engine])} for {engine}'s indexer")
    together = scored_together(gpu.architecture) if engine == "vllm" and not named else ()
    found = indexer_races(specs, engine, stock, 1, context_limit(args, model), together)

    def batches(tokens: int) -> tuple[int, ...]:
        """Steps that cannot be grouped by request score each of their rows alone."""
        return tuple(sorted({*args.batch, max(args.batch) * args.draft_tokens // tokens}))

    return [replace(race, batches=batches(race.spec.tokens)) for race in found]
