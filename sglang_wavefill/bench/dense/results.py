"""A dense benchmark's results: how they are stored, printed and drawn."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, field_serializer

from sglang_wavefill.bench.report import (
    STYLES,
    framed,
    over_fixed_targets,
    over_stock,
    summarise,
    time_cells,
)
from sglang_wavefill.bench.results import (
    OURS,
    READ_FLOOR,
    Provenance,
    Timed,
    join_results,
    read_results,
)
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.printing import format_table

CASCADE_OF = {"fa3": "fa3_two_passes", "flashinfer": "flashinfer_cascade"}
TICKS = (1, 1.5, 2, 3, 5, 10, 20, 50)


class DenseRow(Timed):
    layer: DenseSpec
    page_size: int
    mix: str
    batch: int
    keys: int
    block_h: int
    parts: int
    ctas: int
    scratch_bytes: int
    route: Literal["ours", "stock"]
    """What a server would then have run. Our kernel is timed either way."""
    schedule_us: PositiveFloat
    """The schedule's time. Like `packing_us`, it is paid once a step and is not in `us`."""
    packing_us: PositiveFloat
    one_token_us: PositiveFloat | None = None
    """For a verify, the time of our decode of one token on the same keys."""

    @field_serializer("layer")
    def _with_tokens_only_in_a_verify(self, layer: DenseSpec) -> dict[str, Any]:
        return {name: n for name, n in asdict(layer).items() if (name, n) != ("tokens", 1)}

    @property
    def stock_us(self) -> dict[str, float]:
        """The times of the kernels that an engine would run. None runs a cascade."""
        cascades = CASCADE_OF.values()
        return {name: us for name, us in super().stock_us.items() if name not in cascades}

    @property
    def verify_cost(self) -> float | None:
        """A verify's time as a multiple of a one-token step's, or `None` for a one-token step."""
        return self.us[OURS] / self.one_token_us if self.one_token_us else None

    @property
    def case(self) -> str:
        pages = f", pages of {self.page_size}" if self.page_size > 1 else ""
        return f"{self.layer}{pages}"


class DenseResults(Provenance):
    family: Literal["dense"] = "dense"
    rows: list[DenseRow]

    def report(self) -> str:
        lines = [format_table([_as_cells(row) for row in self.rows])]
        for case in dict.fromkeys(row.case for row in self.rows):
            rows = [row for row in self.rows if row.case == case]
            lines += [*over_stock(case, rows), *over_fixed_targets(case, rows)]
            for name in CASCADE_OF.values():
                if gains := [row.us[name] / row.us[OURS] for row in rows if name in row.us]:
                    lines.append(f"{case}, over {name}, told the groups: {summarise(gains)}")
            if costs := [row.verify_cost for row in rows if row.verify_cost]:
                lines.append(f"{case}, time over our one-token step: {summarise(costs)}")
        return framed(self, lines)

    def draw(self, path: Path) -> None:
        """Save a chart of each kernel's time over the read floor's, with a panel for each shape."""
        # These are slow to import, and most runs draw nothing.
        from matplotlib.figure import Figure
        from matplotlib.ticker import NullFormatter

        cases = list(dict.fromkeys(row.case for row in self.rows))
        figure = Figure(figsize=(10, 0.8 + 3 * len(cases)), layout="constrained")
        figure.suptitle(f"Dense decode on {self.gpu}", parse_math=False)
        legend = {}
        for case, (panel,) in zip(cases, figure.subplots(len(cases), squeeze=False), strict=True):
            rows = [row for row in self.rows if row.case == case and READ_FLOOR in row.us]
            for name, style in STYLES.items():
                timed = [
                    (x, r.us[name] / r.us[READ_FLOOR]) for x, r in enumerate(rows) if name in r.us
                ]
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


def load_dense_results(*paths: Path) -> DenseResults:
    """Read and join files of results, which must have the same GPU and versions."""
    files = read_results(paths, DenseResults)
    return join_results(paths, files, lambda row: (row.case, row.mix), "a shape and mix")


def _as_cells(row: DenseRow) -> dict[str, object]:
    cells: dict[str, object] = {"shape": row.case, "mix": row.mix, "CTAs": row.ctas}
    cells |= time_cells(row)
    if row.verify_cost:
        cells |= {"one token": f"{row.one_token_us:.1f}", "cost": f"{row.verify_cost:.2f}x"}
    once_a_step = f"{row.packing_us:.1f}+{row.schedule_us:.1f}"
    return cells | {"a step": once_a_step, "route when timed": row.route}
