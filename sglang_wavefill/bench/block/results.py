"""The fused block's benchmark results: how they are stored, printed and drawn."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeFloat, PositiveFloat

from sglang_wavefill.bench.report import draw_grid, framed, over_read_floor, over_stock, time_cells
from sglang_wavefill.bench.results import OURS, Provenance, Timed, join_results, read_results
from sglang_wavefill.ops.block.config import KernelConfig
from sglang_wavefill.printing import format_table


class TileTrial(BaseModel):
    tile: KernelConfig
    us: PositiveFloat


class BlockRow(Timed):
    piece: str
    heads: int
    hidden: int
    batch: int
    """The number of rows, which in a verify counts each draft token."""
    tile: KernelConfig | None = None
    route: Literal["ours", "stock"] | None = None
    """What a server would then have run. The chain has neither this nor a tile of its own."""
    rms_error: dict[str, NonNegativeFloat]
    sweep: list[TileTrial]

    @property
    def shape(self) -> str:
        return f"{self.heads} heads, hidden size {self.hidden}"


class BlockResults(Provenance):
    family: Literal["block"] = "block"
    rows: list[BlockRow]

    def report(self) -> str:
        lines: list[str] = []
        for (shape, piece), rows in self._by_shape_and_piece().items():
            lines += ["", f"{piece}, {shape}:", format_table([_as_cells(row) for row in rows])]
            lines += [*over_stock(piece, rows), *over_read_floor(piece, rows)]
        return framed(self, lines)

    def draw(self, path: Path) -> None:
        """Save a chart with a column per shape of rank, and a line per piece."""
        pieces = list(dict.fromkeys(row.piece for row in self.rows))
        draw_grid(f"The fused block on {self.gpu}", self._by_shape_and_piece(), pieces, path)

    def _by_shape_and_piece(self) -> dict[tuple[str, str], list[BlockRow]]:
        groups: dict[tuple[str, str], list[BlockRow]] = {}
        for row in self.rows:
            groups.setdefault((row.shape, row.piece), []).append(row)
        return groups


def load_block_results(*paths: Path) -> BlockResults:
    """Read and join files of results, which must have the same GPU and versions."""
    files = read_results(paths, BlockResults)
    return join_results(paths, files, lambda r: (r.shape, r.piece, r.batch), "a piece and batch")


def _as_cells(row: BlockRow) -> dict[str, object]:
    """Return a table's cells. Stock's error is that of its fastest sequence."""
    fastest = min(row.stock_us, key=row.us.__getitem__, default="")
    errors = {"RMS error": row.rms_error.get(OURS), "stock's": row.rms_error.get(fastest)}
    other = min(row.sweep, key=lambda trial: trial.us, default=None)
    cells = {
        "rows": row.batch,
        "tile": row.tile,
        **time_cells(row),
        **{heading: f"{error:.1e}" for heading, error in errors.items() if error is not None},
        "best other tile": other and f"{other.us:.1f} at {other.tile}",
        "route when timed": row.route,
    }
    return {heading: cell for heading, cell in cells.items() if cell is not None}
