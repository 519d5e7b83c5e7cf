"""Builds and plans FlashInfer's GQA wrappers, as both engines do for a CUDA graph."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sglang_wavefill.bench.runner import FLASHINFER_WORKSPACE_BYTES

from .step import Step


def decode_wrapper(
    step: Step, lists: Sequence[Tensor], page_size: int, tensor_cores: bool, backend: str,
    layout: str = "NHD", **options: Any,
) -> Any:  # fmt: skip
    """Return FlashInfer's decode wrapper for a graph, planned on the `page_lists`."""
    indptr, pages, last_page = (each.clone() for each in lists)
    wrapper = import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
        flashinfer_workspace(step), layout, backend=backend, use_cuda_graph=True,
        use_tensor_cores=tensor_cores, paged_kv_indptr_buffer=indptr,
        paged_kv_indices_buffer=pages, paged_kv_last_page_len_buffer=last_page,
    )  # fmt: skip
    _plan_gqa(wrapper, step, lists, page_size, options)
    return wrapper


def prefill_wrapper(
    step: Step, lists: Sequence[Tensor], page_size: int, layout: str = "NHD", **options: Any
) -> Any:
    """Return FlashInfer's prefill wrapper for a graph that verifies, planned likewise."""
    lists, masks = (step.query_bounds, *lists), {}
    if (mask := options.get("custom_mask")) is not None:
        masks["custom_mask_buf"] = torch.zeros_like(mask, dtype=torch.uint8)
        masks["mask_indptr_buf"] = torch.zeros_like(step.query_bounds)
    queries, indptr, pages, last_page = (each.clone() for each in lists)
    wrapper = import_module("flashinfer").BatchPrefillWithPagedKVCacheWrapper(
        flashinfer_workspace(step), layout, backend="fa2", use_cuda_graph=True,
        qo_indptr_buf=queries, paged_kv_indptr_buf=indptr, paged_kv_indices_buf=pages,
        paged_kv_last_page_len_buf=last_page, **masks,
    )  # fmt: skip
    _plan_gqa(wrapper, step, lists, page_size, options | {"causal": True})
    return wrapper


def flashinfer_workspace(step: Step) -> Tensor:
    return step.q.new_zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8)


def _plan_gqa(
    wrapper: Any, step: Step, lists: Sequence[Tensor], page_size: int, options: dict[str, Any]
) -> None:
    wrapper.plan(
        *lists, step.spec.heads, step.spec.kv_heads, step.spec.dim, page_size, sm_scale=step.scale,
        q_data_type=step.q.dtype, kv_data_type=step.cache_dtype, **options,
    )  # fmt: skip
