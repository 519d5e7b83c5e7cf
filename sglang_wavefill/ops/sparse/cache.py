"""A paged cache with the slots that each request reads, and the address of a slot in any layout."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from sglang_wavefill.planner.plan import DSA_RATIO

from . import dsa_layout, v4_layout
from .dsa_layout import BF16_ROW_BYTES, FP8_ROW_BYTES
from .spec import WIDEST_TOP_K, SparseSpec
from .v4_layout import DIM, FOOTER_BYTES, ROW_BYTES


@dataclass(frozen=True)
class SparseCache:
    """A paged KV cache, with the list of slots that each request attends to.

    Request `r` attends to the slots `indices[r, :lengths[r]]`. An index of -1, or any other outside
    the cache, stands for no key and is never read.
    """

    pages: Tensor
    """uint8 `[pages, page bytes]`."""
    page_size: int
    """Tokens per page."""
    indices: Tensor
    """int32 `[batch, width]`."""
    lengths: Tensor
    """int32 `[batch]`."""
    layout: str = "v4"
    """`"v4"` or `"dsa"`. DSA's pages have exactly 656 bytes a token for FP8, or 1,152 for bf16."""

    @property
    def stored_as(self) -> str:
        """The layout with its dtype resolved: `"v4"`, `"dsa"` or `"dsa_bf16"`."""
        wide = self.layout == "dsa" and dsa_layout.holds_bf16(self.pages, self.page_size)
        return "dsa_bf16" if wide else self.layout

    @property
    def slots(self) -> int:
        return self.pages.shape[0] * self.page_size

    @property
    def width(self) -> int:
        return self.indices.shape[1]

    def read(self, slots: Tensor) -> Tensor:
        """Return the exact keys in these slots, as float64 `[slots, key dim]`."""
        layout = v4_layout if self.layout == "v4" else dsa_layout
        keys: Tensor = layout.read_tokens(self.pages, self.page_size, slots)
        return keys


def page_divider(page_size: int) -> tuple[int, int]:
    """Return a multiplier and a shift that divide any slot below 2**31 by the page size.

    With them one binary serves every page size, at the cost of one multiplication.

    >>> multiplier, shift = page_divider(7)
    >>> (2 * 2_000_000_004 * multiplier >> 32) >> shift == 2_000_000_004 // 7
    True
    """
    shift = (page_size - 1).bit_length()
    return -(-(1 << (31 + shift)) // page_size), shift


@triton.jit
def locate(slots: tl.tensor, pool: tl.tuple, LAYOUT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return pointers to each slot's row and scales, and whether the pool has that slot."""
    pages, stride_page, slot_count, page_size, multiplier, shift = pool
    unsigned = slots.to(tl.uint32)  # -1 becomes too large for any pool.
    page = (tl.umulhi(unsigned << 1, multiplier.to(tl.uint32)) >> shift).to(tl.int32)
    token = slots - page * page_size
    pages += page.to(tl.int64) * stride_page  # Pools outgrow 2 GiB.
    if LAYOUT == "v4":
        scales = pages + (page_size * ROW_BYTES + token * FOOTER_BYTES)
        rows = pages + token * ROW_BYTES
    else:
        rows = pages + token * (FP8_ROW_BYTES if LAYOUT == "dsa" else BF16_ROW_BYTES)
        scales = rows + DIM
    return rows, scales, unsigned < slot_count.to(tl.uint32)


def flatten_caches(caches: Sequence[SparseCache]) -> tuple[list[Tensor], list[int], str]:
    """Return caches of one layout in the types that a custom operator takes."""
    tensors = [each for cache in caches for each in (cache.pages, cache.indices, cache.lengths)]
    return tensors, [cache.page_size for cache in caches], caches[0].layout


def unflatten_caches(
    tensors: list[Tensor], page_sizes: list[int], layout: str
) -> list[SparseCache]:
    """Rebuild the caches from what `flatten_caches` returned."""
    fields = zip(tensors[::3], page_sizes, tensors[1::3], tensors[2::3], strict=True)
    return [SparseCache(*each, layout) for each in fields]


def spec_of(q: Tensor, caches: Sequence[SparseCache]) -> SparseSpec:
    """Infer the layer's spec from a call's tensors, guessing the ratio from the lists' widths."""
    *narrower, widest = sorted(cache.width for cache in caches)
    layout = caches[0].stored_as
    ratio = DSA_RATIO if layout != "v4" else 4 if widest <= WIDEST_TOP_K else 128
    return SparseSpec(q.shape[1], sum(narrower), widest, ratio, layout)
