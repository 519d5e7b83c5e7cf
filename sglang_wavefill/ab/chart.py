"""Draws an A/B's chart."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from .results import Results
from .summary import ArmSummary, Summary

COLOURS = ("#d9480f", "#0b6bcb", "#2b8a3e", "#862e9c", "#e8a000", "#d6336c", "#0c8599", "#555555")
MARKERS = "soD^vP<>"
# An interval from two runs can span decades, and would flatten the ratios.
WIDEST_SHOWN = 0.3


def draw(results: Results, summary: Summary) -> Figure:
    """Plot throughput, its ratio to the baseline's, and inter-token latency against concurrency."""
    figure = Figure(figsize=(12, 3.9), layout="constrained")
    throughput, ratios, latency = panels = figure.subplots(1, 3)
    levels = results.workload.concurrency
    for index, (arm, found) in enumerate(zip(results.arms, summary.arms, strict=True)):
        colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
        places = [levels.index(row.concurrency) for row in found.rows]
        # Matplotlib reads `$` as TeX, and hides a label that starts with `_`.
        label = " " + arm.name.replace("$", r"\$")
        rates = [row.tokens_per_s for row in found.rows]
        throughput.plot(places, rates, color=colour, marker=marker, markersize=4, label=label)
        for place in places:
            each = [point.tokens_per_s for point in results.points_of(arm, levels[place])]
            throughput.plot([place] * len(each), each, "_", color=colour, alpha=0.6)
        latency.plot(places, [row.itl_p50_ms for row in found.rows], c=colour, marker=marker, ms=4)
        latency.plot(places, [row.itl_p99_ms for row in found.rows], ":", color=colour)
        aside = 0.12 * (index - len(results.arms) / 2)
        _draw_ratios(ratios, found, [place + aside for place in places], colour, marker)

    throughput.set_title("Tokens/s (dashes are single runs)")
    throughput.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    latency.set_title("ms between tokens: p50, p99 dotted")
    for panel in (throughput, latency):
        panel.set_ylim(0, 1.08 * panel.get_ylim()[1])
    ratios.set_title("Tokens/s over the baseline's")
    ratios.axhline(1, color=COLOURS[0], linewidth=1)
    for panel in panels:
        panel.set_xticks(range(len(levels)), map(str, levels))
        panel.set(xlabel="Concurrency", xlim=(-0.4, len(levels) - 0.6))
        panel.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _draw_ratios(
    panel: Axes, arm: ArmSummary, places: list[float], colour: str, marker: str
) -> None:
    for place, speed in zip(places, (row.speed for row in arm.rows), strict=True):
        if speed is None:
            continue
        panel.plot(place, speed.ratio, color=colour, marker=marker, markersize=5)
        if speed.low is not None and speed.high is not None:
            shown = speed.high < speed.ratio * (1 + WIDEST_SHOWN)
            ends = (speed.ratio * (1 + side * WIDEST_SHOWN) for side in (-1, 1))
            low, high = (speed.low, speed.high) if shown else ends
            panel.vlines(place, low, high, color=colour, linestyle="-" if shown else ":")
