"""The stock sparse decode kernels, each called as vLLM calls it."""

import math
from collections.abc import Sequence
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from sglang_wavefill.bench.runner import FLASHINFER_WORKSPACE_BYTES, require_architecture
from sglang_wavefill.ops.dense.params import latent_and_rope
from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.reference import SM_SCALE, Problem
from sglang_wavefill.ops.sparse.spec import LATENT_DIM, ROPE_DIM
from sglang_wavefill.planner.waves import ceil_div

from .operands import (
    Attend,
    Baseline,
    bf16_rows,
    bind_flashmla,
    by_token,
    flashmla_heads,
    padded,
)

FLASHMLA, FLASHINFER = "vllm.v1.attention.ops.flashmla", "vllm.utils.flashinfer"
V41_KERNEL = "vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.sparse_mla"
V4_WORKSPACE_BYTES = 128 << 20
# With fewer heads than this, vLLM hands FlashMLA a step's rows as the tokens of one request.
ROWS_APART_HEADS = 32


def flashmla(problem: Problem) -> Attend:
    require_architecture(9, "sm90")
    return bind_flashmla(import_module(FLASHMLA), problem, no_sink=-math.inf)


def flashinfer(problem: Problem) -> Attend:
    """Bind FlashInfer on V4's cache, with the heads padded to a power of two."""
    require_architecture(12, "sm120")
    heads, fewest = problem.q.shape[1], 16 if import_module("vllm").__version__ == "0.26.0" else 8
    q, sinks = padded(problem, max(1 << (heads - 1).bit_length(), fewest), -math.inf)
    # Up to 64 rows leave a partial result in the workspace for each 64 keys of their lists.
    splits = sum(ceil_div(cache.width, 64) for cache in problem.caches)
    partials = 64 * q.shape[1] * (splits * (2 * LATENT_DIM + 4) + 4)
    out = torch.empty_like(q)
    kernel = partial(
        import_module(FLASHINFER).flashinfer_trtllm_batch_decode_sparse_mla_dsv4,
        query=q, out=out, sinks=sinks, bmm1_scale=SM_SCALE, kv_layout="NHD",
        workspace_buffer=q.new_zeros(max(partials, V4_WORKSPACE_BYTES), dtype=torch.uint8),
    )  # fmt: skip

    def attend(caches: Sequence[SparseCache]) -> Tensor:
        window, extra = caches[0], caches[1] if caches[1:] else None
        kernel(
            swa_kv_cache=by_token(window), sparse_indices=window.indices[:, None],
            swa_topk_lens=window.lengths, compressed_kv_cache=extra and by_token(extra),
            extra_sparse_indices=extra and extra.indices[:, None],
            extra_sparse_topk_lens=extra and extra.lengths,
        )  # fmt: skip
        return out[:, :heads]

    return attend


def v41(problem: Problem) -> Attend:
    """Bind the CuTe kernel that decodes V4.1 on sm90, which takes a rank's heads unpadded."""
    require_architecture(9, "sm90")
    kernel = partial(
        import_module(V41_KERNEL).sparse_mla, q=problem.q, sink=problem.sinks, scale=SM_SCALE,
        positions=None, cos_sin_cache=None, out=(out := torch.empty_like(problem.q)),
        v4_records=True,
    )  # fmt: skip

    def attend(caches: Sequence[SparseCache]) -> Tensor:
        window, extra = caches[0], caches[1] if caches[1:] else None
        kernel(
            swa_cache=by_token(window)[:, :, 0], swa_indices=window.indices,
            swa_lens=window.lengths, compressed_cache=extra and by_token(extra)[:, :, 0],
            compressed_indices=extra and extra.indices, compressed_lens=extra and extra.lengths,
        )  # fmt: skip
        return out

    return attend


def dsa_flashmla(problem: Problem) -> Attend:
    """Bind FlashMLA's decode kernel for FP8 rows. The padding of the heads is not timed."""
    require_architecture(9, "sm90")
    module, heads, (step,) = import_module(FLASHMLA), problem.q.shape[1], problem.caches
    axis = int(heads >= ROWS_APART_HEADS)
    q, indices = padded(problem, flashmla_heads(heads))[0].unsqueeze(axis), step.indices
    kernel = partial(
        module.flash_mla_with_kvcache, q=q, indices=indices.unsqueeze(axis),
        block_table=indices.new_zeros(len(q), 1), cache_seqlens=step.lengths[: len(q)],
        head_dim_v=LATENT_DIM, tile_scheduler_metadata=module.get_mla_metadata()[0],
        softmax_scale=SM_SCALE, is_fp8_kvcache=True,
    )  # fmt: skip
    return lambda caches: kernel(k_cache=by_token(caches[0]))[0].squeeze(axis)[:, :heads]


def dsa_fa3(problem: Problem) -> Attend:
    """Bind FlashAttention 3 on bf16 rows, which takes the slots as one-token pages."""
    require_architecture(9, "sm90")
    (step,), (q, q_rope) = problem.caches, latent_and_rope(problem.q, LATENT_DIM)
    kernel = partial(
        import_module("vllm.vllm_flash_attn.flash_attn_interface").flash_attn_varlen_func,
        q=q_rope, q_v=q, block_table=step.indices, seqused_k=step.lengths, max_seqlen_k=step.width,
        cu_seqlens_q=torch.arange(len(q) + 1, dtype=torch.int32, device=q.device), max_seqlen_q=1,
        softmax_scale=SM_SCALE, causal=True, fa_version=3,
    )  # fmt: skip

    def attend(caches: Sequence[SparseCache]) -> Tensor:
        latent, rope = latent_and_rope(bf16_rows(caches[0])[:, None], LATENT_DIM)
        out: Tensor = kernel(k=rope, v=latent)
        return out

    return attend


def dsa_flashinfer(problem: Problem, scales: str = "arbitrary_fp32") -> Attend:
    """Bind FlashInfer's sparse MLA on FP8 rows. vLLM gives it no lengths."""
    require_architecture(12, "sm120")
    (step,), q = problem.caches, problem.q[:, None]
    kernel = partial(
        import_module(FLASHINFER).flashinfer_trtllm_batch_decode_with_kv_cache_mla,
        query=q, out=q.new_empty(*q.shape[:3], LATENT_DIM), block_tables=step.indices[:, None],
        workspace_buffer=step.pages.new_zeros(FLASHINFER_WORKSPACE_BYTES), seq_lens=None,
        qk_nope_head_dim=128, kv_lora_rank=LATENT_DIM, qk_rope_head_dim=ROPE_DIM,
        max_seq_len=step.width, sparse_mla_top_k=step.width, bmm1_scale=SM_SCALE, bmm2_scale=1.0,
        kv_scale_format=scales,
    )  # fmt: skip
    return lambda caches: kernel(kv_cache=by_token(caches[0])[:, None, :, 0])[:, 0]


BASELINES: dict[str, Baseline] = {
    "flashmla": flashmla,
    "vllm_flashinfer": flashinfer,
    "vllm_v41": v41,
}
DSA_BASELINES: dict[str, Baseline] = {
    "flashmla": dsa_flashmla,
    "fa3": dsa_fa3,
    "flashinfer": dsa_flashinfer,
    "flashinfer_pow2": partial(dsa_flashinfer, scales="pow2_fp32"),
}
