"""Show the launch that each layer kind and batch would get. Needs no GPU."""

import argparse
import json
from dataclasses import asdict, replace
from typing import Any

from ..planner.devices import GPUS
from ..planner.layers import TYPICAL_CONTEXT
from ..planner.models import load_model
from ..planner.plan import MAX_NSPLIT, Pins, Plan, cost_of_pins, plan_sparse
from ..planner.variants import BLOCK_HS
from ..settings import load_settings
from .options import add_model_arguments, count, list_of, one_of, or_auto
from .table import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", type=one_of(GPUS), required=True, help=", ".join(GPUS))
    parser.add_argument("--tp", type=count(), default=1, help="ranks that share the heads")
    parser.add_argument("--batch", type=list_of(count()), default="1,8,32,48,64,80,96,128,256")
    add_model_arguments(parser)
    parser.add_argument("--explain", action="store_true", help="add a sentence on each plan")
    what_if = parser.add_argument_group(
        "what-ifs", "Each overrides its SGLANG_WAVEFILL_ variable; `auto` clears it."
    )
    what_ifs = {
        "--target-ctas": count(),
        "--nsplit": count(MAX_NSPLIT),
        "--block-h": _block_h,
        "--ctas-per-sm": count(32),
        "--sm-count": count(),
    }
    for flag, parse in what_ifs.items():
        what_if.add_argument(flag, type=or_auto(parse), default=argparse.SUPPRESS)


def _block_h(text: str) -> int:
    return int(one_of([str(block_h) for block_h in BLOCK_HS])(text))


def run(args: argparse.Namespace) -> None:
    settings, given = load_settings(), vars(args)
    pins = replace(settings.pins, **{name: given[name] for name in asdict(Pins()) if name in given})
    gpu = GPUS[args.gpu]
    gpu = replace(gpu, sms=given.get("sm_count", settings.sm_count) or gpu.sms)
    layers = load_model(args.model).layers(args.tp, args.context_limit)
    cases = [(layer, batch) for layer in layers for batch in args.batch]
    plans = [plan_sparse(gpu, layer, batch, pins) for layer, batch in cases]
    if args.json:
        print(json.dumps([_as_json(plan) for plan in plans], indent=2))
        return

    rows = [_as_row(plan) for plan in plans]
    if str(pins):
        for row, (layer, batch) in zip(rows, cases, strict=True):
            row["cost of pins"] = f"{cost_of_pins(gpu, layer, batch, pins) - 1:+.0%}"
    print(f"{args.model}, {layers[0].heads} heads per rank, on {gpu}")
    print(format_table(rows))
    print(f"Times are predictions for {TYPICAL_CONTEXT} tokens of context, not measurements.")
    if str(pins):
        print(f"Pinned: {pins}.")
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
