"""Lays out an indexer benchmark's chart."""

from pathlib import Path

from sglang_wavefill.bench.chart import draw_grid

from .results import IndexerResults, IndexerRow


def draw_indexer_chart(results: IndexerResults, path: Path) -> None:
    """A column for each context, and a line of panels for each indexer, even and uneven."""
    panels: dict[tuple[str, str], list[IndexerRow]] = {}
    for row in results.rows:
        panels.setdefault((row.lengths, row.form), []).append(row)
    lines = list(dict.fromkeys(line for _, line in panels))
    draw_grid(f"The indexer on {results.gpu}", panels, lines, path)
