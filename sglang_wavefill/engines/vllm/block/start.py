"""Starts the fused block in vLLM."""

from typing import TYPE_CHECKING, Any

from sglang_wavefill.engines.common.block.start import start_block
from sglang_wavefill.ops.block.plan import block_obstacle
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.settings import Settings

if TYPE_CHECKING:
    from .capture import VllmBlock


def start_in_vllm(model: Any, config: Any, gpu: Gpu, settings: Settings) -> str:
    def build() -> "VllmBlock":
        from .capture import VllmBlock  # It needs parts of vLLM that attention does not.

        return VllmBlock(model, config, gpu, settings.fused_block)

    return start_block("vLLM", build, block_obstacle(gpu, settings.fused_block), settings)
