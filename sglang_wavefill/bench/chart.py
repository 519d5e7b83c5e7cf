"""Draws time against batch, one panel for each layer kind and head count."""

from pathlib import Path

from matplotlib.figure import Figure

from .results import OURS, READ_FLOOR, Results

STYLES: dict[str, dict[str, str]] = {
    OURS: {"color": "#0b6bcb", "marker": "o"},
    READ_FLOOR: {"color": "#777777", "linestyle": "--"},
    "flashmla": {"color": "#d9480f", "marker": "s"},
    "flashinfer": {"color": "#2b8a3e", "marker": "^"},
    "fa3": {"color": "#e8a000", "marker": "D"},
    "sglang_triton_cap64": {"color": "#d6336c", "marker": "x"},
    "sglang_triton": {"color": "#862e9c", "marker": "v"},
}
# A kernel this many times slower than ours would flatten the rest on a linear axis.
LOG_AXIS_BEYOND = 10


def draw_chart(results: Results, path: Path) -> None:
    kinds = list(dict.fromkeys(row.layer for row in results.rows))
    head_counts = sorted({row.heads for row in results.rows})
    figure = Figure(
        figsize=(1 + 4.5 * len(kinds), 0.6 + 3 * len(head_counts)), layout="constrained"
    )
    figure.suptitle(f"Sparse decode on {results.gpu}", parse_math=False)
    panels = figure.subplots(len(head_counts), len(kinds), squeeze=False)
    for heads, line_of_panels in zip(head_counts, panels, strict=True):
        for kind, panel in zip(kinds, line_of_panels, strict=True):
            rows = [row for row in results.rows if (row.layer, row.heads) == (kind, heads)]
            rows.sort(key=lambda row: row.batch)
            for name, style in STYLES.items():
                if points := [(row.batch, row.us[name]) for row in rows if name in row.us]:
                    label = name.replace("_", " ")
                    panel.plot(*zip(*points, strict=True), label=label, markersize=3, **style)
            if any(max(row.us.values()) > LOG_AXIS_BEYOND * row.us[OURS] for row in rows):
                panel.set_yscale("log")
            else:
                panel.set_ylim(bottom=0)
            panel.set_title(f"{kind.upper()} layer, {heads} heads", parse_math=False)
            panel.set(xlabel="Batch", ylabel="µs per layer")
            panel.grid(alpha=0.3)
    panels[0, 0].legend()
    figure.savefig(path, dpi=110)
