"""A paged cache together with the slots that each request reads from it."""

from dataclasses import dataclass

from torch import Tensor

from . import dsa_layout, v4_layout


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
    """Or `"dsa"`, whose pages have exactly 656 bytes to a token for FP8, or 1,152 for bf16."""

    @property
    def stored_as(self) -> str:
        """`"v4"`, `"dsa"` or `"dsa_bf16"`."""
        wide = self.layout == "dsa" and dsa_layout.holds_bf16(self.pages, self.page_size)
        return "dsa_bf16" if wide else self.layout

    @property
    def slots(self) -> int:
        return self.pages.shape[0] * self.page_size

    @property
    def width(self) -> int:
        return self.indices.shape[1]

    def read(self, slots: Tensor) -> Tensor:
        """The exact float64 keys in these slots."""
        layout = v4_layout if self.layout == "v4" else dsa_layout
        keys: Tensor = layout.read_tokens(self.pages, self.page_size, slots)
        return keys
