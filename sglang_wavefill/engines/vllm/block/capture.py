"""The fused block in vLLM: the modes and steps in which it runs."""

from typing import Any

import torch
from vllm.config import CompilationMode, CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import get_forward_context

from sglang_wavefill.engines.common.block.fused import FusedBlock
from sglang_wavefill.engines.common.block.layers import Swaps
from sglang_wavefill.errors import Unsupported, refuse_modes
from sglang_wavefill.ops.block.plan import BlockPlan
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.race.block import piece_races
from sglang_wavefill.tables.lookup import TunedTables

from .model import V4Layers
from .seams import swaps


class VllmBlock(FusedBlock[V4Layers]):
    def __init__(
        self, model: Any, config: Any, gpu: Gpu, setting: bool | None,
        tuned_tables: TunedTables | None,
    ) -> None:  # fmt: skip
        offload, compilation = config.offload_config, config.compilation_config
        refuse_modes({
            "LoRA": config.lora_config,
            "torch.compile": compilation.mode == CompilationMode.STOCK_TORCH_COMPILE,
            "weight offloading": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            # A rank that joined later could not take part in the ranks' agreement.
            "elastic expert parallelism": config.parallel_config.enable_elastic_ep,
        })  # fmt: skip
        if not compilation.cudagraph_mode.has_full_cudagraphs():
            raise Unsupported("decode is not captured in full CUDA graphs")
        layers, self._config = V4Layers(model), config
        races = piece_races(layers.specs, gpu, "vllm")
        super().__init__(model, layers, gpu, setting, races, tuned_tables)
        if (backend := config.kernel_config.linear_backend) != "auto":
            self._refuse_to_race_fp8(f"--linear-backend {backend}")
        # vLLM chooses a kernel, and so a layout of weights, for each linear layer by itself.
        for spec in self._layers.specs:
            try:
                for weights, _ in self._layers.instances(spec):
                    weights.expect(spec, self._layers.device)  # type: ignore[arg-type]
            except Unsupported as error:
                self._refuse(spec.kind, str(error))

    def check(self) -> None:
        with set_current_vllm_config(self._config):
            super().check()

    def _captures_decode(self, *_: Any, **__: Any) -> bool:
        # A piecewise graph is replayed for prefill too.
        piecewise = get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
        return torch.cuda.is_current_stream_capturing() and not piecewise

    def _swaps(self, plan: BlockPlan) -> Swaps:
        return swaps(self._layers, plan)
