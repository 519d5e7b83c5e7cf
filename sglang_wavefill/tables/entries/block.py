"""A tuned table's entries for the pieces of V4's fused block."""

from sglang_wavefill.ops.block.config import KernelConfig, candidate_configs
from sglang_wavefill.ops.block.spec import PieceSpec
from sglang_wavefill.planner.devices import Architecture

from .base import Entry


class PieceEntry(Entry, frozen=True):
    """The tuned tile of one piece. Its `batch` counts rows."""

    stored_in = "block_entries"

    piece: PieceSpec
    tile: KernelConfig

    @property
    def spec(self) -> PieceSpec:
        return self.piece

    @property
    def launch(self) -> str:
        return str(self.tile)

    def runs_on(self, sm: Architecture) -> bool:
        return self.tile in candidate_configs(self.piece, self.batch)
