"""The tiles into which a piece may be cut, and the rule that chooses among them."""

from dataclasses import dataclass

from sglang_wavefill.planner.waves import ceil_div

from .spec import PieceSpec, ProjectionSpec

ROW_TILES = (8, 16, 32)
CONNECTION_TILES = ((64, 8), (128, 8), (128, 16))
PREFETCH_BYTES = 64 << 10  # This is half of a CTA's registers, when two share an SM.


@dataclass(frozen=True)
class KernelConfig:
    """One CTA's tile. Its columns are a projection's outputs, or a hyper-connection's hidden."""

    columns: int
    rows: int

    def grid(self, spec: PieceSpec, rows: int) -> tuple[int, int]:
        columns = spec.outputs if isinstance(spec, ProjectionSpec) else spec.hidden
        return columns // self.columns, ceil_div(rows, self.rows)

    def ctas(self, spec: PieceSpec, rows: int) -> int:
        across, down = self.grid(spec, rows)
        return across * down

    def __str__(self) -> str:
        return f"{self.columns} columns x {self.rows} rows"


def candidate_configs(spec: PieceSpec, rows: int) -> list[KernelConfig]:
    """Return the tiles that suit so many rows, smallest first."""
    if not isinstance(spec, ProjectionSpec):
        return [KernelConfig(*tile) for tile in CONNECTION_TILES]
    tile = next((tile for tile in ROW_TILES if tile >= rows), ROW_TILES[-1])
    # Wider tiles would not fit in registers.
    widths = (16, 32, 64) if all(each.fp8 for each in spec.linears) else (16,)
    return [KernelConfig(width, tile) for width in widths]


def default_config(spec: PieceSpec, rows: int, sms: int) -> KernelConfig:
    """Return the smallest tile that runs in one wave, or else the largest.

    >>> from .spec import Linear
    >>> wq_b = ProjectionSpec("wq_b", 1_024, (Linear("wq_b", 8_192, fp8=True),))
    >>> [str(default_config(wq_b, 4, sms)) for sms in (132, 264)]
    ['64 columns x 8 rows', '32 columns x 8 rows']
    """
    configs = candidate_configs(spec, rows)
    return next((each for each in configs if each.ctas(spec, rows) <= sms), configs[-1])


def register_budget(spec: ProjectionSpec, config: KernelConfig, sms: int) -> tuple[int, int]:
    """Return the bytes of weights that a CTA loads before its wait, and its registers per thread.

    At 128 registers two CTAs share an SM, so one can load while the previous projection runs.
    """
    if config.rows > ROW_TILES[0]:  # The rows themselves would spill at 128.
        return PREFETCH_BYTES, 255
    ctas = config.ctas(spec, config.rows)
    if ctas <= sms and spec.weight_bytes // ctas > PREFETCH_BYTES:
        return 2 * PREFETCH_BYTES, 255  # It has an SM to itself, and more weights to load.
    return PREFETCH_BYTES, 128
