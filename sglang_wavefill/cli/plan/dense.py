"""`wavefill plan` on a GQA, MHA or MLA model."""

import argparse
import json
from typing import Any

from sglang_wavefill.cli.options import dense_layers, refuse, wants_fp8
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.ops.dense.plan import (
    DensePlan,
    choose_dense_route,
    cost_of_overrides,
    plan_dense,
    predicted_us,
)
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import Route

from .common import print_plans


def show(args: argparse.Namespace, model: DenseModel, gpu: Gpu, overrides: Overrides) -> None:
    refuse(args, "does not change a dense model's plan", "--context-limit", "--triton")
    layers = dense_layers(args, model, args.tp)
    whole_model = model.layers(args.tp, wants_fp8(args), args.draft_tokens)
    route = choose_dense_route(gpu, whole_model, overrides.force_ours)
    plans = [plan_dense(gpu, layer, batch, overrides) for layer in layers for batch in args.batch]
    if args.json:
        print(json.dumps([_as_json(gpu, plan, route) for plan in plans], indent=2))
        return

    costs = (cost_of_overrides(gpu, plan.layer, plan.batch, overrides) for plan in plans)
    heading = f"{args.model}, {layers[0].shape} per rank, on {gpu}"
    print_plans(heading, [_as_row(gpu, plan, route) for plan in plans], overrides, costs)
    if not route.ours:
        print(f"Unless its default is Triton, the model stays on stock: {route.reason}.")
    for plan in plans if args.explain else ():
        print(f"\n{plan.layer.kind}: {plan.explain()}")


def _as_json(gpu: Gpu, plan: DensePlan, route: Route) -> dict[str, Any]:
    layer = plan.layer
    of_layer = ("heads", "kv_heads", "dim", "v_dim", "mla", "fp8", "window", "tokens")
    of_plan = (
        *("batch", "nsplit", "parts", "target_ctas", "pin_capped", "ctas", "sms", "ctas_per_sm"),
        *("waves", "utilization", "scratch_bytes"),
    )
    return {
        "layer": layer.kind,
        **{name: getattr(layer, name) for name in of_layer},
        **{name: getattr(plan, name) for name in of_plan},
        "block_h": plan.tiling.block_h,
        "predicted_us": round(predicted_us(gpu, plan), 2),
        "route": route.name,
        "reason": route.reason,
        "explanation": plan.explain(),
    }


def _as_row(gpu: Gpu, plan: DensePlan, route: Route) -> dict[str, object]:
    return {
        "layer": plan.layer.kind,
        "batch": plan.batch,
        "BLOCK_H": plan.tiling.block_h,
        "parts": f"{plan.parts} (capped)" if plan.pin_capped else plan.parts,
        "NSPLIT": plan.nsplit,
        "TARGET_CTAS": plan.target_ctas,
        "CTAs": plan.ctas,
        "per SM": plan.ctas_per_sm,
        "waves": plan.waves,
        "full": f"{plan.utilization:.0%}",
        "us": f"{predicted_us(gpu, plan):.1f}",
        "runs on": route.name,
    }
