"""Draws each kernel's time over the read floor's, mix by mix, one panel for each shape."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from sglang_wavefill.bench.chart import STYLES
from sglang_wavefill.bench.results import OURS, READ_FLOOR

from .results import DenseResults

TICKS = (1, 1.5, 2, 3, 5, 10, 20, 50)


def draw_dense_chart(results: DenseResults, path: Path) -> None:
    cases = list(dict.fromkeys(row.case for row in results.rows))
    figure = Figure(figsize=(10, 0.8 + 3 * len(cases)), layout="constrained")
    figure.suptitle(f"Dense decode on {results.gpu}", parse_math=False)
    legend = {}
    for case, (panel,) in zip(cases, figure.subplots(len(cases), squeeze=False), strict=True):
        rows = [row for row in results.rows if row.case == case and READ_FLOOR in row.us]
        for name, style in STYLES.items():
            timed = [(x, r.us[name] / r.us[READ_FLOOR]) for x, r in enumerate(rows) if name in r.us]
            if timed and name != READ_FLOOR:
                (legend[name.replace("_", " ")],) = panel.plot(
                    *zip(*timed, strict=True),
                    linestyle="",
                    zorder=3 if name == OURS else 2,
                    **style,
                )
        panel.set_yscale("log")
        bottom, top = panel.get_ylim()
        panel.set_yticks(TICKS, [f"{tick:g}" for tick in TICKS])
        panel.yaxis.set_minor_formatter(NullFormatter())
        mixes = [row.mix for row in rows]
        panel.set_xticks(range(len(rows)), mixes, size=8, rotation=20, parse_math=False)
        panel.set(ylim=(min(bottom, 1), max(top, 2)), ylabel="Time over the read floor")
        panel.set_title(case, parse_math=False)
        panel.grid(alpha=0.3)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=110)
