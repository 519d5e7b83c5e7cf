"""Stock kernels as cascades: one pass over each group's prefix, and one over the requests' own.

No engine runs these under CUDA graphs. They are told the groups, whose requests are adjacent.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_wavefill.bench.runner import FLASHINFER_WORKSPACE_BYTES, OPS, require_architecture
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.params import FP8S, DenseParams

from .step import bounds_of, in_pages, page_lists, page_table_of

Attend = Callable[[DenseParams], Tensor]


class _Pass(NamedTuple):
    """A batch with an entry for each group's prefix, or for each request's own keys."""

    table: Tensor
    lengths: Tensor
    query_bounds: Tensor
    queries: int
    """The rows of q in each entry."""


def _passes(step: DenseParams, page_size: int, groups: int, shared: int) -> list[_Pass]:
    table = page_table_of(step, page_size)
    bounds = bounds_of(table.new_full([step.batch], step.tokens))
    members, pages, own = step.batch // groups, shared // page_size, step.indptr.diff() - shared
    return [
        _Pass(rows.contiguous(), keys, bounds[::requests].contiguous(), requests * step.tokens)
        for rows, keys, requests in (
            (table[::members, :pages], own.new_full([groups], shared), members),
            (table[:, pages:], own, 1),
        )
    ]


def fa3_two_passes(step: DenseParams, page_size: int, groups: int, shared: int) -> Attend:
    """Bind FlashAttention 3 twice, and merge its results as SGLang does for a tree of drafts."""
    require_architecture(9, "sm90")
    if step.k.dtype in FP8S:
        raise Unsupported("it is timed on 16-bit caches only")
    kernel = import_module(f"{OPS}.flash_attention").flash_attn_with_kvcache
    merge = import_module("sgl_kernel").merge_state_v2
    passes = _passes(step, page_size, groups, shared)
    calls = [
        partial(
            kernel, page_table=each.table, cache_seqlens=each.lengths, causal=causal,
            cu_seqlens_q=each.query_bounds, max_seqlen_q=each.queries,
            softmax_scale=step.scale, return_softmax_lse=True,
        )
        for each, causal in zip(passes, (False, True), strict=True)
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
    """Bind the calls of FlashInfer's cascade wrapper, on the backend that splits long prefixes.

    On sm90 the wrapper itself picks one that does not, and is then slower than plain decode.
    """
    if step.q_rope is not None:
        raise Unsupported("FlashInfer has no cascade for MLA")
    module, wrappers = import_module("flashinfer"), []
    workspace = step.q.new_zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8)
    passes = _passes(step, page_size, groups, shared)
    for each, causal in zip(passes, (False, step.tokens > 1), strict=True):
        wrapper = module.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
        wrapper.plan(
            each.query_bounds, *page_lists(each.table, each.lengths, page_size),
            step.q.shape[1], *step.k.shape[1:], page_size, causal=causal, sm_scale=step.scale,
            q_data_type=step.q.dtype, kv_data_type=step.k.dtype,
        )  # fmt: skip
        wrappers.append(wrapper)

    def attend(c: DenseParams) -> Tensor:
        pages = in_pages(c.k, page_size), in_pages(c.v_or_rope, page_size)
        prefix, own = (each.run(c.q, pages, return_lse=True) for each in wrappers)
        module.merge_state_in_place(*own, *prefix)
        merged: Tensor = own[0]
        return merged

    return attend


CASCADES = {each.__name__: each for each in (fa3_two_passes, flashinfer_cascade)}
