"""`wavefill plan` on a DeepSeek-V4 model."""

import argparse
import json
from importlib import metadata
from pathlib import Path
from typing import Any

from ...planner.devices import Gpu
from ...planner.models import Model
from ...planner.pins import Pins
from ...planner.plan import Plan, cost_of_pins, plan_sparse
from ...planner.tables.shelf import whole_shelf
from ..options import refuse
from .common import print_plans


def show(
    args: argparse.Namespace, model: Model, gpu: Gpu, pins: Pins, tuned_dir: Path | None
) -> None:
    refuse(args, "is for dense models", "--kv-cache-dtype")
    layers = model.layers(args.tp, args.context_limit)
    cases = [(layer, batch) for layer in layers for batch in args.batch]
    triton = args.triton or metadata.version("triton").partition("+")[0]
    shelf = whole_shelf(gpu, triton, tuned_dir)
    plans = [plan_sparse(gpu, *case, pins, tuned=shelf.find(*case)) for case in cases]
    if args.json:
        print(json.dumps([_as_json(plan) for plan in plans], indent=2))
        return

    costs = (cost_of_pins(gpu, layer, batch, pins) for layer, batch in cases)
    heading = f"{args.model}, {layers[0].heads} heads per rank, on {gpu}"
    print_plans(heading, [_as_row(plan) for plan in plans], pins, costs)
    print(f"Tables: {shelf.describe(layers, pins)}.")
    for route, kind in dict.fromkeys((p.route, p.grid.layer.kind) for p in plans):
        if not route.ours:
            print(f"{kind} on stock: {route.reason}.")
    for plan in plans if args.explain else ():
        print(f"\n{plan.grid.layer.kind}: {plan.explain()}")


def _as_json(plan: Plan) -> dict[str, Any]:
    grid = plan.grid
    return {
        "layer": grid.layer.kind,
        "batch": grid.batch,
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
        "table": plan.table,
        "route": plan.route.name,
        "reason": plan.route.reason,
        "explanation": plan.explain(),
    }


def _as_row(plan: Plan) -> dict[str, object]:
    grid = plan.grid
    return {
        "layer": grid.layer.kind,
        "batch": grid.batch,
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
