"""Lays out a sparse benchmark's chart."""

from pathlib import Path

from sglang_wavefill.bench.chart import draw_grid

from .results import SparseResults, SparseRow


def draw_sparse_chart(results: SparseResults, path: Path) -> None:
    """A column for each layer kind, and a line of panels for each head count."""
    panels: dict[tuple[str, str], list[SparseRow]] = {}
    for row in results.rows:
        panels.setdefault(
            (f"{row.layer.upper()} layer{row.form}", f"{row.heads} heads"), []
        ).append(row)
    lines = [f"{heads} heads" for heads in sorted({row.heads for row in results.rows})]
    draw_grid(f"Sparse decode on {results.gpu}", panels, lines, path)
