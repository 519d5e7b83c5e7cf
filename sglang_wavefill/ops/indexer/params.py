"""One layer's inputs. A page holds 64 keys of 128 e4m3 values, then their 64 float32 scales."""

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
    """Request `r` has the pages `page_table[r]`, and a row of the others for each of its tokens."""

    q: Tensor
    pages: Tensor
    weights: Tensor
    lengths: Tensor
    page_table: Tensor

    @property
    def tokens(self) -> int:
        return len(self.q) // len(self.page_table)

    @property
    def max_keys(self) -> int:
        return int(self.page_table.shape[1] * PAGE_KEYS.value)

    def requests(self, start: int, stop: int) -> "IndexerParams":
        if start == 0 and stop >= len(self.page_table):
            return self
        rows = slice(start * self.tokens, stop * self.tokens)
        by_row = {name: getattr(self, name)[rows] for name in ("q", "weights", "lengths")}
        return replace(self, page_table=self.page_table[start:stop], **by_row)
