"""What `wavefill plan` prints alike for every kernel family."""

from collections.abc import Iterable

from ...planner.layers import TYPICAL_CONTEXT
from ...planner.pins import Pins
from ..table import format_table


def print_plans(
    heading: str, rows: list[dict[str, object]], pins: Pins, costs_of_pins: Iterable[float]
) -> None:
    if str(pins):
        for row, cost in zip(rows, costs_of_pins, strict=True):
            row["cost of pins"] = f"{round(100 * (cost - 1)):+d}%"
    print(heading)
    print(format_table(rows))
    print(f"Times are predictions for {TYPICAL_CONTEXT} tokens of context, not measurements.")
    if str(pins):
        print(f"Pinned: {pins}.")
