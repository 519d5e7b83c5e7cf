"""`wavefill bench` on a GQA, MHA or MLA model."""

import argparse
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from sglang_wavefill.bench.dense.mixes import DEFAULT_MIXES, Mix, parse_mix
from sglang_wavefill.bench.dense.results import DenseResults, DenseRow, load_dense_results
from sglang_wavefill.bench.results import summarise
from sglang_wavefill.cli.options import dense_specs, refuse
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.planner.plan import MAX_CONTEXT
from sglang_wavefill.printing import format_table
from sglang_wavefill.settings import load_settings

from . import common

SGLANG_KERNELS = ("fa3", "flashinfer", "flashmla", "sglang_triton", "sglang_triton_cap64")
VLLM_KERNELS = ("vllm_triton", "vllm_triton_fitted")
STOCK_KERNELS = (*SGLANG_KERNELS, *VLLM_KERNELS)
load = load_dense_results


def measure(args: argparse.Namespace, model: DenseModel) -> Iterator[DenseResults]:
    refuse(args, "is for sparse models", "--no-tables", "--confine", "--as-sm120")
    settings, mixes = load_settings(), _mixes(args)
    specs = [spec for tp in args.tp or [1] for spec in dense_specs(args, model, tp)]
    common.baselines(args, STOCK_KERNELS, "a dense model")
    common.require_gpu()

    from sglang_wavefill.bench.dense.measure import DenseBench

    baselines = args.stock or _default_baselines(specs[0].mla)
    bench = DenseBench(settings, baselines, args.page_size or 1, args.kv_cache_dtype == "fp8_e5m2")
    cases = [
        (mix.name, partial(bench.measure, spec, mix, args.sweep)) for spec in specs for mix in mixes
    ]
    return common.measure_all(DenseResults, cases, args, bench)


def report(results: DenseResults) -> str:
    lines = [format_table([_as_cells(row) for row in results.rows])]
    for case in dict.fromkeys(row.case for row in results.rows):
        rows = [row for row in results.rows if row.case == case]
        lines += [*common.over_stock(case, rows), *common.over_fixed_targets(case, rows)]
        if costs := [row.verify_cost for row in rows if row.verify_cost]:
            lines.append(f"{case}, time over our one-token step: {summarise(costs)}")
    return common.framed(results, lines)


def draw(results: DenseResults, path: Path) -> None:
    from sglang_wavefill.bench.dense.chart import draw_dense_chart

    draw_dense_chart(results, path)


def _default_baselines(mla: bool) -> list[str]:
    baselines = [name for name in SGLANG_KERNELS if name != "flashmla" or mla]
    return [*baselines, *VLLM_KERNELS] if mla and find_spec("vllm") else baselines


def _mixes(args: argparse.Namespace) -> list[Mix]:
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


def _as_cells(row: DenseRow) -> dict[str, object]:
    cells: dict[str, object] = {"shape": row.case, "mix": row.mix, "CTAs": row.ctas}
    cells |= common.time_cells(row)
    if row.verify_cost:
        cells |= {"one token": f"{row.one_token_us:.1f}", "cost": f"{row.verify_cost:.2f}x"}
    once_a_step = f"{row.packing_us:.1f}+{row.schedule_us:.1f}"
    return cells | {"a step": once_a_step, "route when timed": row.route}
