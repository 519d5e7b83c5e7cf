"""A benchmark's results, as they are stored."""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveFloat

from ..errors import BadInput
from ..json_files import read_record
from ..planner.layers import LAYER_KINDS, Layer

OURS = "wavefill"
READ_FLOOR = "read_floor"


class Trial(BaseModel):
    """One launch of an exhaustive sweep."""

    block_h: int
    nsplit: int
    tiles_per_split: int
    us: PositiveFloat


class Row(BaseModel):
    layer: str
    heads: int
    batch: int
    window: int
    capacity: int
    context: int
    longest_context: int
    block_h: int
    nsplit: int
    route: Literal["ours", "stock"]
    """What a server would then have run. Our kernel is timed either way."""
    us: dict[str, PositiveFloat]
    relative_error: dict[str, float]
    fixed_target_us: dict[int, PositiveFloat] = {}
    sweep: list[Trial] = []

    def as_layer(self) -> Layer:
        """What the planner was given."""
        ratios = {kind: ratio for ratio, kind in LAYER_KINDS.items()}
        return Layer(self.heads, self.window, self.capacity, ratios[self.layer])

    @property
    def speed_up(self) -> float | None:
        """Over the fastest stock kernel."""
        stock = [us for name, us in self.us.items() if name not in (OURS, READ_FLOOR)]
        return min(stock) / self.us[OURS] if stock else None


class Results(BaseModel):
    format_version: Literal[1] = 1
    command: str
    gpu: str
    versions: dict[str, str]
    skipped: dict[str, str]
    """Stock kernels that could not be timed, and why."""
    rows: list[Row]

    @property
    def contexts(self) -> set[tuple[int, int]]:
        return {(row.context, row.longest_context) for row in self.rows}


def load_results(*paths: Path) -> Results:
    """Several files are joined, if they have the same GPU, versions and contexts."""
    parts = [read_record(path, Results, "a benchmark result") for path in paths]
    timed: set[tuple[str, int, int]] = set()
    for path, part in zip(paths, parts, strict=True):
        if not part.rows or any(OURS not in row.us for row in part.rows):
            raise BadInput(f"{path} lacks timings of {OURS}")
        if (part.gpu, part.versions) != (parts[0].gpu, parts[0].versions):
            raise BadInput(f"{path} is from another GPU or other versions than {paths[0]}")
        if part.contexts != parts[0].contexts:
            raise BadInput(f"{path} has other contexts than {paths[0]}: load it alone")
        cases = {(row.layer, row.heads, row.batch) for row in part.rows}
        if cases & timed:  # Neither the table nor the chart could tell them apart.
            raise BadInput(
                f"{path} repeats a layer, heads and batch of another file: load it alone"
            )
        timed |= cases
    return Results(
        command="; ".join(part.command for part in parts),
        gpu=parts[0].gpu,
        versions=parts[0].versions,
        skipped={name: why for part in parts for name, why in part.skipped.items()},
        rows=[row for part in parts for row in part.rows],
    )


def summarise(ratios: Iterable[float]) -> str:
    """
    >>> summarise([1.0, 4.0])
    '2.000x (1.00 to 4.00)'
    """
    values = list(ratios)
    return f"{statistics.geometric_mean(values):.3f}x ({min(values):.2f} to {max(values):.2f})"
