"""Starts the fused block in vLLM."""

from functools import partial
from typing import TYPE_CHECKING, Any

from sglang_wavefill.engines.common.block.start import races_of_block, start_block
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.race.base import Race
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables

if TYPE_CHECKING:
    from .capture import VllmBlock


def block_races(model: Any, config: Any, gpu: Gpu, settings: Settings) -> list[Race]:
    """Return the block's races, and ask the other ranks to wait for them. It never raises."""
    return races_of_block(partial(_build, model, config, gpu, settings, None), settings)


def start_in_vllm(
    model: Any, config: Any, gpu: Gpu, settings: Settings, tuned_tables: TunedTables | None = None
) -> str:
    return start_block(
        "vLLM", partial(_build, model, config, gpu, settings, tuned_tables), settings
    )


def _build(
    model: Any, config: Any, gpu: Gpu, settings: Settings, tuned_tables: TunedTables | None
) -> "VllmBlock":
    from .capture import VllmBlock  # It needs parts of vLLM that attention does not.

    return VllmBlock(model, config, gpu, settings.fused_block, tuned_tables)
