"""The fused block in SGLang: the modes and steps in which it runs."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.model_executor.runner_utils.capture_mode import get_is_capture_mode

from sglang_wavefill.engines.common.block.fused import FusedBlock
from sglang_wavefill.engines.common.block.layers import Swaps
from sglang_wavefill.engines.sglang.compat import leaves_post_and_pre_apart
from sglang_wavefill.engines.sglang.support import is_served, require_block_mode
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import logger
from sglang_wavefill.ops.block.plan import SIDE_STREAMS, SWITCHES, BlockPlan
from sglang_wavefill.ops.block.spec import HyperConnectionSpec, ProjectionSpec
from sglang_wavefill.planner.devices import SM90, Gpu
from sglang_wavefill.race.block import piece_races
from sglang_wavefill.tables.lookup import TunedTables

from .model import V4Layers
from .seams import swaps

MISSED_WITH_DP = "they missed the log-probability check with data-parallel attention"


class SglangBlock(FusedBlock[V4Layers]):
    _switches = SWITCHES

    def __init__(
        self, runner: Any, gpu: Gpu, setting: bool | None, tuned_tables: TunedTables | None
    ) -> None:
        require_block_mode(runner.server_args)
        if not check_cuda_graph_backend(Phase.DECODE, Backend.FULL):
            raise Unsupported("decode is not captured in full CUDA graphs")
        layers = V4Layers(runner.model)
        fused_mhc = layers.layers[0].use_fused_mhc_post_pre
        races = piece_races(layers.specs, gpu, "sglang", fused_mhc)
        super().__init__(runner.model, layers, gpu, setting, races, tuned_tables)
        gemm = get_fp8_gemm_runner_backend().value
        defaults = ("auto",) if gpu.architecture == SM90 else ("auto", "cutlass")
        if gemm not in defaults:
            self._refuse_to_race_fp8(f"--fp8-gemm-backend {gemm}")
        if not (fused_mhc or leaves_post_and_pre_apart()):
            self._refuse(HyperConnectionSpec.kind, "SGLang's own joined post and pre is turned off")
        if setting is None and is_dp_attention_enabled():
            projections = (each for each in layers.specs if isinstance(each, ProjectionSpec))
            self._refused |= {each.kind: MISSED_WITH_DP for each in projections}
        if not envs.SGLANG_OPT_USE_MULTI_STREAM_OVERLAP.get():
            self._refuse(SIDE_STREAMS, "SGLANG_OPT_USE_MULTI_STREAM_OVERLAP is off")

    def check(self) -> None:
        if MISSED_WITH_DP in self._refused.values():
            logger.info(f"wavefill keeps the stock projections: {MISSED_WITH_DP}")
        super().check()

    def _captures_decode(self, forward_batch: Any = None, *_: Any, **__: Any) -> bool:
        return bool(get_is_capture_mode()) and is_served(forward_batch)

    def _swaps(self, plan: BlockPlan) -> Swaps:
        return swaps(self._layers, plan)
