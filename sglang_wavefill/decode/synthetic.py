"""Seeded inputs for the start-up check, the benchmark and the tests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..kernels.sparse.cache import SparseCache
from ..kernels.sparse.reference import sparse_decode_reference
from ..kernels.sparse.v4_layout import DIM, GROUP_DIM, page_bytes, write_tokens

SM_SCALE: float = DIM.value**-0.5
# As FP8 and as half of a bf16 this byte is NaN, and as an exponent it is infinite.
POISON = 0xFF


@dataclass(frozen=True)
class ListShape:
    """One cache's page size, the width of its index lists and the length of each request's."""

    page_size: int
    width: int
    lengths: Sequence[int]


@dataclass(frozen=True)
class Problem:
    q: Tensor
    caches: tuple[SparseCache, ...]
    sinks: Tensor

    def reference(self) -> Tensor:
        return sparse_decode_reference(self.q, self.caches, sm_scale=SM_SCALE, sinks=self.sinks)

    def requests(self, rows: list[int] | slice) -> "Problem":
        caches = (replace(c, indices=c.indices[rows], lengths=c.lengths[rows]) for c in self.caches)
        return Problem(self.q[rows], tuple(caches), self.sinks)

    def to(self, device: torch.device | str) -> "Problem":
        caches = tuple(
            SparseCache(c.pages.to(device), c.page_size, c.indices.to(device), c.lengths.to(device))
            for c in self.caches
        )
        return Problem(self.q.to(device), caches, self.sinks.to(device))


def random_problem(
    heads: int, lists: Sequence[ListShape], device: torch.device | str, seed: int = 0
) -> Problem:
    """Draws from a private generator, so that an engine's own random stream does not move."""
    generator = torch.Generator(device).manual_seed(seed)
    batch = len(lists[0].lengths)
    q = torch.randn(batch, heads, DIM.value, generator=generator, device=device).bfloat16()
    sinks = torch.randn(heads, generator=generator, device=device) + 2
    return Problem(q, tuple(_random_cache(shape, generator) for shape in lists), sinks)


def _random_cache(shape: ListShape, generator: torch.Generator) -> SparseCache:
    """Keys scattered over a pool in which every other byte is poison."""
    device, keys = generator.device, sum(shape.lengths)
    page_count = math.ceil((keys + 1) / shape.page_size)
    size = (page_count, page_bytes(shape.page_size))
    pages = torch.full(size, POISON, dtype=torch.uint8, device=device)
    # Slot 0 stays poisoned: it is what a kernel that clamps -1 would read.
    slots = 1 + torch.randperm(page_count * shape.page_size - 1, generator=generator, device=device)
    slots = slots[:keys].int()

    groups = (keys, DIM.value // GROUP_DIM.value)
    values = torch.randn(*groups, GROUP_DIM.value, generator=generator, device=device)
    values *= 2.0 ** torch.randint(-2, 2, (*groups, 1), generator=generator, device=device)
    write_tokens(pages, shape.page_size, slots, values.flatten(1))

    lengths = torch.tensor(shape.lengths, dtype=torch.int32, device=device)
    indices = torch.full((len(lengths), shape.width), -1, dtype=torch.int32, device=device)
    indices[torch.arange(shape.width, device=device) < lengths[:, None]] = slots
    return SparseCache(pages, shape.page_size, indices, lengths)
