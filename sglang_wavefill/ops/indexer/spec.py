"""The shape of the indexer, which scores keys so that sparse attention can take their top-k."""

from dataclasses import dataclass
from typing import ClassVar

from sglang_wavefill.planner.plan import DSA_RATIO, MAX_TOKENS, V4_INDEX_RATIO

MAX_HEADS = 64
KEY_DIM = 128
KEY_BYTES = KEY_DIM + 4  # A key is its FP8 values and a float32 scale.


@dataclass(frozen=True)
class IndexerSpec:
    """The shape of an indexer, as one rank sees it.

    Raises `ValueError` for a shape that the kernel does not take.
    """

    heads: int
    tokens: int = 1
    """The query tokens of each request in a step. They share its keys."""
    ratio: int = V4_INDEX_RATIO
    """Tokens of context to a key: 4 for V4, and 1 for DSA."""
    kind: ClassVar[str] = "indexer"

    def __post_init__(self) -> None:
        for name, maximum in (("heads", MAX_HEADS), ("tokens", MAX_TOKENS)):
            if not 1 <= (count := getattr(self, name)) <= maximum:
                raise ValueError(f"an indexer with {count} {name} is outside 1 to {maximum}")
        if self.ratio not in (DSA_RATIO, V4_INDEX_RATIO):
            raise ValueError(f"an indexer's ratio is 1 or 4, not {self.ratio}")

    @property
    def block_h(self) -> int:
        """The head count padded to a power of two, and to at least 16."""
        return max(1 << (self.heads - 1).bit_length(), 16)

    @property
    def tokens_at_once(self) -> int:
        """The number of a request's tokens that one CTA scores.

        More would leave an SM too few CTAs. The CTAs with the other tokens find the keys in L2.
        """
        return 3 if self.tokens == 3 else min(self.tokens, 2)

    def __str__(self) -> str:
        return f"{self.heads}-head indexer" + f" verify {self.tokens}" * (self.tokens > 1)
