"""One way to launch a layer: a variant, and how the batch's tiles are cut among its CTAs."""

from dataclasses import dataclass

from .layers import Layer
from .occupancy import ceil_div
from .variants import Variant

STATISTICS_BYTES = 8  # A log-sum-exp and a factor, in float32.
PIECE_BYTES = 512 * 2 + STATISTICS_BYTES  # One head of one piece in scratch.
# About 32 MiB, out of the engine's small reserve. With fewer pieces, some stored tuned tables
# would no longer fit.
SCRATCH_BYTES = 32_640 * PIECE_BYTES
MAX_NSPLIT = 256
MOST_PARTS = 256
# The balanced schedule has a table of fixed size, and counts tiles in 32 bits.
MOST_BALANCED_BATCH = 4_096
MOST_BALANCED_TILES = 1 << 30


@dataclass(frozen=True)
class Cut:
    """Uniform, unless it has `parts`."""

    nsplit: int = 1
    tiles_per_split: int = 1
    """The fewest tiles that are worth a CTA. Short requests leave the other CTAs idle."""
    whole: int = 0
    """So many requests come first and are not split. They fill whole waves."""
    parts: int = 0
    """The balanced schedule cuts all of the batch's tiles into so many equal runs."""
    one_launch: bool = False
    """The last CTA to finish a request merges it."""

    @property
    def family(self) -> str:
        return "balanced" if self.parts else "tail" if self.whole else "uniform"

    @property
    def brief(self) -> str:
        """
        >>> Cut(nsplit=5, whole=132, one_launch=True).brief
        'tail+join'
        """
        return self.family + ("+join" if self.one_launch else "")


@dataclass(frozen=True)
class Grid:
    variant: Variant
    ctas_per_sm: int
    layer: Layer
    batch: int
    cut: Cut

    @property
    def head_tiles(self) -> int:
        return ceil_div(self.layer.heads, self.variant.block_h)

    @property
    def nsplit(self) -> int:
        """For a balanced cut, the parts for each request, rounded up."""
        return ceil_div(self.cut.parts, self.batch) or self.cut.nsplit

    @property
    def ctas(self) -> int:
        return self.head_tiles * (self.cut.parts or self.cut.whole + self._splits)

    @property
    def scratch_bytes(self) -> int:
        pieces = 2 * self.cut.parts or (self._splits if self.cut.nsplit > 1 else 0)
        return pieces * self.layer.heads * PIECE_BYTES

    @property
    def is_legal(self) -> bool:
        """Whether the kernels can run it in a backend's scratch. Every legal grid is right."""
        cut, tiles = self.cut, self.variant.tiles(self.layer.most_keys)
        if cut.parts:
            fits = self.batch <= MOST_BALANCED_BATCH and self.batch * tiles <= MOST_BALANCED_TILES
            fits &= 0 < cut.parts <= MOST_PARTS and (cut.nsplit, cut.whole) == (1, 0)
        else:
            fits = 1 <= cut.nsplit <= MAX_NSPLIT and 0 <= cut.whole < self.batch
        fits &= 1 <= cut.tiles_per_split <= tiles
        return fits and self.scratch_bytes <= SCRATCH_BYTES

    @property
    def _splits(self) -> int:
        return (self.batch - self.cut.whole) * self.cut.nsplit

    def __str__(self) -> str:
        return f"{self.variant.name} {self.cut.brief}"
