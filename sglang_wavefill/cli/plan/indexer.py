"""`wavefill plan --layer indexer`."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict

from sglang_wavefill.ops.indexer.plan import IndexerPlan
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.printing import format_table
from sglang_wavefill.tables.lookup import TunedTables

from .common import choice_as_json, print_notes


def print_plans(
    args: argparse.Namespace,
    plans: Sequence[IndexerPlan],
    overrides: Overrides,
    tuned_tables: TunedTables,
) -> None:
    indexer = plans[0].indexer
    print(f"{args.model}, {indexer}, on {plans[0].gpu}")
    print(format_table([_as_row(plan) for plan in plans]))
    if overrides.of_indexer:
        print(f"Pinned: {overrides.of_indexer}.")
    by_kind = [(indexer.kind, plan) for plan in plans]
    print_notes(tuned_tables.describe([indexer], overrides), by_kind, args.explain)


def as_json(plan: IndexerPlan) -> dict[str, object]:
    return {
        "layer": plan.indexer.kind,
        "batch": plan.batch,
        **asdict(plan.indexer),
        **asdict(plan.tiling),
        **{name: getattr(plan, name) for name in ("parts", "nsplit", "target_ctas", "ctas")},
        "sms": plan.gpu.sms,
        "waves": plan.waves.count,
        "utilization": plan.waves.utilization,
        **choice_as_json(plan),
    }


def _as_row(plan: IndexerPlan) -> dict[str, object]:
    return {
        "layer": plan.indexer.kind,
        "batch": plan.batch,
        "key block": plan.tiling.key_block,
        "warps": plan.tiling.warps,
        "NSPLIT": plan.nsplit,
        "CTAs": plan.ctas,
        "per SM": plan.tiling.ctas_per_sm,
        "waves": plan.waves.count,
        "full": f"{plan.waves.utilization:.0%}",
        "tuned": "yes" if plan.table else "no",
        "runs on": plan.route.name,
    }
