"""The indexer's inputs and the layout of its pages.

A page holds 64 keys of 128 e4m3 values, then their 64 float32 scales.
"""

from dataclasses import dataclass, replace

import triton.language as tl
from torch import Tensor

from . import spec

DIM = tl.constexpr(spec.KEY_DIM)
PAGE_KEYS = tl.constexpr(64)
SCALES_AT = tl.constexpr(PAGE_KEYS.value * DIM.value)
PAGE_BYTES: int = PAGE_KEYS.value * spec.KEY_BYTES


@dataclass(frozen=True)
class IndexerParams:
    """The inputs of one layer's indexer. Each request has a row for each of its tokens."""

    q: Tensor
    """e4m3 `[rows, heads, 128]`."""
    pages: Tensor
    """uint8 `[pages, page bytes]`."""
    weights: Tensor
    """float32 `[rows, heads]`."""
    lengths: Tensor
    """int32 `[rows]`, in keys."""
    page_table: Tensor
    """int32 `[batch, pages per request]`."""

    @property
    def tokens(self) -> int:
        return len(self.q) // len(self.page_table)

    @property
    def max_keys(self) -> int:
        return int(self.page_table.shape[1] * PAGE_KEYS.value)

    def requests(self, start: int, stop: int) -> "IndexerParams":
        """Return the parameters of the requests from `start` up to `stop`, as views."""
        if start == 0 and stop >= len(self.page_table):
            return self
        rows = slice(start * self.tokens, stop * self.tokens)
        by_row = {name: getattr(self, name)[rows] for name in ("q", "weights", "lengths")}
        return replace(self, page_table=self.page_table[start:stop], **by_row)
