"""A sparse benchmark's results: how they are stored, printed and drawn."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from sglang_wavefill.bench.report import (
    draw_grid,
    framed,
    over_each_stock,
    over_fixed_targets,
    over_stock,
    summarise,
    time_cells,
)
from sglang_wavefill.bench.results import (
    OURS,
    Provenance,
    Stored,
    Timed,
    join_results,
    read_results,
)
from sglang_wavefill.errors import BadInput
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.spec import LAYER_KINDS, Contexts, SparseSpec
from sglang_wavefill.planner.plan import DSA_RATIO
from sglang_wavefill.printing import format_table


class Launched(Stored):
    """A stored sparse launch. Files from before the balanced schedule lack the optional fields."""

    block_h: int
    nsplit: int
    tiles_per_split: int | None = None
    variant: str | None = None
    whole: int | None = None
    parts: int | None = None
    one_launch: bool | None = None
    ctas_per_sm: int | None = None

    @property
    def split(self) -> SplitConfig:
        nsplit, min_tiles = 1 if self.parts else self.nsplit, self.tiles_per_split or 1
        return SplitConfig(
            nsplit, min_tiles, self.whole or 0, self.parts or 0, bool(self.one_launch)
        )


class Trial(Launched):
    """One launch of a sweep."""

    tiles_per_split: int
    us: PositiveFloat


class SparseRow(Launched, Timed):
    layer: str
    heads: int
    batch: int
    window: int
    capacity: int
    context: int
    longest_context: int
    route: Literal["ours", "stock"]
    """What a server would then have run. Our kernel is timed either way."""
    sweep: list[Trial] = Field(default_factory=list)
    sms: int | None = None
    tuned: bool | None = None
    schedule_us: float | None = None
    layout: Literal["dsa", "dsa_bf16"] | None = None
    """The cache layout of a DSA layer, or `None` for V4."""
    tokens: PositiveInt | None = None
    """The tokens of each request in a verify, which launches as `batch * tokens` requests."""

    @property
    def form(self) -> str:
        """A suffix for labels, which says how the row differs from a V4 decode of one token."""
        rows = {None: "", "dsa": ", FP8", "dsa_bf16": ", bf16"}[self.layout]
        return rows + (f", verify {self.tokens}" if self.tokens else "")

    @property
    def contexts(self) -> Contexts:
        return Contexts(self.context, self.longest_context)

    def as_spec(self) -> SparseSpec:
        """Return the spec that the planner was given."""
        ratios = {kind: ratio for ratio, kind in LAYER_KINDS.items()} | {"dsa": DSA_RATIO}
        layout = self.layout or "v4"
        return SparseSpec(self.heads, self.window, self.capacity, ratios[self.layer], layout)


class SparseResults(Provenance):
    rows: list[SparseRow]

    @property
    def contexts(self) -> set[Contexts]:
        return {row.contexts for row in self.rows}

    def report(self) -> str:
        lines = [format_table([_as_cells(row) for row in self.rows])]
        for heads, form in sorted({(row.heads, row.form) for row in self.rows}):
            rows = [row for row in self.rows if (row.heads, row.form) == (heads, form)]
            label = f"{heads} heads{form}"
            lines += over_stock(label, rows)
            if rows[0].layout:
                lines += over_each_stock(label, rows)
            if swept := [row for row in rows if row.sweep]:
                gaps = (row.us[OURS] / min(trial.us for trial in row.sweep) for row in swept)
                lines.append(f"{label}, time over the sweep's best: {summarise(gaps)}")
            lines += over_fixed_targets(label, rows)
        return framed(self, lines)

    def draw(self, path: Path) -> None:
        """Save a chart with a column for each layer kind, and a line of panels per head count."""
        panels: dict[tuple[str, str], list[SparseRow]] = {}
        for row in self.rows:
            panels.setdefault(
                (f"{row.layer.upper()} layer{row.form}", f"{row.heads} heads"), []
            ).append(row)
        lines = [f"{heads} heads" for heads in sorted({row.heads for row in self.rows})]
        draw_grid(f"Sparse decode on {self.gpu}", panels, lines, path)


def load_sparse_results(*paths: Path) -> SparseResults:
    """Read and join files of results, which must have the same GPU, versions and contexts."""
    files = read_results(paths, SparseResults)
    for path, results in zip(paths, files, strict=True):
        if results.contexts != files[0].contexts:
            raise BadInput(f"{path} has other contexts than {paths[0]}: load it alone")
    return join_results(
        paths, files, lambda r: (r.layer, r.form, r.heads, r.batch), "a layer, heads and batch"
    )


def _as_cells(row: SparseRow) -> dict[str, object]:
    cells: dict[str, object] = {"layer": row.layer + row.form, "heads": row.heads}
    cells |= {"batch": row.batch, "BLOCK_H": row.block_h, "NSPLIT": row.nsplit}
    cells |= {"launch": f"{row.variant} {row.split.brief}"} if row.variant else {}
    return cells | time_cells(row) | {"route when timed": row.route}
