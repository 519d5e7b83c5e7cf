"""Starts the fused block in SGLang, once for each model. A runner may build several backends."""

from functools import partial
from typing import TYPE_CHECKING, Any

from sglang_wavefill.engines.common.block.start import races_of_block, start_block
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.race.base import Race
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables

if TYPE_CHECKING:
    from .capture import SglangBlock


def block_races(runner: Any, gpu: Gpu, settings: Settings) -> list[Race]:
    """Return the block's races, and ask the other ranks to wait for them. It never raises."""
    if hasattr(runner, "wavefill_block"):
        return []
    return races_of_block(partial(_build, runner, gpu, settings, None), settings)


def start_in_sglang(
    runner: Any, gpu: Gpu, settings: Settings, tuned_tables: TunedTables | None = None
) -> str:
    if not hasattr(runner, "wavefill_block"):
        build = partial(_build, runner, gpu, settings, tuned_tables)
        runner.wavefill_block = start_block("SGLang", build, settings)
    return str(runner.wavefill_block)


def _build(
    runner: Any, gpu: Gpu, settings: Settings, tuned_tables: TunedTables | None
) -> "SglangBlock":
    from .capture import SglangBlock  # It needs parts of SGLang that attention does not.

    return SglangBlock(runner, gpu, settings.fused_block, tuned_tables)
