"""`wavefill plan` on a DeepSeek-V4 or DSA model."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sglang_wavefill.cli.options import chosen_indexers, refuse, sparse_layers
from sglang_wavefill.models.sparse import DsaModel, SparseModel
from sglang_wavefill.ops.indexer.plan import plan_indexer
from sglang_wavefill.ops.sparse.plan import Plan, cost_of_overrides, plan_sparse
from sglang_wavefill.planner.devices import SM90, Gpu
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.tables.lookup import TunedTables, installed_triton, load_tables

from . import indexer
from .common import choice_as_json, print_notes, print_plans

ROWS = {"v4": "", "dsa": " on FP8 rows", "dsa_bf16": " on bf16 rows"}


def show(
    args: argparse.Namespace,
    model: SparseModel,
    gpu: Gpu,
    overrides: Overrides,
    tuned_dir: Path | None,
) -> None:
    if isinstance(model, DsaModel):
        refuse(args, "does not change a DSA model's plan", "--context-limit")
    layers, tokens = sparse_layers(args, model, args.tp, gpu.architecture), args.draft_tokens
    triton = args.triton or installed_triton()
    tuned_tables = load_tables(gpu, triton, tuned_dir, strict=True)
    # Each verified token has index lists of its own, and so is planned as a request.
    cases = [(layer, batch * tokens) for layer in layers for batch in args.batch]
    plans = [plan_sparse(gpu, *case, overrides, tuned=tuned_tables.find(*case)) for case in cases]
    indexers = chosen_indexers(args, model)
    scoring = [
        plan_indexer(gpu, each, n, overrides, tuned_tables) for each in indexers for n in args.batch
    ]
    if args.json:
        objects = [*(_as_json(plan, tokens) for plan in plans), *map(indexer.as_json, scoring)]
        print(json.dumps(objects, indent=2))
        return
    if plans:
        _print(args, plans, overrides, tuned_tables)
    if plans and scoring:
        print()
    if scoring:
        indexer.print_plans(args, scoring, overrides, tuned_tables)
    if isinstance(model, DsaModel) and gpu.architecture != SM90:
        print("Here SGLang may choose a cache that we do not read. `wavefill check` tells.")


def _print(
    args: argparse.Namespace, plans: Sequence[Plan], overrides: Overrides, tuned_tables: TunedTables
) -> None:
    gpu, tokens = plans[0].gpu, args.draft_tokens
    layers = list(dict.fromkeys(plan.grid.layer for plan in plans))
    costs = (cost_of_overrides(gpu, plan.grid.layer, plan.batch, overrides) for plan in plans)
    shape = f"{layers[0].heads} heads per rank{ROWS[layers[0].layout]}"
    heading = f"{args.model}, {shape}{f', verify {tokens}' * (tokens > 1)}, on {gpu}"
    print_plans(heading, [_as_row(plan, tokens) for plan in plans], overrides, costs)
    by_kind = [(plan.grid.layer.kind, plan) for plan in plans]
    print_notes(tuned_tables.describe(layers, overrides), by_kind, args.explain)


def _as_json(plan: Plan, tokens: int) -> dict[str, Any]:
    grid = plan.grid
    return {
        "layer": grid.layer.kind,
        "layout": grid.layer.layout,
        "batch": grid.batch // tokens,
        "tokens": tokens,
        "heads": grid.layer.heads,
        "variant": grid.variant.name,
        "block_h": grid.variant.block_h,
        **vars(grid.cut),
        "nsplit": grid.nsplit,
        "target_ctas": plan.target_ctas,
        "pin_capped": plan.pin_capped,
        "ctas": grid.ctas,
        "working_ctas": plan.cost.working_ctas,
        "sms": plan.gpu.sms,
        "ctas_per_sm": grid.ctas_per_sm,
        "waves": plan.waves.count,
        "utilization": plan.waves.utilization,
        "scratch_bytes": grid.scratch_bytes,
        "predicted_us": round(plan.cost.total_us, 2),
        **choice_as_json(plan),
    }


def _as_row(plan: Plan, tokens: int) -> dict[str, object]:
    grid = plan.grid
    return {
        "layer": grid.layer.kind,
        "batch": grid.batch // tokens,
        "BLOCK_H": grid.variant.block_h,
        "NSPLIT": f"{grid.nsplit} (capped)" if plan.pin_capped else grid.nsplit,
        "TARGET_CTAS": plan.target_ctas,
        "CTAs": grid.ctas,
        "working": plan.cost.working_ctas,
        "per SM": grid.ctas_per_sm,
        "waves": plan.waves.count,
        "full": f"{plan.waves.utilization:.0%}",
        "us": f"{plan.cost.total_us:.1f}",
        "launch": grid,
        "tuned": "yes" if plan.table else "no",
        "runs on": plan.route.name,
    }
