"""The race of each piece of V4's fused block against the sequence that the engine would run."""

from collections.abc import Sequence
from dataclasses import dataclass

from sglang_wavefill.ops.block.config import ROW_TILES
from sglang_wavefill.ops.block.plan import MAX_ROWS, shipped_wins
from sglang_wavefill.ops.block.spec import PieceSpec, ProjectionSpec
from sglang_wavefill.planner.devices import Gpu

from .base import EngineName, Race

STOCK_KERNELS = SGLANG, FUSED_MHC, VLLM = "sglang", "sglang_fused_mhc", "vllm"
# Our time grows with the rows, so each tile is raced where it is full.
PROJECTION_ROWS = (1, 4, *ROW_TILES)
CONNECTION_ROWS = (1, *ROW_TILES, 64, 128, MAX_ROWS)


@dataclass(frozen=True, kw_only=True)
class BlockRace(Race):
    """One piece's race. Its `batches` count rows."""

    spec: PieceSpec


def piece_races(
    specs: Sequence[PieceSpec], gpu: Gpu, engine: EngineName, fused_mhc: bool = False
) -> list[BlockRace]:
    """Return a race for each of a rank's pieces that was not timed in a server on such a GPU.

    `fused_mhc` says that SGLang joins each post to the next pre.
    """

    def race(spec: PieceSpec) -> BlockRace:
        if isinstance(spec, ProjectionSpec):
            return BlockRace(spec=spec, engine=engine, stock=engine, batches=PROJECTION_ROWS)
        stock = FUSED_MHC if fused_mhc else engine
        return BlockRace(spec=spec, engine=engine, stock=stock, batches=CONNECTION_ROWS)

    shipped = shipped_wins(gpu, specs)
    return [race(spec) for spec in specs if spec.kind not in shipped]
