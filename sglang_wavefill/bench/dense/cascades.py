"""Stock kernels as cascades: one pass over each group's prefix, and one over the requests' own.

No engine runs these under CUDA graphs. They are told the groups, whose requests are adjacent.
"""

from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from sglang_wavefill.bench.runner import FLASHINFER_WORKSPACE_BYTES, OPS, require_architecture
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.params import FP8S, DenseParams

from .baselines import Attend, in_pages, page_table_of, query_bounds


def fa3_two_passes(step: DenseParams, page_size: int, groups: int, shared: int) -> Attend:
    """Bind FlashAttention 3 twice, and merge its results as SGLang does for a tree of drafts."""
    require_architecture(9, "sm90")
    if step.k.dtype in FP8S:
        raise Unsupported("it is timed on 16-bit caches only")
    kernel = import_module(f"{OPS}.flash_attention").flash_attn_with_kvcache
    merge = import_module("sgl_kernel").merge_state_v2
    table, members, bounds = (
        page_table_of(step, page_size),
        step.batch // groups,
        query_bounds(step),
    )
    pages, lengths = shared // page_size, step.indptr.diff()
    passes = (
        (table[::members, :pages], lengths.new_full([groups], shared), members, False),
        (table[:, pages:], lengths - shared, 1, True),
    )
    calls = [
        partial(
            kernel, page_table=rows.contiguous(), cache_seqlens=keys, causal=causal,
            cu_seqlens_q=bounds[::requests].contiguous(), max_seqlen_q=requests * step.tokens,
            softmax_scale=step.scale, return_softmax_lse=True,
        )
        for rows, keys, requests, causal in passes
    ]  # fmt: skip

    def attend(c: DenseParams) -> Tensor:
        k, v_or_rope = in_pages(c.k, page_size), in_pages(c.v_or_rope, page_size)
        states = []
        for call in calls:
            if c.q_rope is None:
                out, lse, *_ = call(c.q, k, v_or_rope)
            else:
                out, lse, *_ = call(c.q_rope, v_or_rope, k, qv=c.q)
            states += [out, lse.T.contiguous()]
        merged: Tensor = merge(*states)[0]
        return merged

    return attend


def flashinfer_cascade(step: DenseParams, page_size: int, groups: int, shared: int) -> Attend:
    if step.q_rope is not None:
        raise Unsupported("FlashInfer has no cascade for MLA")
    table, members, bounds = (
        page_table_of(step, page_size),
        step.batch // groups,
        query_bounds(step),
    )
    pages, own = shared // page_size, step.indptr.diff() - shared
    levels = []
    for rows, keys, requests in (
        (table[::members, :pages], own.new_full([groups], shared), members),
        (table[:, pages:], own, 1),
    ):
        counts = (keys + page_size - 1) // page_size
        listed = rows[torch.arange(rows.shape[1], device=rows.device) < counts[:, None]]
        indptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        levels.append((bounds[::requests].contiguous(), indptr, listed, (keys - 1) % page_size + 1))
    workspace = step.q.new_zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8)
    wrapper = import_module("flashinfer").MultiLevelCascadeAttentionWrapper(2, workspace, "NHD")
    wrapper.plan(
        *map(list, zip(*levels, strict=True)), step.q.shape[1], *step.k.shape[1:], page_size,
        causal=step.tokens > 1, sm_scale=step.scale,
        q_data_type=step.q.dtype, kv_data_type=step.k.dtype,
    )  # fmt: skip
    paged = partial(in_pages, page_size=page_size)
    return lambda c: wrapper.run(c.q, (paged(c.k), paged(c.v_or_rope)))


CASCADES = {each.__name__: each for each in (fa3_two_passes, flashinfer_cascade)}
