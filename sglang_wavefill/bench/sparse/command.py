"""Chooses the cases of `wavefill bench` for the attention of a DeepSeek-V4 or DSA model."""

import argparse
from collections.abc import Iterator
from functools import partial

from sglang_wavefill.bench import command as common
from sglang_wavefill.models.selection import context_limit, refuse, sparse_specs
from sglang_wavefill.models.sparse import DsaModel, SparseModel
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.devices import SM90, Architecture
from sglang_wavefill.settings import load_settings

from .results import SparseResults, load_sparse_results

# The first of each layout is SGLang's default on sm90.
STOCK_BY_LAYOUT = {
    "v4": ("flashmla", "flashinfer", "sglang_triton"),
    "dsa": ("flashmla", "flashinfer"),
    "dsa_bf16": ("fa3", "flashmla"),
}
STOCK_KERNELS = sorted({name for names in STOCK_BY_LAYOUT.values() for name in names})
load = load_sparse_results


def stock_kernels(model: SparseModel) -> list[str]:
    """Return the stock kernels that serve any of the model's cache layouts."""
    layouts = ("dsa", "dsa_bf16") if isinstance(model, DsaModel) else ("v4",)
    return list(dict.fromkeys(name for layout in layouts for name in STOCK_BY_LAYOUT[layout]))


def is_chosen(args: argparse.Namespace, model: object) -> bool:
    return isinstance(model, SparseModel)


def measure(args: argparse.Namespace, model: SparseModel) -> Iterator[SparseResults]:
    def specs_on(sm: Architecture) -> list[SparseSpec]:
        return [spec for tp in args.tp or [4] for spec in sparse_specs(args, model, tp, sm)]

    refuse(args, "is for --layer indexer", "--uneven")
    refuse(args, "is for dense models", "--mix", "--page-size")
    common.baselines(args, stock_kernels(model), f"the attention of {args.model}")
    if args.confine:
        refuse(args, "cannot be timed with --confine", "--stock")
    settings, contexts = load_settings(), common.contexts(args, context_limit(args, model))
    specs_on(SM90)  # A bad option is named even where there is no GPU.
    common.require_gpu()

    from .measure import Case, SparseBench  # It imports torch.

    bench = SparseBench(settings, (), args.confine, bool(args.as_sm120))
    specs = specs_on(bench.gpu.architecture)
    if not args.confine:  # A stock kernel plans for the whole card, which would be unfair to it.
        bench.baselines = list(args.stock or STOCK_BY_LAYOUT[specs[0].layout])
    if not (args.no_tables or args.confine or args.as_sm120):
        bench.tuned_tables = common.tables_for(bench, settings)
    cases = [
        Case(spec, batch, contexts, args.draft_tokens)
        for spec in specs
        for batch in args.batch or common.BATCHES
    ]
    sized = [(f"batch {case.batch}", partial(bench.measure, case, args.sweep)) for case in cases]
    return common.measure_all(SparseResults, sized, args, bench)
