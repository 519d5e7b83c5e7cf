"""The tiles into which a piece may be cut, and the rule that chooses among them."""

from dataclasses import dataclass

from sglang_wavefill.planner.waves import ceil_div

from .spec import PROJECTION_WARPS, STEP, WARP_COLUMNS, PieceSpec, ProjectionSpec

ROW_TILES = (8, 16, 32)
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
    """Return the tiles that suit so many rows, narrowest first."""
    tile = next((tile for tile in ROW_TILES if tile >= rows), ROW_TILES[-1])
    if isinstance(spec, ProjectionSpec):
        # Wider tiles would not fit in registers.
        widths = (16, 32, 64) if spec.fp8 else (16, 32) if tile < ROW_TILES[-1] else (16,)
        return [KernelConfig(n, tile) for n in widths if spec.outputs // spec.groups % n == 0]
    return [KernelConfig(warps * WARP_COLUMNS, tile) for warps in (2, 4, 8)]


def default_config(spec: PieceSpec, rows: int, sms: int) -> KernelConfig:
    """Return the narrowest tile that runs in one wave, or else the widest.

    >>> wq_b = ProjectionSpec("wq_b", 8_192, 1_024, fp8=True)
    >>> [str(default_config(wq_b, 4, sms)) for sms in (132, 264)]
    ['64 columns x 8 rows', '32 columns x 8 rows']
    """
    configs = candidate_configs(spec, rows)
    return next((each for each in configs if each.ctas(spec, rows) <= sms), configs[-1])


def prefetched_steps(spec: ProjectionSpec, config: KernelConfig) -> int:
    """Return how many steps of its weights a warp loads before the previous kernel ends."""
    return PREFETCH_BYTES // (PROJECTION_WARPS * STEP * config.columns * (1 if spec.fp8 else 2))


def max_registers(config: KernelConfig) -> int:
    """Return a projection's limit of registers per thread.

    At 128 a CTA fits beside one of the previous projection, as it must to load its weights early.
    Tiles of more than 8 rows would spill there.
    """
    return 128 if config.rows == ROW_TILES[0] else 255
