"""vLLM's dense kernels, each called as vLLM calls it under a CUDA graph.

A graph is captured with the context limit as its longest request.
"""

from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

from sglang_wavefill.bench.runner import require_architecture
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.dense.params import latent_and_rope

from .step import Attend, Baseline, Cache, Step, page_lists
from .wrappers import decode_wrapper, flashinfer_workspace, prefill_wrapper

BACKENDS = "vllm.v1.attention.backends"
FA3_SPLITS = 32  # This is the default of `flash_attn_max_num_splits_for_cuda_graph`.
SM120_SEGMENTS = 64


def flash_attn(step: Step, version: int) -> Attend:
    """Bind FlashAttention. Only version 3 has MLA, a schedule, and a limit on its splits."""
    spec, serving, module = step.spec, step.serving, import_module("vllm.vllm_flash_attn")
    splits, schedule = 0, None
    if version == 3:
        require_architecture(9, "sm90")
        splits = serving.splits or FA3_SPLITS
    if version == 3 and serving.scheduled:
        shape: dict[str, Any] = {"headdim": spec.dim, "window_size": step.window_size}
        if spec.mla:
            shape = {"headdim": spec.dim - spec.v_dim, "headdim_v": spec.v_dim}
        schedule = module.get_scheduler_metadata(
            batch_size=step.batch, max_seqlen_q=spec.tokens, max_seqlen_k=max(step.contexts),
            num_heads_q=spec.heads, num_heads_kv=spec.kv_heads, cache_seqlens=step.lengths,
            qkv_dtype=step.cache_dtype, cu_seqlens_q=step.query_bounds,
            page_size=serving.page_size, causal=True, num_splits=splits, **shape,
        )  # fmt: skip
    kernel = partial(
        module.flash_attn_varlen_func, **_batch_arguments(step), fa_version=version,
        scheduler_metadata=schedule, num_splits=splits,
    )  # fmt: skip
    if spec.mla:
        q_latent, q_rope = latent_and_rope(step.q, spec.v_dim)
        kernel = partial(kernel, q=q_rope, q_v=q_latent, return_softmax_lse=serving.lse)

        def attend_mla(cache: Cache) -> Any:
            result = kernel(k=cache.k[..., spec.v_dim :], v=cache.v)
            return result[0] if serving.lse else result

        return attend_mla

    # Version 4 is given no scale that is 1.
    descale = None if version == 4 else step.unscaled.expand(step.batch, spec.kv_heads)
    return _into_out(
        step, kernel, window_size=list(step.window_size), softcap=step.cap, s_aux=step.sinks,
        q_descale=descale, k_descale=descale, v_descale=descale,
    )  # fmt: skip


def vllm_triton(step: Step) -> Attend:
    """Bind the Triton backend, which splits keys only in a batch of few requests."""
    if step.spec.mla:
        return _triton_mla(step)
    spec, backend = step.spec, import_module(f"{BACKENDS}.triton_attn")
    most_requests = backend.MIN_LAUNCH_GRID_SIZE_2D // spec.kv_heads
    segments = backend.NUM_PAR_SOFTMAX_SEGMENTS
    leaves_sms_idle = step.batch * spec.kv_heads * segments < describe_gpu(step.q.device).sms
    if leaves_sms_idle and _splits_further_on_this_card():
        segments = SM120_SEGMENTS
    shape = min(step.batch, most_requests) * spec.tokens, spec.heads, segments
    scratch = partial(step.q.new_empty, dtype=torch.float32)
    descale, modes = step.unscaled.expand(step.batch, spec.kv_heads), backend.KVQuantMode
    return _into_out(
        step, backend.unified_attention, **_batch_arguments(step),
        window_size=step.window_size, softcap=step.cap, sinks=step.sinks,
        q_descale=step.unscaled if step.serving.narrow_q else None,
        k_descale=descale, v_descale=descale,
        kv_quant_mode=modes.FP8_PER_TENSOR if spec.fp8 else modes.NONE,
        seq_threshold_3D=most_requests, num_par_softmax_segments=segments,
        softmax_segm_output=scratch(*shape, triton.next_power_of_2(spec.dim)),
        softmax_segm_max=scratch(shape), softmax_segm_expsum=scratch(shape),
    )  # fmt: skip


def _splits_further_on_this_card() -> bool:
    is_sm120 = torch.cuda.get_device_capability() == (12, 0)
    return is_sm120 and import_module("vllm").__version__ != "0.26.0"


def _triton_mla(step: Step) -> Attend:
    """Bind the backend's own method, which takes up to two splits to an SM."""
    spec, q = step.spec, _mla_queries(step)
    forward = import_module(f"{BACKENDS}.mla.triton_mla").TritonMLAImpl.forward_mqa
    impl = SimpleNamespace(
        kv_lora_rank=spec.v_dim, scale=step.scale, decode_sliding_window=spec.window or None,
        dcp_world_size=1, _sm_count=step.splits_that_fit(2 * describe_gpu(step.q.device).sms) // 2,
    )  # fmt: skip
    metadata = SimpleNamespace(
        decode=SimpleNamespace(block_table=step.graph_table, seq_lens=step.lengths),
        max_seq_len=step.serving.context_limit, causal=True,
    )  # fmt: skip
    layer = SimpleNamespace(_k_scale=step.unscaled)
    return lambda cache: forward(impl, q, cache.k[:, :, 0], metadata, layer)[0]


def flashmla(step: Step) -> Attend:
    require_architecture(9, "sm90")
    spec, q, module = step.spec, _mla_queries(step), import_module("vllm.v1.attention.ops.flashmla")
    rows = step.lengths, spec.queries, 1
    if spec.fp8:
        schedule, splits = module.get_mla_metadata_dense_fp8(*rows)
        scale = step.unscaled.reshape(1)
        kernel = partial(
            module.flash_mla_with_kvcache_fp8, num_splits=splits, descale_q=scale, descale_k=scale
        )
    else:
        schedule, _ = module.get_mla_metadata(*rows, is_fp8_kvcache=False)
        kernel = partial(module.flash_mla_with_kvcache, is_fp8_kvcache=False)

    def attend(cache: Cache) -> Any:
        whole = torch.cat(q, -1) if isinstance(q, tuple) else q
        return kernel(
            q=whole.unflatten(0, (step.batch, -1)), k_cache=cache.k, block_table=step.graph_table,
            cache_seqlens=step.lengths, head_dim_v=spec.v_dim, tile_scheduler_metadata=schedule,
            softmax_scale=step.scale, causal=True,
        )[0].flatten(0, 1)  # fmt: skip

    return attend


def flashinfer(step: Step) -> Attend:
    """Bind FlashInfer's own kernels, which vLLM calls where it cannot call `xqa`."""
    page_size, out = step.serving.page_size, step.new_out()
    lists = page_lists(step.table, step.lengths, page_size)
    options: dict[str, Any] = {
        "layout": _layout(step), "window_left": step.spec.window - 1, "logits_soft_cap": step.cap,
    }  # fmt: skip
    if step.spec.tokens > 1:
        wrapper = prefill_wrapper(step, lists, page_size, **options)
    else:
        wrapper = decode_wrapper(step, lists, page_size, True, "auto", **options)
    return lambda cache: wrapper.run(step.q, _in_layout(step, cache), out=out)


def xqa(step: Step) -> Attend:
    spec, out, mask = step.spec, step.new_out(), None
    if spec.tokens > 1:
        draft_mask = import_module(f"{BACKENDS}.flashinfer")._make_xqa_draft_block_mask
        mask = draft_mask(spec.tokens, True, out.device).expand(step.batch, -1, -1).contiguous()
    kernel = partial(
        import_module("flashinfer.decode").xqa_batch_decode_with_kv_cache, query=step.q,
        workspace_buffer=flashinfer_workspace(step), block_tables=step.graph_table,
        seq_lens=step.lengths, max_seq_len=step.serving.context_limit, bmm1_scale=step.scale,
        bmm2_scale=1.0, window_left=spec.window - 1, out=out, sinks=step.sinks,
        kv_layout=_layout(step), q_len_per_req=spec.tokens, mask=mask,
    )  # fmt: skip

    def attend(cache: Cache) -> Tensor:
        kernel(kv_cache=_in_layout(step, cache))
        return out

    return attend


def _batch_arguments(step: Step) -> dict[str, Any]:
    """Return the keywords that vLLM's Triton kernel took over from FlashAttention."""
    return {
        "cu_seqlens_q": step.query_bounds, "max_seqlen_q": step.spec.tokens,
        "seqused_k": step.lengths, "max_seqlen_k": step.serving.context_limit,
        "block_table": step.graph_table, "softmax_scale": step.scale, "causal": True,
    }  # fmt: skip


def _into_out(step: Step, kernel: Any, **options: Any) -> Attend:
    out = step.new_out()

    def attend(cache: Cache) -> Tensor:
        kernel(q=step.q, k=cache.k, v=cache.v, out=out, **options)
        return out

    return attend


def _mla_queries(step: Step) -> Tensor | tuple[Tensor, Tensor]:
    """Return q in two parts, unless the layer has joined them to narrow or to gather them."""
    joined = step.serving.narrow_q or step.serving.lse
    return step.q if joined else latent_and_rope(step.q, step.spec.v_dim)


def _layout(step: Step) -> str:
    return "HND" if step.serving.heads_first else "NHD"


def _in_layout(step: Step, cache: Cache) -> tuple[Tensor, ...]:
    return tuple(each.transpose(1, 2) if step.serving.heads_first else each for each in cache)


BASELINES: dict[str, Baseline] = {
    **{f"fa{version}": partial(flash_attn, version=version) for version in (2, 3, 4)},
    "flashinfer": flashinfer,
    "flashmla": flashmla,
    "vllm_triton": vllm_triton,
    "vllm_triton_fitted": vllm_triton,
    "xqa": xqa,
}
