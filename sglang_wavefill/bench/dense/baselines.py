"""SGLang's dense kernels, each called as SGLang calls it under a CUDA graph."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
import triton
from torch import Tensor

from sglang_wavefill.bench.runner import OPS, require_architecture
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.dense.params import latent_and_rope

from .step import Attend, Baseline, Cache, Step, bounds_of
from .wrappers import decode_wrapper, flashinfer_workspace, prefill_wrapper


def fa3(step: Step) -> Attend:
    """Bind FlashAttention 3. It plans in every call, but for a GQA decode without a window."""
    require_architecture(9, "sm90")
    spec, serving = step.spec, step.serving
    kernel = partial(
        import_module(f"{OPS}.flash_attention").flash_attn_with_kvcache,
        page_table=step.graph_table, cache_seqlens=step.lengths, cu_seqlens_q=step.query_bounds,
        max_seqlen_q=spec.tokens, softmax_scale=step.scale, causal=True, softcap=step.cap,
        num_splits=serving.splits,
    )  # fmt: skip
    if spec.mla:
        q_latent, q_rope = latent_and_rope(step.q, spec.v_dim)

        def attend(cache: Cache) -> Any:
            latent, rope = _widened(step, cache.k)
            return kernel(q=q_rope, k_cache=rope, v_cache=latent, qv=q_latent)

        return attend

    options: dict[str, Any] = {"window_size": step.window_size, "sinks": step.sinks}
    if serving.live_scales:
        descale = step.unscaled.expand(step.batch, spec.kv_heads)
        options |= {"k_descale": descale, "v_descale": descale}
    if serving.scheduled and spec.tokens == 1 and not spec.window:
        planner = _moved("sgl_fa3", "sgl_kernel.flash_attn")
        options["scheduler_metadata"] = planner.get_scheduler_metadata(
            batch_size=step.batch, max_seqlen_q=1, max_seqlen_k=max(step.contexts),
            num_heads=spec.heads, num_heads_k=spec.kv_heads, headdim=spec.dim,
            cache_seqlens=step.lengths, qkv_dtype=step.cache_dtype, cu_seqlens_q=step.query_bounds,
            page_size=serving.page_size, causal=True, has_softcap=serving.capped,
            num_splits=serving.splits,
        )  # fmt: skip
    return lambda c: kernel(q=step.q.to(c.k.dtype), k_cache=c.k, v_cache=c.v, **options)


def flashinfer(step: Step, mla_backend: str = "auto") -> Attend:
    """Bind FlashInfer, which gets pages of one token whatever the server's size.

    On sm90 its own choice for MLA is a kernel that sm120 lacks.
    """
    spec, (indptr, slots) = step.spec, step.lists
    if spec.mla:
        return _flashinfer_mla(step, mla_backend)
    lists = indptr, slots, torch.ones_like(step.lengths)
    if spec.tokens > 1:
        options: dict[str, Any] = {"custom_mask": step.draft_mask(indptr.diff())}
        if not import_module("sglang").__version__.startswith("0."):
            options["uniform_q_len"] = spec.tokens  # FlashInfer chooses its tile by it.
        wrapper = prefill_wrapper(step, lists, 1, **options)
    else:
        wrapper = decode_wrapper(step, lists, 1, spec.group >= 4 or spec.fp8, backend="fa2")
    return lambda cache: wrapper.run(step.q, tuple(each.flatten(0, 1) for each in cache))


def _flashinfer_mla(step: Step, backend: str) -> Attend:
    spec, lists = step.spec, (step.query_bounds, *step.lists, step.lengths - step.starts)
    queries, indptr, slots, lengths = (each.clone() for each in lists)
    wrapper = import_module("flashinfer").BatchMLAPagedAttentionWrapper(
        flashinfer_workspace(step), use_cuda_graph=True, qo_indptr=queries, kv_indptr=indptr,
        kv_indices=slots, kv_len_arr=lengths, backend=backend,
    )  # fmt: skip
    wrapper.plan(
        *lists, spec.heads, *spec.row_dims, 1, spec.tokens > 1, step.scale, step.dtype, step.dtype
    )
    q, out = latent_and_rope(step.q, spec.v_dim), step.new_out()
    return lambda cache: wrapper.run(*q, *_widened(step, cache.k.flatten(0, 1)), out=out)


def flashmla(step: Step) -> Attend:
    require_architecture(9, "sm90")
    spec, q = step.spec, step.q.unflatten(0, (step.batch, -1))
    if not spec.mla:
        raise Unsupported("it is for MLA only")
    module = _moved(f"{OPS}.flash_mla_interface", "sgl_kernel.flash_mla")
    metadata, splits = module.get_mla_metadata(
        step.lengths, spec.queries, 1, is_fp8_kvcache=spec.fp8
    )
    kernel = partial(
        module.flash_mla_with_kvcache, block_table=step.table, cache_seqlens=step.lengths,
        head_dim_v=spec.v_dim, tile_scheduler_metadata=metadata, num_splits=splits,
        softmax_scale=step.scale, causal=True,
    )  # fmt: skip
    if not spec.fp8:
        return lambda cache: kernel(q=q, k_cache=cache.k)[0].flatten(0, 1)
    quantise = import_module("sglang.kernels.ops.quantization.fp8_kernel").scaled_fp8_quant
    scale = step.unscaled.reshape(1)

    def attend(cache: Cache) -> Any:
        narrow = quantise(q.flatten(0, 2), scale)[0].view(q.shape)
        return kernel(q=narrow, k_cache=cache.k, descale_q=scale, descale_k=scale)[0].flatten(0, 1)

    return attend


def sglang_triton(step: Step) -> Attend:
    """Bind the Triton backend. As shipped it takes 8 splits, and for MLA about one to an SM."""
    spec, sms = step.spec, describe_gpu(step.q.device).sms
    if spec.tokens > 1:
        return _triton_extend(step)
    cap = step.serving.splits or (triton.next_power_of_2(sms) if spec.mla else 8)
    cap, splits = step.splits_that_fit(cap), torch.empty_like(step.lengths)
    import_module(f"{OPS}.metadata").get_num_kv_splits_triton[(1,)](
        splits, step.lengths, step.batch, 1, spec.heads, spec.kv_heads, cap, sms,
        MAX_NUM_SEQ=max(triton.next_power_of_2(step.batch), 256),
    )  # fmt: skip
    kernel = import_module(f"{OPS}.decode_attention").decode_attention_fwd
    out, indptr, slots = step.new_out(), step.lists[0], step.lists[1].long()
    partials = out.new_empty(step.batch, spec.heads, cap, spec.v_dim, dtype=torch.float32)
    lse = partials.new_empty(step.batch, spec.heads, cap)

    def attend(cache: Cache) -> Tensor:
        kernel(
            step.q, cache.k.flatten(0, 1), cache.v.flatten(0, 1), out, indptr, slots, partials, lse,
            splits, cap, step.scale, 1.0, 1.0, logit_cap=step.cap, sinks=step.sinks,
            has_mla=spec.mla, use_pdl=step.q.is_cuda, page_size=step.serving.page_size,
        )  # fmt: skip
        return out

    return attend


def _triton_extend(step: Step) -> Attend:
    """Bind the prefill kernel, with which the Triton backend verifies. Drafts are passed apart."""
    spec, out, prefixes = step.spec, step.new_out(), step.lengths - step.spec.tokens
    kernel = import_module(f"{OPS}.extend_attention").extend_attention_fwd
    indptr, slots = step.slots_between(step.starts, prefixes)
    drafts = step.slots_between(prefixes, step.lengths)[1]
    k, v = (  # Through bytes, because torch cannot index every FP8 dtype.
        each.flatten(0, 1).view(torch.uint8)[drafts].view(each.dtype).to(step.dtype)
        for each in step.caches[0]
    )
    lists = step.query_bounds.long(), indptr, slots.long()
    mask = step.draft_mask(step.lengths).to(torch.uint8)
    mask_bounds = bounds_of(step.lengths * spec.tokens).long()

    def attend(cache: Cache) -> Tensor:
        kernel(
            step.q, k, v, out, cache.k.flatten(0, 1), cache.v.flatten(0, 1), *lists, mask, True,
            mask_bounds, spec.tokens, 1.0, 1.0, step.scale, logit_cap=step.cap, sinks=step.sinks,
            sliding_window_size=spec.window - 1, page_size=step.serving.page_size,
            window_kv_offsets=step.starts if spec.window else None,
        )  # fmt: skip
        return out

    return attend


def _with_64_splits(step: Step) -> Attend:
    return sglang_triton(replace(step, serving=replace(step.serving, splits=64)))


def _widened(step: Step, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return MLA's two views of a cache. SGLang converts all of an FP8 one, in every layer."""
    return latent_and_rope(rows.to(step.dtype), step.spec.v_dim)


def _moved(name: str, older_name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        return import_module(older_name)


BASELINES: dict[str, Baseline] = {
    "fa3": fa3,
    "flashinfer": flashinfer,
    "flashinfer_fa2": partial(flashinfer, mla_backend="fa2"),
    "flashmla": flashmla,
    "sglang_triton": sglang_triton,
    "sglang_triton_cap64": _with_64_splits,
}
