"""The read floor: a kernel that only reads as many contiguous bytes as the attention's keys."""

import triton
import triton.language as tl
from torch import Tensor

WORDS_PER_CTA = 4_096


@triton.jit
def _read(words: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(words + offsets, offsets < count, 0)
    tl.store(words + offsets, 0, values == -1)  # Never true, but it keeps the load.


def read_all(zeros: Tensor) -> None:
    """`zeros` is int32, with a length that is a multiple of 16."""
    _read[(triton.cdiv(len(zeros), WORDS_PER_CTA),)](zeros, len(zeros), BLOCK=WORDS_PER_CTA)
