"""Chooses what `wavefill bench` and `tune` time for the attention of a V4 or DSA model."""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from sglang_wavefill.bench import command as common
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.selection import context_limit, refuse, sparse_specs
from sglang_wavefill.models.sparse import DsaModel, SparseModel, V41Model
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.devices import SM90, Architecture, Gpu
from sglang_wavefill.race.base import EngineName, Race
from sglang_wavefill.race.sparse import (
    RIVALS,
    V41_WINDOW_PAGE,
    dsa_kernel,
    sparse_races,
    v4_kernel,
    vllm_v41_kernel,
)
from sglang_wavefill.settings import load_settings

from .results import SparseResults, load_sparse_results

STOCK_KERNELS = sorted(
    {name for layouts in RIVALS.values() for names in layouts.values() for name in names}
)
load = load_sparse_results


def stock_kernels(model: SparseModel) -> list[str]:
    """Return the kernels that `wavefill bench` can time on any of the model's cache layouts."""
    rivals = RIVALS["sglang"]
    if isinstance(model, DsaModel):
        return list(dict.fromkeys(rivals["dsa"] + rivals["dsa_bf16"]))
    return [*rivals["v4"], "vllm_v41"]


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
        bench.baselines = list(args.stock or RIVALS["sglang"][specs[0].layout])
    if not (args.no_tables or args.confine or args.as_sm120):
        bench.tuned_tables = common.tables_for(bench, settings)
    cases = [
        Case(spec, batch, contexts, args.draft_tokens)
        for spec in specs
        for batch in args.batch or common.BATCHES
    ]
    sized = [(f"batch {case.batch}", partial(bench.measure, case, args.sweep)) for case in cases]
    return common.measure_all(SparseResults, sized, args, bench)


def races(args: argparse.Namespace, model: object, engine: EngineName, gpu: Gpu) -> list[Race]:
    """Return the races of `wavefill tune`, whose `--batch` counts requests."""
    if not isinstance(model, SparseModel):
        return []
    specs = [spec for tp in args.tp for spec in sparse_specs(args, model, tp, gpu.architecture)]
    if not specs:
        return []
    layout, tokens = specs[0].layout, args.draft_tokens
    named = [name for name in args.stock or () if name in STOCK_KERNELS]
    stock, *others = named or [_default_stock(model, layout, engine, gpu.architecture)]
    if others or stock not in RIVALS[engine][layout]:
        choices = ", ".join(RIVALS[engine][layout])
        raise BadInput(f"--stock takes one of {choices} for this attention in {engine}")
    # As in a server's own race, a verify also has a step of one row.
    rows = tuple(sorted({batch * tokens for batch in args.batch} | ({1} if tokens > 1 else set())))
    page = V41_WINDOW_PAGE if engine == "vllm" and isinstance(model, V41Model) else None
    unsized = sparse_races(specs, engine, stock, 1, tokens, page)
    return [replace(race, batches=rows) for race in unsized]


def _default_stock(model: SparseModel, layout: str, engine: EngineName, sm: Architecture) -> str:
    if engine == "vllm" and isinstance(model, V41Model):
        return vllm_v41_kernel(sm)
    if layout == "v4":
        return v4_kernel(engine, sm, os.environ)
    if sm == SM90:
        return RIVALS[engine][layout][0]
    backend = "FLASHINFER_MLA_SPARSE_SM120" if engine == "vllm" else "flashinfer_sparse_mla"
    return dsa_kernel(backend, layout, model.model_type)
