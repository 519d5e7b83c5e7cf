"""Refuses, by name, any argument that the sparse kernels would misread. Reads no device memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.sparse.cache import SparseCache
from ...kernels.sparse.v4_layout import DIM, ROPE_DIM
from ...planner.layers import MAX_HEADS, TOKEN_BYTES
from ..expect import FLOATS, MAX_SLOTS, expect_out, expect_tensor

# These keep the kernels' 32-bit arithmetic exact.
MAX_WIDTH = 1 << 24
MAX_PAGE_SIZE = 1 << 20
MAX_HEAD_STRIDE = 1 << 23


def validate_sparse(
    q: Tensor, caches: Sequence[SparseCache], sinks: Tensor | None, out: Tensor | None,
    q_rope: Tensor | None = None,
) -> None:  # fmt: skip
    expect_tensor("q", q, FLOATS, ("batch", "heads", "dim"), None)
    batch, heads, _ = q.shape
    if not 1 <= heads <= MAX_HEADS:
        raise ValueError(f"q must have 1 to {MAX_HEADS} heads, not {heads}")
    if not isinstance(caches, Sequence) or len(caches) not in (1, 2):
        raise ValueError("caches must be a list of one or two SparseCaches")
    for position, cache in enumerate(caches):
        _validate_cache(f"caches[{position}]", cache, batch, q.device)
    if caches[0].stored_as != caches[-1].stored_as:
        raise ValueError("caches must have the same layout and the same kind of rows")
    ends_in_rope = caches[0].layout == "dsa" and q_rope is None
    expect_tensor(
        "q", q, FLOATS, ("batch", "heads", DIM.value + ROPE_DIM.value * ends_in_rope), None
    )
    if q_rope is not None:
        expect_tensor("q_rope", q_rope, (q.dtype,), (batch, heads, ROPE_DIM.value), q.device)
    if sinks is not None:
        expect_tensor("sinks", sinks, FLOATS, (heads,), q.device)
    if out is not None:
        expect_out(out, (batch, heads, DIM.value), q)
    for name, tensor in (("q", q), ("q_rope", q_rope), ("out", out)):
        if tensor is not None and tensor.stride(1) > MAX_HEAD_STRIDE:
            raise ValueError(f"{name} has heads more than {MAX_HEAD_STRIDE} elements apart")


def _validate_cache(name: str, cache: SparseCache, batch: int, device: torch.device) -> None:
    if not isinstance(cache, SparseCache):
        raise ValueError(f"caches must hold SparseCaches, but {name} is a {type(cache).__name__}")
    if cache.layout not in ("v4", "dsa"):
        raise ValueError(f"{name}.layout must be 'v4' or 'dsa', not {cache.layout!r}")
    if not isinstance(cache.page_size, int) or not 1 <= cache.page_size <= MAX_PAGE_SIZE:
        raise ValueError(
            f"{name}.page_size must be an int from 1 to {MAX_PAGE_SIZE}, not {cache.page_size!r}"
        )
    expect_tensor(f"{name}.pages", cache.pages, (torch.uint8,), ("pages", "page bytes"), device)
    expect_tensor(f"{name}.indices", cache.indices, (torch.int32,), (batch, "width"), device)
    expect_tensor(f"{name}.lengths", cache.lengths, (torch.int32,), (batch,), device)
    size, needed = cache.pages.shape[1], cache.page_size * TOKEN_BYTES[cache.stored_as]
    # Only its size tells a DSA page's kind of rows, so that must be exact.
    as_bf16 = cache.page_size * TOKEN_BYTES["dsa_bf16"]
    if size < needed or (cache.layout == "dsa" and size != needed):
        raise ValueError(
            f"{name}.pages has {size} bytes to a page, but page_size {cache.page_size} needs "
            f"{needed}{f' for FP8 rows or {as_bf16} for bf16' if cache.layout == 'dsa' else ''}"
        )
    if cache.stored_as == "dsa" and (cache.pages.data_ptr() % 4 or cache.pages.stride(0) % 4):
        raise ValueError(f"{name}.pages holds float32 scales, so pages must be aligned to 4 bytes")
    if cache.pages.data_ptr() % 2 or cache.pages.stride(0) % 2:
        raise ValueError(f"{name}.pages holds bf16 values, so each page must start on an even byte")
    if cache.slots > MAX_SLOTS:
        raise ValueError(f"{name}.pages has more slots than an int32 index can name")
    if cache.width > MAX_WIDTH:
        raise ValueError(f"{name}.indices is wider than {MAX_WIDTH}")
