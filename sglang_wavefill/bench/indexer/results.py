"""An indexer benchmark's results: how they are stored, printed and drawn."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeFloat, PositiveFloat

from sglang_wavefill.bench.report import (
    draw_grid,
    framed,
    over_each_stock,
    over_read_floor,
    over_stock,
    summarise,
    time_cells,
)
from sglang_wavefill.bench.results import (
    OURS,
    Provenance,
    Timed,
    join_results,
    read_results,
)
from sglang_wavefill.ops.indexer.config import KernelConfig
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.printing import format_table

# FP8 tensor cores keep about 13 bits of a sum, so logits this near, in their row's RMS, are a tie.
TIE = 2e-3


class ConfigTrial(BaseModel):
    tiling: KernelConfig
    us: PositiveFloat


class IndexerRow(Timed):
    layer: IndexerSpec
    batch: int
    context: int
    longest_context: int
    uneven: bool
    context_limit: int
    keys: int
    tiling: KernelConfig
    ctas: int
    tuned: bool
    route: Literal["ours", "stock"]
    """What a server would then have run. Our kernel is timed either way."""
    top_k: int
    top_k_gap: dict[str, NonNegativeFloat]
    """Each kernel's `top_k_gap`. Up to `TIE`, its top-k is the reference's, ties aside."""
    sweep: list[ConfigTrial]

    @property
    def lengths(self) -> str:
        longest = f"{self.longest_context}+" * (self.longest_context != self.context)
        return f"{longest}{self.context} tokens"

    @property
    def form(self) -> str:
        model = "DSA" if self.layer.ratio == 1 else "V4"
        return f"{'uneven' if self.uneven else 'even'}, {model} {self.layer}"

    @property
    def case(self) -> str:
        return f"{self.lengths}, {self.form}"


class IndexerResults(Provenance):
    family: Literal["indexer"] = "indexer"
    rows: list[IndexerRow]

    def report(self) -> str:
        lines: list[str] = []
        for case in dict.fromkeys(row.case for row in self.rows):
            rows = [row for row in self.rows if row.case == case]
            lines += ["", f"{case}:", format_table([_as_cells(row) for row in rows])]
            lines += [*over_stock(case, rows), *over_each_stock(case, rows)]
            lines += over_read_floor(case, rows)
            lines += _by_config(case, [row for row in rows if row.sweep])
        same = sum(map(_has_the_same_top_k, self.rows))
        lines += [
            "",
            f"Our top-k is the reference's, ties aside, in {same} of {len(self.rows)} rows.",
        ]
        return framed(self, lines)

    def draw(self, path: Path) -> None:
        """Save a chart with a column per context, and a line per indexer, even and uneven."""
        panels: dict[tuple[str, str], list[IndexerRow]] = {}
        for row in self.rows:
            panels.setdefault((row.lengths, row.form), []).append(row)
        lines = list(dict.fromkeys(line for _, line in panels))
        draw_grid(f"The indexer on {self.gpu}", panels, lines, path)


def load_indexer_results(*paths: Path) -> IndexerResults:
    """Read and join files of results, which must have the same GPU and versions."""
    files = read_results(paths, IndexerResults)
    return join_results(paths, files, lambda row: (row.case, row.batch), "a context and batch")


def _by_config(case: str, rows: Sequence[IndexerRow]) -> Iterator[str]:
    gaps: dict[KernelConfig, list[float]] = {}
    for row in rows:
        best = min(trial.us for trial in row.sweep)
        for trial in row.sweep:
            gaps.setdefault(trial.tiling, []).append(trial.us / best)
    for config, each in gaps.items():
        yield f"{case}, {config}, time over the sweep's best: {summarise(each)}"


def _has_the_same_top_k(row: IndexerRow) -> bool:
    return OURS in row.top_k_gap and row.top_k_gap[OURS] <= TIE


def _as_cells(row: IndexerRow) -> dict[str, object]:
    return {
        "batch": row.batch,
        "tiling": row.tiling,
        **time_cells(row),
        "error": f"{row.relative_error[OURS]:.0e}" if OURS in row.relative_error else "-",
        "top-k": "same" if _has_the_same_top_k(row) else "DIFFERS",
        "route when timed": row.route,
    }
