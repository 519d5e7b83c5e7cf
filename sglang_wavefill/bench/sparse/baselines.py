"""The stock sparse decode kernels, each called as SGLang calls it."""

from collections.abc import Callable, Sequence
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
from sglang_wavefill.ops.sparse.v4_layout import DIM, TOKEN_BYTES

# Given a step's queries and sinks, a baseline returns the call that each layer makes on its caches.
Attend = Callable[[Sequence[SparseCache]], Tensor]
Baseline = Callable[[Problem], Attend]


def flashmla(problem: Problem) -> Attend:
    """Bind FlashMLA on V4's cache, with the heads padded to the 64 or 128 that it computes.

    Its schedule is made by the first call, and then reused.
    """
    module, heads = _flashmla_module(), problem.q.shape[1]
    padding = -heads % 64
    kernel = partial(
        module.flash_mla_with_kvcache,
        tile_scheduler_metadata=module.get_mla_metadata()[0],
        block_table=None,
        cache_seqlens=None,
        is_fp8_kvcache=True,
    )
    q = torch.nn.functional.pad(problem.q, (0, 0, 0, padding))
    sinks = None if problem.sinks is None else torch.nn.functional.pad(problem.sinks, (0, padding))
    return _bind(kernel, q, sinks, heads)


def flashinfer(problem: Problem) -> Attend:
    """Bind SGLang's sm120 default, on the real heads. It includes the copy to 64-token pages."""
    require_architecture(12, "sm120")
    kernel = import_module(f"{OPS}.flash_mla_sm120").flash_mla_with_kvcache_sm120
    return _bind(kernel, problem.q, problem.sinks, problem.q.shape[1])


def sglang_triton(problem: Problem) -> Attend:
    """Bind SGLang's portable fallback for sm120."""
    stock = import_module(f"{OPS}.flash_mla_sm120_triton").flash_mla_sparse_decode_triton

    def kernel(extra_indices_in_kvcache: Tensor | None = None, **arguments: Any) -> Any:
        return stock(extra_indices=extra_indices_in_kvcache, **arguments)

    return _bind(kernel, problem.q, problem.sinks, problem.q.shape[1])


def dsa_flashmla(problem: Problem) -> Attend:
    """Bind FlashMLA's decode kernel for FP8 rows, or its prefill kernel for bf16 ones.

    The padding of the heads is not timed.
    """
    module, (batch, heads, _), (step,) = _flashmla_module(), problem.q.shape, problem.caches
    q, indices = torch.nn.functional.pad(problem.q, (0, 0, 0, -heads % 64)), step.indices[:, None]
    if step.stored_as == "dsa_bf16":
        kernel = partial(module.flash_mla_sparse_fwd, sm_scale=SM_SCALE, topk_length=step.lengths)
        return lambda caches: kernel(q, _bf16_rows(caches[0]), indices)[0][:, :heads]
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
    return lambda caches: kernel(*latent_and_rope(_bf16_rows(caches[0])[:, None], DIM.value)[::-1])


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


DSA_BASELINES: dict[str, Baseline] = {
    "flashmla": dsa_flashmla,
    "fa3": dsa_fa3,
    "flashinfer": dsa_flashinfer,
}
BASELINES: dict[str, Baseline] = {
    "flashmla": flashmla,
    "flashinfer": flashinfer,
    "sglang_triton": sglang_triton,
}


def baseline_for(name: str, spec: SparseSpec) -> Baseline:
    return (BASELINES if spec.layout == "v4" else DSA_BASELINES)[name]


def _flashmla_module() -> Any:
    require_architecture(9, "sm90")
    try:
        return import_module(f"{OPS}.flash_mla_interface")
    except ModuleNotFoundError:
        return import_module("sgl_kernel.flash_mla")  # Where 0.5.17 has it.


def _fp8_pages(cache: SparseCache) -> Tensor:
    return cache.pages.view(torch.float8_e4m3fn).view(len(cache.pages), cache.page_size, 1, -1)


def _bf16_rows(cache: SparseCache) -> Tensor:
    return cache.pages.view(torch.bfloat16).view(cache.slots, 1, -1)


def _bind(kernel: Callable[..., Any], q: Tensor, sinks: Tensor | None, heads: int) -> Attend:
    def attend(caches: Sequence[SparseCache]) -> Tensor:
        names = (
            ("k_cache", "indices", "topk_length"),
            ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"),
        )
        arguments: dict[str, Tensor] = {}
        for cache, (pages, indices, lengths) in zip(caches, names, strict=False):
            tokens = cache.pages[:, : cache.page_size * TOKEN_BYTES]
            arguments[pages] = tokens.unflatten(1, (cache.page_size, 1, TOKEN_BYTES))
            arguments[indices], arguments[lengths] = cache.indices[:, None], cache.lengths
        out: Tensor = kernel(
            q=q[:, None], attn_sink=sinks, softmax_scale=SM_SCALE, head_dim_v=DIM.value, **arguments
        )[0]
        return out[:, 0, :heads]

    return attend
