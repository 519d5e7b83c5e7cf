"""`wavefill plan` on a DeepSeek-V4 model."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from ...planner.devices import Gpu
from ...planner.models import Model
from ...planner.plan import Pins, Plan, cost_of_pins, plan_sparse
from ..options import refuse
from .common import print_plans


def show(args: argparse.Namespace, model: Model, gpu: Gpu, pins: Pins) -> None:
    refuse(args, "is for dense models", "--kv-cache-dtype")
    layers = model.layers(args.tp, args.context_limit)
    cases = [(layer, batch) for layer in layers for batch in args.batch]
    plans = [plan_sparse(gpu, layer, batch, pins) for layer, batch in cases]
    if args.json:
        print(json.dumps([_as_json(plan) for plan in plans], indent=2))
        return

    costs = (cost_of_pins(gpu, layer, batch, pins) for layer, batch in cases)
    heading = f"{args.model}, {layers[0].heads} heads per rank, on {gpu}"
    print_plans(heading, [_as_row(plan) for plan in plans], pins, costs)
    for route, kind in dict.fromkeys((p.route, p.layer) for p in plans if not p.route.ours):
        print(f"{kind} on stock: {route.reason}.")
    for plan in plans if args.explain else ():
        print(f"\n{plan.layer}: {plan.explain()}")


def _as_json(plan: Plan) -> dict[str, Any]:
    fields = asdict(plan)
    del fields["cost"]
    return fields | {
        "predicted_us": round(plan.cost.total_us, 2),
        "route": plan.route.name,
        "reason": plan.route.reason,
        "explanation": plan.explain(),
    }


def _as_row(plan: Plan) -> dict[str, object]:
    return {
        "layer": plan.layer,
        "batch": plan.batch,
        "BLOCK_H": plan.block_h,
        "NSPLIT": f"{plan.nsplit} (capped)" if plan.pin_capped else plan.nsplit,
        "TARGET_CTAS": plan.target_ctas,
        "CTAs": plan.ctas,
        "working": plan.working_ctas,
        "per SM": plan.ctas_per_sm,
        "waves": plan.waves,
        "full": f"{plan.utilization:.0%}",
        "us": f"{plan.cost.total_us:.1f}",
        "runs on": plan.route.name,
    }
