"""Views a layer's pages as the flat slots that our kernels read, whatever their order in memory."""

import math

import torch
from torch import Tensor

from ....decode.expect import MAX_SLOTS
from ....errors import Unsupported
from ....kernels.block_table import Paging


def as_slots(pages: Tensor, dtype: torch.dtype) -> tuple[Tensor, Paging]:
    """`[pages, heads, page size, row]` as `[slots, heads, row]`. MLA's have no axis of heads.

    A slot is the longest step that divides both a page's stride and a token's. Where heads or
    layers lie between a cache's pages, most slots are therefore no token's.
    """
    pages = pages.unsqueeze(1) if pages.ndim == 3 else pages
    if pages.ndim != 4 or pages.stride(3) != 1 or pages.element_size() != dtype.itemsize:
        raise Unsupported(f"the KV cache is {list(pages.shape)} in {pages.dtype}")
    (count, heads, page_size, row), (per_page, per_head, per_token, _) = pages.shape, pages.stride()
    step = math.gcd(per_page, per_token)
    paging = Paging(page_size, per_page // step, per_token // step)
    slots = (count - 1) * paging.page_stride + (page_size - 1) * paging.token_stride + 1
    if slots > MAX_SLOTS:
        raise Unsupported(f"the KV cache spans more than {MAX_SLOTS} slots")
    # Any stride is legal on an axis of one, and an odd one would seem unaligned.
    strides = step, per_head * (heads > 1), 1
    return pages.view(dtype).as_strided((slots, heads, row), strides), paging
