"""Draws time against batch, in a grid of panels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import OURS, READ_FLOOR

STYLES: dict[str, dict[str, Any]] = {
    OURS: {"color": "#0b6bcb", "marker": "o"},
    READ_FLOOR: {"color": "#777777", "linestyle": "--"},
    "flashmla": {"color": "#d9480f", "marker": "s"},
    "flashinfer": {"color": "#2b8a3e", "marker": "^"},
    "fa3": {"color": "#e8a000", "marker": "D"},
    "sglang_triton_cap64": {"color": "#d6336c", "marker": "x"},
    "sglang_triton": {"color": "#862e9c", "marker": "v"},
    "deepgemm": {"color": "#d9480f", "marker": "s"},
    "tilelang": {"color": "#2b8a3e", "marker": "^"},
}
# A kernel this many times slower than ours would flatten the rest on a linear axis.
LOG_AXIS_BEYOND = 10


class Point(Protocol):
    """A row of sparse decode's results, or of the indexer's."""

    batch: int
    us: dict[str, float]


Rows = Sequence[Point]


def draw_grid(
    title: str, panels: Mapping[tuple[str, str], Rows], lines: Sequence[str], path: Path
) -> None:
    columns = list(dict.fromkeys(column for column, _ in panels))
    figure = Figure(figsize=(1 + 4.5 * len(columns), 0.6 + 3 * len(lines)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    grid = figure.subplots(len(lines), len(columns), squeeze=False)
    for panel in grid.flat:
        panel.set_visible(False)
    for (column, line), rows in panels.items():
        panel = grid[lines.index(line), columns.index(column)]
        panel.set_title(f"{column}, {line}", parse_math=False, wrap=True)
        _draw_panel(panel, sorted(rows, key=lambda row: row.batch))
    next(panel for panel in grid.flat if panel.get_visible()).legend()
    figure.savefig(path, dpi=110)


def _draw_panel(panel: Axes, rows: Rows) -> None:
    for name, style in STYLES.items():
        if points := [(row.batch, row.us[name]) for row in rows if name in row.us]:
            panel.plot(
                *zip(*points, strict=True), label=name.replace("_", " "), markersize=3, **style
            )
    if any(max(row.us.values()) > LOG_AXIS_BEYOND * row.us[OURS] for row in rows):
        panel.set_yscale("log")
    else:
        panel.set_ylim(bottom=0)
    panel.set(xlabel="Batch", ylabel="µs per layer", visible=True)
    panel.grid(alpha=0.3)
