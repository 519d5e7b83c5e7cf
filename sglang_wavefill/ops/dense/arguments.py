"""Checks a dense call's arguments by name, and turns them into its launch's parameters.

Nothing here reads device memory.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_wavefill.errors import InvalidArgument
from sglang_wavefill.ops.common.kv_indices import Paging
from sglang_wavefill.ops.common.validate import FLOATS, MAX_SLOTS, expect_number, expect_tensor

from .params import FP8S, HALVES, DenseParams, latent_and_rope
from .spec import MAX_ENTRIES, DenseSpec

INTEGERS = (torch.int32, torch.int64)
# The kernels' tanh is off by about 1e-7, which the cap multiplies. Models use 30 to 50.
MAX_LOGIT_CAP = 1_000
Scale = float | Tensor


class LayerArguments(NamedTuple):
    """One layer's arguments to `DenseDecoder.run`, as the caller gave them."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor | None
    q_rope: Tensor | None
    rope_cache: Tensor | None
    sinks: Tensor | None
    k_scale_tensor: Tensor | None
    v_scale_tensor: Tensor | None
    k_scale: float
    v_scale: float
    sm_scale: float | None
    logit_cap: float


# The fields before the numbers.
LAYER_TENSORS = LayerArguments._fields.index("k_scale")


def split_scales(
    k_scale: Scale, v_scale: Scale
) -> tuple[Tensor | None, Tensor | None, float, float]:
    """Return both scales' tensors, then their numbers. A custom operator cannot take "either"."""
    k_tensor, k_number = (k_scale, 1.0) if isinstance(k_scale, Tensor) else (None, k_scale)
    v_tensor, v_number = (v_scale, 1.0) if isinstance(v_scale, Tensor) else (None, v_scale)
    return k_tensor, v_tensor, k_number, v_number


def expect_scale(name: str, tensor: Tensor | None, number: float, device: torch.device) -> None:
    expect_number(name, number)
    if tensor is not None:
        expect_tensor(name, tensor, (torch.float32,), (1,) * tensor.ndim, device)


def expect_lists(
    kv_indptr: object, kv_indices: object, batch: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    kv_indptr = expect_tensor("kv_indptr", kv_indptr, INTEGERS, (batch + 1,), device)
    kv_indices = expect_tensor("kv_indices", kv_indices, INTEGERS, ("entries",), device)
    if kv_indices.shape[0] > MAX_ENTRIES:
        raise InvalidArgument(f"kv_indices has more than {MAX_ENTRIES} entries")
    return kv_indptr, kv_indices


def expect_block_table(
    block_table: object, seq_lens: object, batch: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    return (
        expect_tensor("block_table", block_table, INTEGERS, (batch, "width"), device),
        expect_tensor("seq_lens", seq_lens, INTEGERS, (batch,), device),
    )


def is_paged(kv_indptr: object, kv_indices: object, block_table: object, seq_lens: object) -> bool:
    """Return whether the keys are given by a block table, and not by lists of slots."""
    paged = block_table is not None or seq_lens is not None
    if paged == (kv_indptr is not None or kv_indices is not None):
        raise InvalidArgument("give either kv_indptr and kv_indices, or block_table and seq_lens")
    return paged


def cache_axes(cache: object, paged: bool, kv_heads: int | str, mla: bool) -> list[int | str]:
    """Return the axes that a cache must have before its last. MLA's pages may omit the head."""
    if not paged:
        return ["slots", kv_heads]
    headless = mla and isinstance(cache, Tensor) and cache.ndim == 3
    return ["pages", "page size"] if headless else ["pages", "page size", kv_heads]


def expect_layer(
    given: LayerArguments, spec: DenseSpec, rows: int, example: Tensor | None, device: torch.device
) -> None:
    """Check the tensors against the spec. `example` is the paged cache that `prepare` was given."""
    q, k_cache, paged = given.q, given.k_cache, example is not None
    rope_dim = spec.dim - spec.v_dim
    unwanted = ("v_cache",) if spec.mla else ("q_rope", "rope_cache")
    for name in unwanted:
        if getattr(given, name) is not None:
            raise InvalidArgument(f"{name} is not for {'MLA' if spec.mla else 'GQA'}")

    q_dim = spec.dim if given.q_rope is None else spec.v_dim
    expect_tensor("q", q, HALVES, (rows, spec.heads, q_dim), device)
    if given.q_rope is not None:
        expect_tensor("q_rope", given.q_rope, (q.dtype,), (rows, spec.heads, rope_dim), device)

    axes = cache_axes(k_cache, paged, spec.kv_heads, spec.mla)
    k_dim = spec.dim if given.rope_cache is None else spec.v_dim
    expect_tensor("k_cache", k_cache, FP8S if spec.fp8 else (q.dtype,), (*axes, k_dim), device)
    _expect_paged_like("k_cache", k_cache, example)
    if not spec.mla or given.rope_cache is not None:
        name, dim = ("rope_cache", rope_dim) if spec.mla else ("v_cache", spec.v_dim)
        shape = *k_cache.shape[:-1], dim
        second = expect_tensor(name, getattr(given, name), (k_cache.dtype,), shape, device)
        _expect_paged_like(name, second, example)
    if len(as_slots(k_cache) if paged else k_cache) > MAX_SLOTS:
        raise InvalidArgument(f"k_cache spans more than {MAX_SLOTS} slots")

    if given.sinks is not None:
        expect_tensor("sinks", given.sinks, FLOATS, (spec.heads,), device)
    expect_scale("k_scale", given.k_scale_tensor, given.k_scale, device)
    expect_scale("v_scale", given.v_scale_tensor, given.v_scale, device)


def _expect_paged_like(name: str, cache: Tensor, example: Tensor | None) -> None:
    if example is not None and cache.numel() and paging_of(cache) != paging_of(example):
        raise InvalidArgument(f"{name} has its pages laid out unlike the step's other caches")


def params_of(
    given: LayerArguments, spec: DenseSpec, kv_indptr: Tensor, kv_indices: Tensor, paged: bool,
    window: int,
) -> DenseParams:  # fmt: skip
    """Return the launch's parameters. The tensors must have passed `expect_layer`.

    Numbers are checked here, because they may differ between layers whose tensors are alike.
    """
    q, k, v, q_rope, rope, sinks, k_tensor, v_tensor, k_scale, v_scale, sm_scale, cap = given
    v_or_rope = rope if spec.mla else v
    if paged:
        k, v_or_rope = as_slots(k), None if v_or_rope is None else as_slots(v_or_rope)
    if v_or_rope is None:
        k, v_or_rope = latent_and_rope(k, spec.v_dim)
    if spec.mla and q_rope is None:
        q, q_rope = latent_and_rope(q, spec.v_dim)

    # MLA has no default: its scale comes from the head's dim before absorption, which we never see.
    if sm_scale is None and not spec.mla:
        sm_scale = spec.dim**-0.5
    # Finite floats are the usual case, and one test of them all spares the host four calls.
    floats = type(sm_scale) is type(k_scale) is type(v_scale) is type(cap) is float
    if sm_scale is None or not (floats and math.isfinite(sm_scale + k_scale + v_scale)):
        sm_scale, k_scale = expect_number("sm_scale", sm_scale), expect_number("k_scale", k_scale)
        v_scale, cap = expect_number("v_scale", v_scale), expect_number("logit_cap", cap)
    if not 0 <= cap <= MAX_LOGIT_CAP:
        raise InvalidArgument(f"logit_cap must be from 0, for none, to {MAX_LOGIT_CAP}, not {cap}")
    return DenseParams(
        q, q_rope, k, v_or_rope, kv_indptr, kv_indices, sm_scale * k_scale, v_scale, cap or None,
        sinks, _live_scales(k_tensor, v_tensor), spec.tokens, window,
    )  # fmt: skip


def _live_scales(k_scale: Tensor | None, v_scale: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """Return two tensors or none, as the kernels take them."""
    if k_scale is None:
        return None if v_scale is None else (torch.ones_like(v_scale), v_scale)
    return k_scale, torch.ones_like(k_scale) if v_scale is None else v_scale


def paging_of(pages: Tensor) -> Paging:
    """Return where `as_slots` puts each token of `[pages, page size, ...]`."""
    return _slot_layout(*pages.shape[:2], *pages.stride()[:2])[2]


def as_slots(pages: Tensor) -> Tensor:
    """View `[pages, page size, heads, dim]`, of any strides, as `[slots, heads, dim]`."""
    shape, strides = pages.shape, pages.stride()
    slots, slot_stride, _ = _slot_layout(*shape[:2], *strides[:2])
    heads = shape[2] if len(shape) == 4 else 1
    # Any stride is legal on an axis of one, and an odd one would seem unaligned.
    return pages.as_strided((slots, heads, shape[-1]), (slot_stride, strides[2] * (heads > 1), 1))


@lru_cache(maxsize=64)
def _slot_layout(
    pages: int, page_size: int, page_stride: int, token_stride: int
) -> tuple[int, int, Paging]:
    """Return the count of slots, a slot's stride, and the paging. Strides are in elements.

    A slot is the longest step that divides both a page's stride and a token's. Where heads or
    layers lie between a cache's pages, most slots are therefore no token's.
    """
    if pages * page_size <= 1:
        return pages * page_size, 0, Paging(page_size, 1, 0)
    token_stride *= page_size > 1
    page_stride = page_stride if pages > 1 else page_size * token_stride
    step = math.gcd(page_stride, token_stride)
    paging = Paging(page_size, page_stride // (step or 1), token_stride // (step or 1))
    return (
        (pages - 1) * paging.page_stride + (page_size - 1) * paging.token_stride + 1,
        step,
        paging,
    )
