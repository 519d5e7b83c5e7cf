"""From a slot to its bytes, in any layout."""

import triton
import triton.language as tl

from .dsa_layout import BF16_ROW_BYTES, FP8_ROW_BYTES
from .v4_layout import DIM, FOOTER_BYTES, ROW_BYTES


def page_divider(page_size: int) -> tuple[int, int]:
    """A multiplier and a shift that divide any slot below 2**31 by the page size.

    With them one binary serves every page size, at the price of one multiplication.

    >>> multiplier, shift = page_divider(7)
    >>> (2 * 2_000_000_004 * multiplier >> 32) >> shift == 2_000_000_004 // 7
    True
    """
    shift = (page_size - 1).bit_length()
    return -(-(1 << (31 + shift)) // page_size), shift


@triton.jit
def locate(slots: tl.tensor, pool: tl.tuple, LAYOUT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Pointers to each slot's row and scales, and whether the pool has that slot."""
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
