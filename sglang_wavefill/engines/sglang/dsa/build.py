"""Builds the DSA backend, or says why the stock one should stay."""

import inspect
from functools import partial
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel, get_spec

from ....errors import Unsupported
from ....planner.layers import LATENT_DIM, ROPE_DIM, dsa_layer
from ....settings import Settings
from ...report import Served
from ..modes import require_dsa_mode, require_plain_architecture, require_verifying_backend
from ..runner import backend_names
from ..sparse.build import build_parts, decoded_heads, require_plain_backend
from .backend import PAGE_SIZE, WavefillDsaBackend
from .indexer import find_indexer

FA3_OPERANDS = {"q_nope", "q_rope", "kv_cache", "page_table", "cache_seqlens", "sm_scale"}
FP8_ROWS, BF16_ROWS = (torch.float8_e4m3fn, 656), (torch.bfloat16, LATENT_DIM + ROPE_DIM)


def build_dsa(stock: Any, runner: Any, settings: Settings) -> tuple[Any, Served]:
    require_plain_backend(stock, runner, WavefillDsaBackend.__base__)
    require_plain_architecture(runner.model_config.hf_config.architectures[0])
    if missing := FA3_OPERANDS - inspect.signature(stock._forward_fa3).parameters.keys():
        raise Unsupported(f"this SGLang's `_forward_fa3` lacks {', '.join(sorted(missing))}")
    fp8 = _has_fp8_rows(stock)
    _require_plain_mode(stock, runner)

    layer = dsa_layer(decoded_heads(runner), stock.dsa_index_topk, fp8)
    description = (
        f"{layer.heads} heads of DSA on {'FP8' if fp8 else 'bf16'} rows, "
        f"in place of {stock.dsa_decode_impl}"
    )
    find = partial(find_indexer, stock, runner)
    parts, served = build_parts(stock, runner, settings, description, [layer], [PAGE_SIZE], find)
    return WavefillDsaBackend(runner, parts), served


def _has_fp8_rows(stock: Any) -> bool:
    """The other kind that we read is bf16."""
    if (shape := (stock.kv_lora_rank, stock.qk_rope_head_dim)) != (LATENT_DIM, ROPE_DIM):
        raise Unsupported(f"its latent and RoPE dimensions are {shape}, not {LATENT_DIM, ROPE_DIM}")
    dtype, width = stock.token_to_kv_pool.dtype, stock.kv_cache_dim
    if (dtype, width) not in (FP8_ROWS, BF16_ROWS):
        raise Unsupported(
            f"the KV cache has rows of {width} {dtype} for {stock.dsa_decode_impl}, "
            "not 656-byte FP8 rows or bf16 ones"
        )
    return (dtype, width) == FP8_ROWS


def _require_plain_mode(stock: Any, runner: Any) -> None:
    sinks = (getattr(each, "learnable_sink_param", None) for each in runner.model.modules())
    require_dsa_mode(
        stock.dsa_decode_impl,
        pooled_indexer=getattr(stock, "dsa_index_kpool", 1) > 1,
        context_parallel=get_parallel().attn_dcp_size > 1,
        hisparse=stock.hisparse_coordinator is not None,
        sinks=any(each is not None for each in sinks),
        ue8m0_scales=getattr(stock, "kv_scale_ue8m0", False),
        unfused_flashinfer_top_k=(
            stock.dsa_topk_backend.is_flashinfer() and not stock.use_fused_topk
        ),
    )
    require_verifying_backend(get_spec(), *backend_names(runner))
