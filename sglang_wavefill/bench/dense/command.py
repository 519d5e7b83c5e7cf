"""Chooses the cases of `wavefill bench` for a GQA, MHA or MLA model."""

import argparse
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

from sglang_wavefill.bench import command as common
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.selection import dense_specs, refuse
from sglang_wavefill.models.stock_backends import default_kernel
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.plan import MAX_CONTEXT
from sglang_wavefill.race.base import EngineName, Race
from sglang_wavefill.race.dense import FLASHMLA_PAGE_SIZE, DenseRace, Serving
from sglang_wavefill.race.sharing import with_sharing
from sglang_wavefill.settings import load_settings

from .mixes import DEFAULT_MIXES, Mix, parse_mix
from .results import DenseResults, load_dense_results

SGLANG_KERNELS = ("fa3", "flashinfer", "flashmla", "sglang_triton", "sglang_triton_cap64")
VLLM_KERNELS = ("vllm_triton", "vllm_triton_fitted")
RIVALS = {
    "sglang": (*SGLANG_KERNELS, "flashinfer_fa2"),
    "vllm": ("fa2", "fa3", "fa4", "flashinfer", "flashmla", "xqa", *VLLM_KERNELS),
}
STOCK_KERNELS = tuple(dict.fromkeys(RIVALS["sglang"] + RIVALS["vllm"]))
CONTEXT_LIMIT = 131_072  # Stock kernels split no further for a longer one.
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
    engines = {name: _engine_of(name) for name in baselines}
    bench = DenseBench(settings, engines, args.page_size or 1, args.kv_cache_dtype == "fp8_e5m2")
    if args.as_sm120:
        bench.gpu = as_sm120(bench.gpu)
    cases = [
        (mix.name, partial(bench.measure, spec, mix, args.sweep)) for spec in specs for mix in mixes
    ]
    return common.measure_all(DenseResults, cases, args, bench)


def _engine_of(stock: str) -> EngineName:
    """Return whose call `bench` times for a kernel. Where both have one, SGLang's comes first."""
    only_vllm = find_spec("vllm") and not find_spec("sglang")
    is_vllms = stock in RIVALS["vllm"] and (only_vllm or stock not in RIVALS["sglang"])
    return "vllm" if is_vllms else "sglang"


def races(args: argparse.Namespace, model: object, engine: EngineName, gpu: Gpu) -> list[Race]:
    """Return the races of `wavefill tune`, for a server with the engine's defaults."""
    if not isinstance(model, DenseModel) or {"full", "window"}.isdisjoint(args.layer or ["full"]):
        return []
    specs = [spec for tp in args.tp for spec in dense_specs(args, model, tp)]
    e5m2, sm = args.kv_cache_dtype == "fp8_e5m2", gpu.architecture
    default = default_kernel(engine, model.model_type, specs[0], e5m2, sm)
    stock, *others = args.stock or [default]
    if others or stock not in RIVALS[engine]:
        raise BadInput(f"--stock takes one of {', '.join(RIVALS[engine])} for a dense model")
    fp8, in_vllm = specs[0].fp8, engine == "vllm"
    takes_fp8_q = stock in ("fa3", "flashmla") or (stock == "vllm_triton" and not specs[0].mla)
    serving = Serving(
        cache_dtype=("float8_e5m2" if e5m2 else "float8_e4m3fn") if fp8 else "bfloat16",
        capped=model.model_type == "gemma2",
        sinks_dtype="bfloat16" if model.model_type == "gpt_oss" else None,
        live_scales=fp8 and in_vllm, narrow_q=fp8 and in_vllm and takes_fp8_q,
        page_size=FLASHMLA_PAGE_SIZE if stock == "flashmla" else 16 if in_vllm else 1,
        context_limit=args.context_limit or CONTEXT_LIMIT,
        scheduled=not in_vllm or len({spec.window for spec in specs}) == 1,
    )  # fmt: skip
    race = partial(
        DenseRace, engine=engine, stock=stock, batches=tuple(sorted({*args.batch})),
        serving=serving, shares=load_settings().share_prefixes,
    )  # fmt: skip
    return with_sharing((race(spec=spec) for spec in specs), gpu)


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
