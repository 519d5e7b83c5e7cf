"""A paged cache together with the slots that each request reads from it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class SparseCache:
    """Request `r` attends to the slots `indices[r, :lengths[r]]`.

    An index of -1, or any other outside the cache, stands for no key and is never read.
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

    @property
    def slots(self) -> int:
        return len(self.pages) * self.page_size

    @property
    def width(self) -> int:
        return self.indices.shape[1]
