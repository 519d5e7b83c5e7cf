"""Checks a sparse call's arguments by name. Nothing here reads device memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sglang_wavefill.errors import InvalidArgument
from sglang_wavefill.ops.common.validate import (
    FLOATS,
    MAX_SLOTS,
    expect_lse,
    expect_out,
    expect_tensor,
)

from .cache import SparseCache
from .spec import LATENT_DIM, MAX_HEADS, ROPE_DIM, TOKEN_BYTES

# These keep the kernels' 32-bit arithmetic exact.
MAX_WIDTH = 1 << 24
MAX_PAGE_SIZE = 1 << 20
MAX_HEAD_STRIDE = 1 << 23


def expect_queries(q: Tensor) -> None:
    heads = expect_tensor("q", q, FLOATS, ("batch", "heads", "dim"), None).shape[1]
    if not 1 <= heads <= MAX_HEADS:
        raise InvalidArgument(f"q must have 1 to {MAX_HEADS} heads, not {heads}")


def expect_caches(caches: Sequence[SparseCache], batch: int, device: torch.device) -> None:
    """Check all but the caches' addresses, which `torch.compile` does not know as it traces."""
    if not isinstance(caches, Sequence) or len(caches) not in (1, 2):
        raise InvalidArgument("caches must be a list of one or two SparseCaches")
    for position, cache in enumerate(caches):
        _expect_cache(f"caches[{position}]", cache, batch, device)
    if caches[0].stored_as != caches[-1].stored_as:
        raise InvalidArgument("caches must have the same layout and the same kind of rows")


def expect_layer(
    q: Tensor, q_rope: Tensor | None, caches: Sequence[SparseCache], sinks: Tensor | None,
    out: Tensor, lse: Tensor | None, batch: int, heads: int, device: torch.device,
) -> None:  # fmt: skip
    """Check one layer's tensors against each other, and against the plan's batch and heads."""
    expect_caches(caches, batch, device)
    for position, cache in enumerate(caches):
        _expect_aligned_pages(f"caches[{position}].pages", cache)
    is_dsa = caches[0].layout == "dsa"
    if q_rope is not None and not is_dsa:
        raise InvalidArgument("q_rope is for DSA: V4's RoPE columns are within its 512")
    dim = LATENT_DIM + ROPE_DIM * (is_dsa and q_rope is None)
    expect_tensor("q", q, FLOATS, (batch, heads, dim), device)
    if q_rope is not None:
        expect_tensor("q_rope", q_rope, (q.dtype,), (batch, heads, ROPE_DIM), device)
    if sinks is not None:
        expect_tensor("sinks", sinks, FLOATS, (heads,), device)
    expect_out(out, (batch, heads, LATENT_DIM), q)
    expect_lse(lse, q)
    for name, tensor in (("q", q), ("q_rope", q_rope), ("out", out)):
        if tensor is not None and tensor.stride(1) > MAX_HEAD_STRIDE:
            raise InvalidArgument(f"{name} has heads more than {MAX_HEAD_STRIDE} elements apart")


def _expect_cache(name: str, cache: SparseCache, batch: int, device: torch.device) -> None:
    if not isinstance(cache, SparseCache):
        raise InvalidArgument(
            f"caches must hold SparseCaches, but {name} is a {type(cache).__name__}"
        )
    if cache.layout not in ("v4", "dsa"):
        raise InvalidArgument(f"{name}.layout must be 'v4' or 'dsa', not {cache.layout!r}")
    if not isinstance(cache.page_size, int) or not 1 <= cache.page_size <= MAX_PAGE_SIZE:
        raise InvalidArgument(
            f"{name}.page_size must be an int from 1 to {MAX_PAGE_SIZE}, not {cache.page_size!r}"
        )
    expect_tensor(f"{name}.pages", cache.pages, (torch.uint8,), ("pages", "page bytes"), device)
    expect_tensor(f"{name}.indices", cache.indices, (torch.int32,), (batch, "width"), device)
    expect_tensor(f"{name}.lengths", cache.lengths, (torch.int32,), (batch,), device)
    size, needed = cache.pages.shape[1], cache.page_size * TOKEN_BYTES[cache.stored_as]
    # Only its size tells a DSA page's kind of rows, so that must be exact.
    as_bf16 = cache.page_size * TOKEN_BYTES["dsa_bf16"]
    if size < needed or (cache.layout == "dsa" and size != needed):
        raise InvalidArgument(
            f"{name}.pages has {size} bytes to a page, but page_size {cache.page_size} needs "
            f"{needed}{f' for FP8 rows or {as_bf16} for bf16' if cache.layout == 'dsa' else ''}"
        )
    if cache.slots > MAX_SLOTS:
        raise InvalidArgument(f"{name}.pages has more slots than an int32 index can name")
    if cache.width > MAX_WIDTH:
        raise InvalidArgument(f"{name}.indices is wider than {MAX_WIDTH}")


def _expect_aligned_pages(name: str, cache: SparseCache) -> None:
    offsets = cache.pages.data_ptr() | cache.pages.stride(0)
    if cache.stored_as == "dsa" and offsets % 4:
        raise InvalidArgument(f"{name} holds float32 scales, so pages must be aligned to 4 bytes")
    if offsets % 2:
        raise InvalidArgument(f"{name} holds bf16 values, so each page must start on an even byte")
