"""Starts the fused block in SGLang, once for each model."""

from typing import TYPE_CHECKING, Any

from sglang_wavefill.engines.common.block.start import announce_block, start_block
from sglang_wavefill.ops.block.plan import block_obstacle
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.race.base import Race
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables

if TYPE_CHECKING:
    from .capture import SglangBlock


def block_races(runner: Any, gpu: Gpu, settings: Settings) -> list[Race]:
    """Return the block's races, and ask the other ranks to wait for them. It never raises."""
    announce_block()
    return []


def start_in_sglang(
    runner: Any, gpu: Gpu, settings: Settings, tuned_tables: TunedTables | None = None
) -> str:
    def build() -> "SglangBlock":
        from .capture import SglangBlock  # It needs parts of SGLang that attention does not.

        return SglangBlock(runner, gpu, settings.fused_block)

    if not hasattr(runner, "wavefill_block"):  # A runner may build several backends for its model.
        obstacle = block_obstacle(gpu, settings.fused_block)
        runner.wavefill_block = start_block("SGLang", build, obstacle, settings)
    return str(runner.wavefill_block)
