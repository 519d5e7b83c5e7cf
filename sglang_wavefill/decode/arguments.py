"""Refuses, by name, any argument that the sparse kernels would misread. Reads no device memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.sparse.cache import SparseCache
from ..kernels.sparse.v4_layout import DIM, TOKEN_BYTES
from ..planner.layers import MAX_HEADS

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# These keep the kernels' 32-bit arithmetic exact.
MAX_WIDTH = 1 << 24
MAX_PAGE_SIZE = 1 << 20
MAX_SLOTS = (1 << 31) - 1
MAX_HEAD_STRIDE = 1 << 23


def validate_sparse(
    q: Tensor, caches: Sequence[SparseCache], sinks: Tensor | None, out: Tensor | None
) -> None:
    _expect("q", q, FLOATS, ("batch", "heads", DIM.value), None)
    batch, heads, _ = q.shape
    if not 1 <= heads <= MAX_HEADS:
        raise ValueError(f"q must have 1 to {MAX_HEADS} heads, not {heads}")
    if not isinstance(caches, Sequence) or len(caches) not in (1, 2):
        raise ValueError("caches must be a list of one or two SparseCaches")
    for position, cache in enumerate(caches):
        _validate_cache(f"caches[{position}]", cache, batch, q.device)
    if sinks is not None:
        _expect("sinks", sinks, FLOATS, (heads,), q.device)
    if out is not None:
        _expect("out", out, (q.dtype,), tuple(q.shape), q.device)
        if any(
            size > 1 and step < DIM.value
            for size, step in zip(out.shape[:2], out.stride(), strict=False)
        ):
            raise ValueError("out has rows that overlap")
    for name, tensor in (("q", q), ("out", out)):
        if tensor is not None and tensor.stride(1) > MAX_HEAD_STRIDE:
            raise ValueError(f"{name} has heads more than {MAX_HEAD_STRIDE} elements apart")


def _validate_cache(name: str, cache: SparseCache, batch: int, device: torch.device) -> None:
    if not isinstance(cache, SparseCache):
        raise ValueError(f"caches must hold SparseCaches, but {name} is a {type(cache).__name__}")
    if cache.layout != "v4":
        raise ValueError(f"{name}.layout must be 'v4', not {cache.layout!r}")
    if not isinstance(cache.page_size, int) or not 1 <= cache.page_size <= MAX_PAGE_SIZE:
        raise ValueError(
            f"{name}.page_size must be an int from 1 to {MAX_PAGE_SIZE}, not {cache.page_size!r}"
        )
    _expect(f"{name}.pages", cache.pages, (torch.uint8,), ("pages", "page bytes"), device)
    _expect(f"{name}.indices", cache.indices, (torch.int32,), (batch, "width"), device)
    _expect(f"{name}.lengths", cache.lengths, (torch.int32,), (batch,), device)
    if cache.pages.shape[1] < cache.page_size * TOKEN_BYTES:
        raise ValueError(
            f"{name}.pages has {cache.pages.shape[1]} bytes to a page, "
            f"but page_size {cache.page_size} needs {cache.page_size * TOKEN_BYTES}"
        )
    if cache.pages.data_ptr() % 2 or cache.pages.stride(0) % 2:
        raise ValueError(f"{name}.pages holds bf16 values, so each page must start on an even byte")
    if cache.slots > MAX_SLOTS:
        raise ValueError(f"{name}.pages has more slots than an int32 index can name")
    if cache.width > MAX_WIDTH:
        raise ValueError(f"{name}.indices is wider than {MAX_WIDTH}")


def _expect(
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str],
    device: torch.device | None,
) -> None:
    """An axis given by name may have any size."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if tensor.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != size
        for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but q is on {device}")
    if tensor.numel() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
        raise ValueError(f"{name} must be contiguous along its last axis")
