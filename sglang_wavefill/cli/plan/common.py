"""What `wavefill plan` prints alike for every kernel family."""

from collections.abc import Iterable, Sequence

from sglang_wavefill.ops.indexer.plan import IndexerPlan
from sglang_wavefill.ops.sparse.plan import Plan
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import TYPICAL_CONTEXT
from sglang_wavefill.printing import format_table


def print_plans(
    heading: str,
    rows: list[dict[str, object]],
    overrides: Overrides,
    costs_of_overrides: Iterable[float],
) -> None:
    if str(overrides):
        for row, cost in zip(rows, costs_of_overrides, strict=True):
            row["cost of pins"] = f"{round(100 * (cost - 1)):+d}%"
    print(heading)
    print(format_table(rows))
    print(f"Times are predictions for {TYPICAL_CONTEXT} tokens of context, not measurements.")
    if str(overrides):
        print(f"Pinned: {overrides}.")


def print_notes(
    tables: str, by_kind: Sequence[tuple[str, Plan | IndexerPlan]], explain: bool
) -> None:
    print(f"Tables: {tables}.")
    for kind, route in dict.fromkeys((kind, plan.route) for kind, plan in by_kind):
        if not route.ours:
            print(f"{kind} on stock: {route.reason}.")
    for kind, plan in by_kind if explain else ():
        print(f"\n{kind}: {plan.explain()}")


def choice_as_json(plan: Plan | IndexerPlan) -> dict[str, object]:
    return {
        "table": plan.table,
        "route": plan.route.name,
        "reason": plan.route.reason,
        "explanation": plan.explain(),
    }
