"""The stock sparse decode kernels, each called as SGLang calls it."""

import os
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sglang_wavefill.bench.runner import FLASHINFER_WORKSPACE_BYTES, OPS, require_architecture
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.params import latent_and_rope
from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.reference import SM_SCALE, Problem
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.ops.sparse.v4_layout import DIM
from sglang_wavefill.planner.devices import SM120
from sglang_wavefill.race.base import EngineName
from sglang_wavefill.race.sparse import SM120_VARIABLE, v4_kernel

from . import baselines_vllm
from .operands import (
    Attend,
    Baseline,
    bf16_rows,
    bind_flashmla,
    bind_v4,
    by_token,
    flashmla_heads,
    padded,
)


def flashmla(problem: Problem) -> Attend:
    return bind_flashmla(_flashmla_module(), problem)


def flashinfer(problem: Problem) -> Attend:
    """Bind SGLang's sm120 default. It includes the copy of the window to 64-token pages."""
    require_architecture(12, "sm120")
    if v4_kernel("sglang", SM120, os.environ) != "flashinfer":
        raise Unsupported(f"{SM120_VARIABLE} chooses another kernel")
    kernel = import_module(f"{OPS}.flash_mla_sm120").flash_mla_with_kvcache_sm120
    return bind_v4(kernel, problem, _sm120_heads(problem, on_flashinfer=True))


def sglang_triton(problem: Problem) -> Attend:
    """Bind SGLang's portable fallback for sm120."""
    stock = import_module(f"{OPS}.flash_mla_sm120_triton").flash_mla_sparse_decode_triton

    def kernel(extra_indices_in_kvcache: Tensor | None = None, **arguments: Any) -> Any:
        return stock(extra_indices=extra_indices_in_kvcache, **arguments)

    return bind_v4(kernel, problem, _sm120_heads(problem, on_flashinfer=False))


def _sm120_heads(problem: Problem, on_flashinfer: bool) -> int:
    """Return the heads that V4's model passes on sm120. Before 0.5.20 it always pads them."""
    module, (rows, heads, _) = import_module(f"{OPS}.flash_mla_sm120"), problem.q.shape
    unpadded = hasattr(module, "SM120_DECODE_MAX_TOKENS") and (
        rows > module.SM120_DECODE_MAX_TOKENS
        or (on_flashinfer and module.flashinfer_dsv4_decode_supports_num_heads(heads, rows))
    )
    return heads if unpadded else flashmla_heads(heads)


def dsa_flashmla(problem: Problem) -> Attend:
    """Bind FlashMLA's decode kernel for FP8 rows, or its prefill kernel for bf16 ones.

    The padding of the heads is not timed.
    """
    module, (batch, heads, _), (step,) = _flashmla_module(), problem.q.shape, problem.caches
    q, indices = padded(problem, flashmla_heads(heads))[0], step.indices[:, None]
    if step.stored_as == "dsa_bf16":
        kernel = partial(
            module.flash_mla_sparse_fwd, q=q, indices=indices, topk_length=step.lengths,
            sm_scale=SM_SCALE,
        )  # fmt: skip
        return lambda caches: kernel(kv=bf16_rows(caches[0]))[0][:, :heads]
    schedule, splits = module.get_mla_metadata(
        cache_seqlens=step.lengths, num_q_tokens_per_head_k=q.shape[1], num_heads_k=1,
        num_heads_q=q.shape[1], is_fp8_kvcache=True, topk=step.width,
    )  # fmt: skip
    kernel = partial(
        module.flash_mla_with_kvcache, q=q[:, None], cache_seqlens=step.lengths,
        head_dim_v=DIM.value, tile_scheduler_metadata=schedule, num_splits=splits,
        softmax_scale=SM_SCALE, indices=indices, block_table=indices.new_empty(batch, 0),
        is_fp8_kvcache=True,
    )  # fmt: skip
    return lambda caches: kernel(k_cache=_fp8_pages(caches[0]))[0][:, 0, :heads]


def dsa_fa3(problem: Problem) -> Attend:
    """Bind FlashAttention 3, SGLang's sm90 default, which takes the slots as one-token pages."""
    require_architecture(9, "sm90")
    (step,), (q, q_rope) = problem.caches, latent_and_rope(problem.q, DIM.value)
    if step.stored_as != "dsa_bf16":
        raise Unsupported("it reads only bf16 rows")
    kernel = partial(
        import_module(f"{OPS}.flash_attention").flash_attn_with_kvcache, q_rope, qv=q,
        page_table=step.indices, cache_seqlens=step.lengths, softmax_scale=SM_SCALE, causal=True,
        cu_seqlens_q=torch.arange(len(q) + 1, dtype=torch.int32, device=q.device), max_seqlen_q=1,
    )  # fmt: skip
    return lambda caches: kernel(*latent_and_rope(bf16_rows(caches[0])[:, None], DIM.value)[::-1])


def dsa_flashinfer(problem: Problem) -> Attend:
    """Bind FlashInfer's sparse MLA, SGLang's sm120 default for GLM-5."""
    require_architecture(12, "sm120")
    (step,) = problem.caches
    if step.stored_as != "dsa":
        raise Unsupported("it reads only FP8 rows")
    kernel = partial(
        import_module(f"{OPS}.flash_mla_sm120").flashinfer_sparse_mla_forward,
        q=problem.q, indices=step.indices, seq_lens=step.lengths,
        workspace_buffer=step.pages.new_zeros(FLASHINFER_WORKSPACE_BYTES), page_size=step.page_size,
        kv_cache_dim=_fp8_pages(step).shape[3], qk_nope_head_dim=128, kv_lora_rank=DIM.value,
        qk_rope_head_dim=64, sm_scale=SM_SCALE, skip_softmax_threshold_scale_factor=None,
    )  # fmt: skip
    return lambda caches: kernel(kv_cache=caches[0].pages)


def dsa_tilelang(problem: Problem) -> Attend:
    """Bind SGLang's TileLang kernel for bf16 rows."""
    kernel = partial(
        import_module(f"{OPS}.dsa.tilelang_kernel").tilelang_sparse_fwd, q=problem.q,
        indices=problem.caches[0].indices[:, None], sm_scale=SM_SCALE, d_v=DIM.value,
    )  # fmt: skip
    return lambda caches: kernel(kv=bf16_rows(caches[0])).view(*problem.q.shape[:2], -1)


DSA_BASELINES: dict[str, Baseline] = {
    "sglang_tilelang": dsa_tilelang,
    "flashmla": dsa_flashmla,
    "fa3": dsa_fa3,
    "flashinfer": dsa_flashinfer,
}
BASELINES: dict[str, Baseline] = {
    "flashmla": flashmla,
    "flashinfer": flashinfer,
    "sglang_triton": sglang_triton,
    "vllm_v41": baselines_vllm.v41,  # `wavefill bench` times it if it is named.
}


def baseline_for(name: str, spec: SparseSpec, engine: EngineName = "sglang") -> Baseline:
    in_vllm = baselines_vllm.BASELINES, baselines_vllm.DSA_BASELINES
    v4, dsa = in_vllm if engine == "vllm" else (BASELINES, DSA_BASELINES)
    return (v4 if spec.layout == "v4" else dsa)[name]


def _flashmla_module() -> Any:
    require_architecture(9, "sm90")
    try:
        import_module("flash_mla")  # Failing here saves the seconds that SGLang takes to import.
        return import_module(f"{OPS}.flash_mla_interface")
    except ModuleNotFoundError:
        return import_module("sgl_kernel.flash_mla")  # Releases before 0.5.23 have it here.


def _fp8_pages(cache: SparseCache) -> Tensor:
    return by_token(cache).view(torch.float8_e4m3fn)
