"""Puts a problem's queries and caches into the shapes that both engines' stock kernels take."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.reference import SM_SCALE, Problem
from sglang_wavefill.ops.sparse.spec import LATENT_DIM, TOKEN_BYTES

# Given a step's queries and sinks, a baseline returns the call that each layer makes on its caches.
Attend = Callable[[Sequence[SparseCache]], Tensor]
Baseline = Callable[[Problem], Attend]

_V4_ARGUMENTS = (
    ("k_cache", "indices", "topk_length"),
    ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"),
)


def flashmla_heads(heads: int) -> int:
    """Return the heads that FlashMLA computes, which are 64 or 128."""
    return heads + -heads % 64


def padded(problem: Problem, heads: int, no_sink: float = 0.0) -> tuple[Tensor, Tensor | None]:
    """Return the queries and the sinks, padded to so many heads."""
    extra, sinks = heads - problem.q.shape[1], problem.sinks
    sinks = None if sinks is None else pad(sinks, (0, extra), value=no_sink)
    return pad(problem.q, (0, 0, 0, extra)), sinks


def by_token(cache: SparseCache) -> Tensor:
    """Return the pages as uint8 `[pages, page size, 1, token bytes]`."""
    size, width = cache.page_size, TOKEN_BYTES[cache.stored_as]
    tokens: Tensor = cache.pages[:, : size * width].unflatten(1, (size, 1, width))
    return tokens


def bf16_rows(cache: SparseCache) -> Tensor:
    return cache.pages.view(torch.bfloat16).view(cache.slots, 1, -1)


def bind_v4(
    kernel: Callable[..., Any], problem: Problem, heads: int, no_sink: float = 0.0
) -> Attend:
    """Bind a kernel that takes FlashMLA's arguments for V4, with `q` padded to `heads`."""
    q, sinks = padded(problem, heads, no_sink)

    def attend(caches: Sequence[SparseCache]) -> Tensor:
        arguments: dict[str, Tensor] = {}
        for cache, (pages, indices, lengths) in zip(caches, _V4_ARGUMENTS, strict=False):
            arguments[pages], arguments[lengths] = by_token(cache), cache.lengths
            arguments[indices] = cache.indices[:, None]
        out: Tensor = kernel(
            q=q[:, None], attn_sink=sinks, softmax_scale=SM_SCALE, head_dim_v=LATENT_DIM,
            **arguments,
        )[0]  # fmt: skip
        return out[:, 0, : problem.q.shape[1]]

    return attend


def bind_flashmla(module: Any, problem: Problem, no_sink: float = 0.0) -> Attend:
    """Bind an engine's FlashMLA on V4's cache. The first call makes the schedule for the rest."""
    kernel = partial(
        module.flash_mla_with_kvcache, tile_scheduler_metadata=module.get_mla_metadata()[0],
        block_table=None, cache_seqlens=None, is_fp8_kvcache=True,
    )  # fmt: skip
    return bind_v4(kernel, problem, flashmla_heads(problem.q.shape[1]), no_sink)
