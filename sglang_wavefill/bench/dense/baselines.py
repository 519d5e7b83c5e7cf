"""The stock dense decode kernels, each called as its engine calls it under a CUDA graph.

A baseline does its once-per-step planning when it is built, which is not timed. It returns the call
that each layer makes.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
import triton
from torch import Tensor

from sglang_wavefill.bench.runner import FLASHINFER_WORKSPACE_BYTES, OPS, require_architecture
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.params import FP8S, DenseParams
from sglang_wavefill.ops.dense.reference import full_rows

Attend = Callable[[DenseParams], Tensor]
Baseline = Callable[[DenseParams, int], Attend]
FLASHMLA_PAGE_SIZE = 64
DEEPSEEK_CONTEXT_LIMIT = 163_840


def fa3(step: DenseParams, page_size: int) -> Attend:
    """Bind FlashAttention 3. On MLA, SGLang has it plan in every call."""
    require_architecture(9, "sm90")
    batch, (_, heads, dim) = step.batch, step.q.shape
    page_table, dtype = page_table_of(step, page_size), step.k.dtype
    shared = {
        "cache_seqlens": step.indptr.diff(),
        "cu_seqlens_q": query_bounds(step),
        "max_seqlen_q": step.tokens,
        "causal": True,
        "window_size": (step.window - 1, 0 if step.window else -1),
    }
    kernel = import_module(f"{OPS}.flash_attention").flash_attn_with_kvcache
    kernel = partial(kernel, page_table=page_table, softmax_scale=step.scale, **shared)
    paged = partial(in_pages, page_size=page_size)
    if step.q_rope is not None:
        if dtype in FP8S:
            raise Unsupported("for FP8 MLA, SGLang converts the whole pool in every layer")
        return lambda c: kernel(c.q_rope, paged(c.v_or_rope), paged(c.k), qv=c.q)

    try:
        planner = import_module("sgl_fa3")
    except ModuleNotFoundError:
        planner = import_module("sgl_kernel.flash_attn")  # Where 0.5.17 has it.
    metadata = planner.get_scheduler_metadata(
        batch_size=batch, max_seqlen_k=page_table.shape[1] * page_size, num_heads=heads,
        num_heads_k=step.k.shape[1], headdim=dim, qkv_dtype=dtype, page_size=page_size,
        **shared,
    )  # fmt: skip
    q = step.q.to(dtype)
    return lambda c: kernel(q, paged(c.k), paged(c.v_or_rope), scheduler_metadata=metadata)


def flashinfer(step: DenseParams, page_size: int, mla_backend: str = "auto") -> Attend:
    """Bind FlashInfer. On sm90 its own choice for MLA is a kernel that sm120 lacks."""
    module = import_module("flashinfer")
    _, heads, dim = step.q.shape
    lengths = step.indptr.diff()
    indptr, pages, last_page = page_lists(page_table_of(step, page_size), lengths, page_size)
    workspace = step.q.new_zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8)
    paged, dtypes = partial(in_pages, page_size=page_size), (step.q.dtype, step.k.dtype)
    if step.q_rope is not None:
        lists = query_bounds(step), indptr, pages, lengths
        wrapper = module.mla.BatchMLAPagedAttentionWrapper(
            workspace, True, *(tensor.clone() for tensor in lists), backend=mla_backend
        )
        wrapper.plan(
            *lists,
            heads,
            dim,
            step.q_rope.shape[2],
            page_size,
            step.tokens > 1,
            step.scale,
            *dtypes,
        )
        return lambda c: wrapper.run(c.q, c.q_rope, paged(c.k[:, 0]), paged(c.v_or_rope[:, 0]))

    kv_heads = step.k.shape[1]
    if step.tokens > 1:
        lists = query_bounds(step), indptr, pages, last_page
        wrapper = module.BatchPrefillWithPagedKVCacheWrapper(
            workspace, "NHD", True, *(tensor.clone() for tensor in lists), backend="fa2"
        )
        wrapper.plan(
            *lists, heads, kv_heads, dim, page_size, causal=True, window_left=step.window - 1,
            q_data_type=dtypes[0], kv_data_type=dtypes[1], sm_scale=step.scale,
        )  # fmt: skip
        return lambda c: wrapper.run(c.q, (paged(c.k), paged(c.v_or_rope)))
    wrapper = module.BatchDecodeWithPagedKVCacheWrapper(
        workspace, "NHD", backend="fa2", use_cuda_graph=True,
        use_tensor_cores=heads >= 4 * kv_heads or step.k.dtype in FP8S,
        paged_kv_indptr_buffer=indptr.clone(), paged_kv_indices_buffer=pages.clone(),
        paged_kv_last_page_len_buffer=last_page.clone(),
    )  # fmt: skip
    wrapper.plan(
        indptr, pages, last_page, heads, kv_heads, dim, page_size,
        q_data_type=dtypes[0], kv_data_type=dtypes[1], sm_scale=step.scale,
    )  # fmt: skip
    return lambda c: wrapper.run(c.q, (paged(c.k), paged(c.v_or_rope)))


def flashmla(step: DenseParams, page_size: int) -> Attend:
    require_architecture(9, "sm90")
    if step.q_rope is None or step.k.dtype in FP8S:
        raise Unsupported("it is timed on bf16 MLA only")
    module, lengths = import_module("sgl_kernel.flash_mla"), step.indptr.diff()
    metadata, num_splits = module.get_mla_metadata(lengths, step.tokens * step.q.shape[1], 1)
    kernel = partial(
        module.flash_mla_with_kvcache,
        full_rows(step.q, step.q_rope).unflatten(0, (-1, step.tokens)),
        block_table=page_table_of(step, page_size), cache_seqlens=lengths,
        head_dim_v=step.q.shape[2], tile_scheduler_metadata=metadata, num_splits=num_splits,
        softmax_scale=step.scale, causal=True,
    )  # fmt: skip
    return lambda c: kernel(in_pages(full_rows(c.k, c.v_or_rope), page_size))[0].flatten(0, 1)


def sglang_triton(step: DenseParams, page_size: int, split_cap: int | None = None) -> Attend:
    """Bind SGLang's Triton backend, with at most `split_cap` splits.

    As shipped the cap is 8, and for MLA the SM count rounded up to a power of two.
    """
    if step.tokens > 1:
        raise Unsupported("it verifies with its prefill kernel, which is not timed")
    mla, (batch, heads, _) = step.q_rope is not None, step.out_shape
    sms = torch.cuda.get_device_properties(step.q.device).multi_processor_count
    cap = split_cap or (triton.next_power_of_2(sms) if mla else 8)
    splits = step.indptr.new_empty(batch)
    import_module(f"{OPS}.metadata").get_num_kv_splits_triton[(1,)](
        splits, step.indptr.diff(), batch, 1, heads, step.k.shape[1], cap, sms,
        MAX_NUM_SEQ=max(triton.next_power_of_2(batch), 256),
    )  # fmt: skip
    kernel = import_module(f"{OPS}.decode_attention").decode_attention_fwd
    q = step.q if step.q_rope is None else full_rows(step.q, step.q_rope)
    out, indices = q.new_empty(step.out_shape), step.indices.long()
    partials = q.new_empty(batch, heads, cap, out.shape[2], dtype=torch.float32)
    lse = partials.new_empty(batch, heads, cap)

    def attend(params: DenseParams) -> Tensor:
        keys = full_rows(params.k, params.v_or_rope) if mla else params.k
        kernel(
            q, keys, params.values, out, step.indptr, indices, partials, lse, splits, cap,
            step.scale, 1.0, 1.0, has_mla=mla, use_pdl=True,
        )  # fmt: skip
        return out

    return attend


def vllm_triton_mla(step: DenseParams, page_size: int, context_limit: int | None = None) -> Attend:
    """Bind vLLM's Triton MLA, split for `context_limit` or else for the longest request.

    Under graphs it splits by the server's context limit.
    """
    if step.q_rope is None or step.tokens > 1:
        raise Unsupported("it is timed on MLA's decode only")
    backend = import_module("vllm.v1.attention.backends.mla.triton_mla")
    sms = torch.cuda.get_device_properties(step.q.device).multi_processor_count
    lengths, page_table = step.indptr.diff(), page_table_of(step, page_size)
    splits = backend._compute_num_kv_splits(context_limit or int(lengths.max()), sms)
    q, out = full_rows(step.q, step.q_rope), step.q.new_zeros(step.out_shape)
    batch, heads, rank = step.out_shape
    partials = q.new_empty(batch, heads, splits, rank + 1, dtype=torch.float32)
    lse, unscaled = partials.new_empty(batch, heads), partials.new_ones(())

    def attend(params: DenseParams) -> Tensor:
        keys = in_pages(full_rows(params.k, params.v_or_rope), page_size)
        backend.decode_attention_fwd(
            q, keys, keys[..., :rank], out, lse, page_table, lengths, partials, splits, step.scale,
            page_size, k_scale=unscaled, v_scale=unscaled, is_mla=True,
        )  # fmt: skip
        return out

    return attend


BASELINES: dict[str, Baseline] = {
    "fa3": fa3,
    "flashinfer": flashinfer,
    "flashinfer_fa2": partial(flashinfer, mla_backend="fa2"),
    "flashmla": flashmla,
    "sglang_triton": sglang_triton,
    "sglang_triton_cap64": partial(sglang_triton, split_cap=64),
    "vllm_triton": partial(vllm_triton_mla, context_limit=DEEPSEEK_CONTEXT_LIMIT),
    "vllm_triton_fitted": vllm_triton_mla,
}


def query_bounds(step: DenseParams) -> Tensor:
    return torch.arange(step.batch + 1, dtype=torch.int32, device=step.q.device) * step.tokens


def in_pages(cache: Tensor, page_size: int) -> Tensor:
    return cache.view(-1, page_size, *cache.shape[1:])


def page_table_of(step: DenseParams, page_size: int) -> Tensor:
    """Return the int32 `[batch, pages]` table of the lists, as wide as the longest needs."""
    lists = step.indices.split(step.indptr.diff().tolist())
    rows = [slots[::page_size] // page_size for slots in lists]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def page_lists(table: Tensor, lengths: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a table in FlashInfer's form: CSR lists of pages, and the tokens in each last page."""
    counts = (lengths + page_size - 1) // page_size
    pages = table[torch.arange(table.shape[1], device=table.device) < counts[:, None]]
    indptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    return indptr, pages, (lengths - 1) % page_size + 1
