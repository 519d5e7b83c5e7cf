"""Builds the dense backend, or says why the stock one should stay."""

from typing import Any

import torch
from sglang.srt import runtime_context

from sglang_wavefill.engines.common.dense import build_decoder
from sglang_wavefill.engines.common.report import BackendInfo
from sglang_wavefill.engines.sglang.compat import backend_names, uses_megakernel
from sglang_wavefill.engines.sglang.support import dense_drafts, require_dense_mode
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.selftest import check_packing
from sglang_wavefill.settings import Settings

from .dense import WavefillDecode, take_over_decode
from .dense_metadata import MetadataBuilder, Pool, read_model

TRITON = "TritonAttnBackend"
# By name, because importing them loads their libraries. Models pass other backends more options.
EXTENDED = (
    *(TRITON, "FlashAttentionBackend", "FlashMLABackend"),
    *("FlashInferAttnBackend", "FlashInferMLAAttnBackend"),
)


def build_dense(stock: Any, runner: Any, settings: Settings) -> tuple[Any, BackendInfo]:
    stock_name = type(stock).__name__
    if stock_name not in EXTENDED:
        raise Unsupported(f"SGLang chose {stock_name}, which we do not extend")
    _require_plain_mode(runner)
    ours, drafts = _speculation(runner)
    pool = Pool(runner.token_to_kv_pool)
    groups, keys = read_model(runner, pool, tokens=drafts or 1)

    device = torch.device(runner.device, runner.gpu_id)
    decoder, backend_info = build_decoder(device, keys, settings, stock_name, stock_name == TRITON)
    for translated in {group.uses_swa_pool for group in groups.values()}:
        check_packing(device, translated, drafts)
    steps = MetadataBuilder(
        decoder, groups.values(), pool, runner.req_to_token_pool.req_to_token, drafts
    )
    return take_over_decode(stock, ours, decoder, groups, pool, steps, settings), backend_info


def _speculation(runner: Any) -> tuple[type, int]:
    """Our part of the backend's class, and the drafts that it verifies for each request."""
    if runner.spec_algorithm.is_none():
        return WavefillDecode, 0
    from .dense_verify import WavefillVerify

    # Not the server's arguments: adaptive speculation builds a backend for each number of drafts.
    return WavefillVerify, dense_drafts(runtime_context.get_spec(), *backend_names(runner))


def _require_plain_mode(runner: Any) -> None:
    parallel, execution = runtime_context.get_parallel(), runtime_context.get_exec()
    require_dense_mode(
        context_parallel=parallel.attn_dcp_size > 1 or parallel.enable_prefill_cp,
        two_batch_overlap=execution.overlap.enable_two_batch_overlap,
        diffusion=bool(execution.dllm.dllm_algorithm),
        encoder_decoder=runner.model_config.is_encoder_decoder,
        unified_memory=runtime_context.get_memory().enable_unified_memory,
        megakernel=uses_megakernel(runner.server_args),
    )
