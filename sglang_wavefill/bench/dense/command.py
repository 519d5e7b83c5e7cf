"""Chooses the cases of `wavefill bench` for a GQA, MHA or MLA model."""

import argparse
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

from sglang_wavefill.bench import command as common
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.selection import dense_specs, refuse
from sglang_wavefill.planner.plan import MAX_CONTEXT
from sglang_wavefill.settings import load_settings

from .mixes import DEFAULT_MIXES, Mix, parse_mix
from .results import DenseResults, load_dense_results

SGLANG_KERNELS = ("fa3", "flashinfer", "flashmla", "sglang_triton", "sglang_triton_cap64")
VLLM_KERNELS = ("vllm_triton", "vllm_triton_fitted")
STOCK_KERNELS = (*SGLANG_KERNELS, "flashinfer_fa2", *VLLM_KERNELS)
load = load_dense_results


def is_chosen(args: argparse.Namespace, model: object) -> bool:
    return isinstance(model, DenseModel)


def measure(args: argparse.Namespace, model: DenseModel) -> Iterator[DenseResults]:
    refuse(args, "is for --layer indexer", "--uneven")
    refuse(args, "is for sparse models", "--no-tables", "--confine")
    settings, mixes = load_settings(), _mixes(args)
    specs = [spec for tp in args.tp or [1] for spec in dense_specs(args, model, tp)]
    common.baselines(args, STOCK_KERNELS, "a dense model")
    common.require_gpu()

    # These import torch.
    from sglang_wavefill.bench.emulate import as_sm120

    from .measure import DenseBench

    baselines = args.stock or _default_baselines(specs[0].mla)
    bench = DenseBench(settings, baselines, args.page_size or 1, args.kv_cache_dtype == "fp8_e5m2")
    if args.as_sm120:
        bench.gpu = as_sm120(bench.gpu)
    cases = [
        (mix.name, partial(bench.measure, spec, mix, args.sweep)) for spec in specs for mix in mixes
    ]
    return common.measure_all(DenseResults, cases, args, bench)


def _default_baselines(mla: bool) -> list[str]:
    baselines = [name for name in SGLANG_KERNELS if name != "flashmla" or mla]
    return [*baselines, *VLLM_KERNELS] if mla and find_spec("vllm") else baselines


def _mixes(args: argparse.Namespace) -> list[Mix]:
    """Return the batches to time: `--mix`, those that the other options describe, or defaults."""
    if args.mix:
        refuse(args, "cannot go with --mix", "--batch", "--context", "--longest")
        return list(args.mix)
    if not (args.batch or args.context or args.longest):
        return [*map(parse_mix, DEFAULT_MIXES)]
    context, longest, _ = common.contexts(args, args.context_limit or MAX_CONTEXT)

    def name(batch: int) -> str:
        if batch == 1 or longest == context:
            return f"{batch}x{longest}"
        return f"{longest}+{batch - 1}x{context}"

    return [parse_mix(name(batch)) for batch in args.batch or common.BATCHES]
