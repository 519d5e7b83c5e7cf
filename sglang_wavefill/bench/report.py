"""Formats benchmark results as text and as charts, in ways that all operations share."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from .results import OURS, READ_FLOOR, Provenance, Timed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
    "sglang": {"color": "#d9480f", "marker": "s"},
    "sglang_fused_mhc": {"color": "#2b8a3e", "marker": "^"},
}
# A kernel this many times slower than ours would flatten the rest on a linear axis.
LOG_AXIS_BEYOND = 10


def summarise(ratios: Iterable[float]) -> str:
    """Return the geometric mean and the range of some ratios, as text.

    >>> summarise([1.0, 4.0])
    '2.000x (1.00 to 4.00)'
    """
    values = list(ratios)
    return f"{statistics.geometric_mean(values):.3f}x ({min(values):.2f} to {max(values):.2f})"


def framed(results: Provenance, body: Sequence[str]) -> str:
    """Put the GPU, versions and command above a report's lines, and the skipped kernels below."""
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    heading = [f"{results.gpu}; {versions}", f"Microseconds per layer, from: {results.command}"]
    return "\n".join([*heading, *body, *(f"Skipped {n}: {w}" for n, w in results.skipped.items())])


def time_cells(row: Timed) -> dict[str, object]:
    """Return a table's cells for each kernel's microseconds, and for our speed-up."""
    cells: dict[str, object] = {
        name.replace(READ_FLOOR, "read floor"): f"{us:.1f}" for name, us in row.us.items()
    }
    return cells | ({"speed-up": f"{row.speed_up:.2f}x"} if row.speed_up else {})


def over_stock(label: str, rows: Sequence[Timed]) -> Iterator[str]:
    """Yield our speed-up over each row's fastest stock kernel, and a note of any not timed."""
    if ratios := [row.speed_up for row in rows if row.speed_up]:
        yield f"{label}, speed-up over the fastest stock: {summarise(ratios)}"
    for name in dict.fromkeys(name for row in rows for name in row.us):
        if lacking := sum(name not in row.us for row in rows):
            yield f"{label}: {lacking} of those rows lack {name}, which may have been the fastest"


def over_each_stock(label: str, rows: Sequence[Timed]) -> Iterator[str]:
    """Yield a line with our speed-up over each stock kernel."""
    for name in dict.fromkeys(name for row in rows for name in row.stock_us):
        gains = (row.us[name] / row.us[OURS] for row in rows if name in row.us)
        yield f"{label}, speed-up over {name}: {summarise(gains)}"


def over_read_floor(label: str, rows: Sequence[Timed]) -> Iterator[str]:
    """Yield a line with our time over the read floor's, if that was timed."""
    if floors := [row.us[OURS] / row.us[READ_FLOOR] for row in rows if READ_FLOOR in row.us]:
        yield f"{label}, time over the read floor: {summarise(floors)}"


def over_fixed_targets(label: str, rows: Sequence[Timed]) -> Iterator[str]:
    """Yield a line with the planner's speed-up over each fixed TARGET_CTAS."""
    for target in dict.fromkeys(target for row in rows for target in row.fixed_target_us):
        timed = [row for row in rows if target in row.fixed_target_us]
        gains = (row.fixed_target_us[target] / row.us[OURS] for row in timed)
        yield f"{label}, speed-up over TARGET_CTAS={target}: {summarise(gains)}"


class Point(Protocol):
    """A row of results that can be plotted against its batch size."""

    batch: int
    us: dict[str, float]


Rows = Sequence[Point]


def draw_grid(
    title: str, panels: Mapping[tuple[str, str], Rows], lines: Sequence[str], path: Path
) -> None:
    """Save a grid of panels of time against batch. `panels` is keyed by column and line."""
    from matplotlib.figure import Figure  # It is slow to import, and most runs draw nothing.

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


def _draw_panel(panel: "Axes", rows: Rows) -> None:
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
