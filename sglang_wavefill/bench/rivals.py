"""The stock sparse decode kernels, each called as SGLang calls it."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..decode.synthetic import SM_SCALE, Problem
from ..errors import Unsupported
from ..kernels.sparse.cache import SparseCache
from ..kernels.sparse.v4_layout import DIM, TOKEN_BYTES

# Given a step's queries and sinks, a rival returns the call that each layer makes on its caches.
Attend = Callable[[Sequence[SparseCache]], Tensor]
Rival = Callable[[Problem], Attend]
OPS = "sglang.kernels.ops.attention"


def flashmla(problem: Problem) -> Attend:
    """It computes 64 or 128 heads. Its schedule is made by the first call, and then reused."""
    require_architecture(9, "sm90")
    try:
        module = import_module(f"{OPS}.flash_mla_interface")
    except ModuleNotFoundError:
        module = import_module("sgl_kernel.flash_mla")  # Where 0.5.17 has it.
    heads = problem.q.shape[1]
    padding = -heads % 64
    kernel = partial(
        module.flash_mla_with_kvcache,
        tile_scheduler_metadata=module.get_mla_metadata()[0],
        block_table=None,
        cache_seqlens=None,
        is_fp8_kvcache=True,
    )
    q = torch.nn.functional.pad(problem.q, (0, 0, 0, padding))
    return _bind(kernel, q, torch.nn.functional.pad(problem.sinks, (0, padding)), heads)


def flashinfer(problem: Problem) -> Attend:
    """SGLang's sm120 default, on the real heads. It includes the copy to 64-token pages."""
    require_architecture(12, "sm120")
    kernel = import_module(f"{OPS}.flash_mla_sm120").flash_mla_with_kvcache_sm120
    return _bind(kernel, problem.q, problem.sinks, problem.q.shape[1])


def sglang_triton(problem: Problem) -> Attend:
    """SGLang's portable fallback for sm120."""
    stock = import_module(f"{OPS}.flash_mla_sm120_triton").flash_mla_sparse_decode_triton

    def kernel(extra_indices_in_kvcache: Tensor | None = None, **arguments: Any) -> Any:
        return stock(extra_indices=extra_indices_in_kvcache, **arguments)

    return _bind(kernel, problem.q, problem.sinks, problem.q.shape[1])


RIVALS: dict[str, Rival] = {
    "flashmla": flashmla,
    "flashinfer": flashinfer,
    "sglang_triton": sglang_triton,
}


def require_architecture(major: int, name: str) -> None:
    if torch.cuda.get_device_capability()[0] != major:
        raise Unsupported(f"its kernel is for {name}")


def _bind(kernel: Callable[..., Any], q: Tensor, sinks: Tensor, heads: int) -> Attend:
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
