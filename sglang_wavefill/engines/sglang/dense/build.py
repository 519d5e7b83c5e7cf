"""Builds the dense backend, or says why the stock one should stay."""

from typing import Any

import torch
from sglang.srt import runtime_context

from ....decode.dense.check import check_packing
from ....decode.dense.decoder import DenseDecoder
from ....decode.device import describe_gpu
from ....errors import Unsupported
from ....planner.dense.plan import cost_of_pins
from ....planner.dense.routing import require_dense_route
from ....settings import Settings
from ...report import Served
from ..modes import require_dense_mode
from .backend import take_over_decode
from .model import read_model
from .pools import Pool

TRITON = "TritonAttnBackend"
# By name, because importing them loads their libraries. Models pass other backends more options.
EXTENDED = (
    *(TRITON, "FlashAttentionBackend", "FlashMLABackend"),
    *("FlashInferAttnBackend", "FlashInferMLAAttnBackend"),
)


def build_dense(stock: Any, runner: Any, settings: Settings) -> tuple[Any, Served]:
    stock_name = type(stock).__name__
    if stock_name not in EXTENDED:
        raise Unsupported(f"SGLang chose {stock_name}, which we do not extend")
    _require_plain_mode(runner)
    if not runner.spec_algorithm.is_none():
        raise Unsupported("speculative decoding verifies in place of decoding, which is not served")
    pool = Pool(runner.token_to_kv_pool)
    sites, kinds = read_model(runner, pool)

    device = torch.device(runner.device, runner.gpu_id)
    gpu = describe_gpu(device, settings.sm_count)
    layers = [kind.layer for kind in kinds]
    require_dense_route(gpu, layers, settings.pins.force_ours, stock_name == TRITON)
    decoder = DenseDecoder(gpu, device, kinds, settings.pins)
    for translated in {site.own_slots for site in sites.values()}:
        check_packing(device, translated)
    token_table = runner.req_to_token_pool.req_to_token
    backend = take_over_decode(stock, decoder, sites, pool, token_table, settings)
    shapes = " and ".join(map(str, decoder.layers))
    return backend, Served(f"{shapes} within {stock_name}", decoder.layers, cost_of_pins)


def _require_plain_mode(runner: Any) -> None:
    parallel, execution = runtime_context.get_parallel(), runtime_context.get_exec()
    require_dense_mode(
        context_parallel=parallel.attn_dcp_size > 1 or parallel.enable_prefill_cp,
        two_batch_overlap=execution.overlap.enable_two_batch_overlap,
        diffusion=bool(execution.dllm.dllm_algorithm),
        encoder_decoder=runner.model_config.is_encoder_decoder,
        unified_memory=runtime_context.get_memory().enable_unified_memory,
        megakernel=getattr(runner.server_args, "enable_nvidia_megakernel", False),
    )
