"""Sparse decode in float64, and seeded inputs for the start-up check, benchmark and tests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, overload

import torch
from torch import Tensor

from sglang_wavefill.ops.common.selftest import POISON

from . import dsa_layout
from .cache import SparseCache
from .spec import TOKEN_BYTES
from .v4_layout import DIM, GROUP_DIM, page_bytes, write_tokens

SM_SCALE: float = DIM.value**-0.5


@overload
def sparse_decode_reference(
    q: Tensor, caches: Sequence[SparseCache], *, sm_scale: float, sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def sparse_decode_reference(
    q: Tensor, caches: Sequence[SparseCache], *, sm_scale: float, sinks: Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def sparse_decode_reference(
    q: Tensor, caches: Sequence[SparseCache], *, sm_scale: float, sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Return the float64 output, and if asked the natural log-sum-exp `[batch, heads]` as well."""
    out = torch.zeros(*q.shape[:2], DIM.value, dtype=torch.float64, device=q.device)
    lse = out.new_empty(q.shape[:2])
    for request in range(len(q)):
        keys = torch.cat([_keys_of(cache, request) for cache in caches])
        logits = q[request].double() @ keys.T * sm_scale
        if sinks is not None:  # A sink is one more key, whose value is zero.
            logits = torch.cat([logits, sinks.double()[:, None]], dim=1)
        out[request] = logits.softmax(dim=1)[:, : len(keys)] @ keys[:, : DIM.value]
        if return_lse:
            lse[request] = logits.logsumexp(dim=1)
    return (out, lse) if return_lse else out


def _keys_of(cache: SparseCache, request: int) -> Tensor:
    slots = cache.indices[request, : max(int(cache.lengths[request]), 0)]
    return cache.read(slots[(slots >= 0) & (slots < cache.slots)])


@dataclass(frozen=True)
class ListShape:
    """One cache's page size, the width of its index lists and the length of each request's."""

    page_size: int
    width: int
    lengths: Sequence[int]


@dataclass(frozen=True)
class Problem:
    """The inputs of one sparse decode call."""

    q: Tensor
    caches: tuple[SparseCache, ...]
    sinks: Tensor | None

    def new_out(self) -> Tensor:
        return self.q.new_full((*self.q.shape[:2], DIM.value), math.nan)

    def reference(self) -> Tensor:
        return sparse_decode_reference(self.q, self.caches, sm_scale=SM_SCALE, sinks=self.sinks)

    def requests(self, rows: list[int] | slice) -> "Problem":
        caches = (replace(c, indices=c.indices[rows], lengths=c.lengths[rows]) for c in self.caches)
        return Problem(self.q[rows], tuple(caches), self.sinks)

    def to(self, device: torch.device | str) -> "Problem":
        tensors = ("pages", "indices", "lengths")
        caches = (replace(c, **{t: getattr(c, t).to(device) for t in tensors}) for c in self.caches)
        sinks = None if self.sinks is None else self.sinks.to(device)
        return Problem(self.q.to(device), tuple(caches), sinks)


def random_problem(
    heads: int, lists: Sequence[ListShape], device: torch.device | str, seed: int = 0,
    layout: str = "v4",
) -> Problem:  # fmt: skip
    """Return seeded inputs, with a cache for each of `lists`.

    The generator is private, so that an engine's own random stream does not move.
    """
    generator = torch.Generator(device).manual_seed(seed)
    batch = len(lists[0].lengths)
    q = torch.randn(batch, heads, _key_dim(layout), generator=generator, device=device).bfloat16()
    sinks = torch.randn(heads, generator=generator, device=device) + 2
    caches = tuple(_random_cache(shape, generator, layout) for shape in lists)
    return Problem(q, caches, sinks if layout == "v4" else None)  # Only V4 has sinks.


def _key_dim(layout: str) -> int:
    return int(DIM.value) if layout == "v4" else dsa_layout.KEY_DIM


def _random_cache(shape: ListShape, generator: torch.Generator, layout: str) -> SparseCache:
    """Return a cache whose keys are scattered over a pool that is otherwise poison."""
    device, keys = generator.device, sum(shape.lengths)
    page_count = math.ceil((keys + 1) / shape.page_size)
    v4 = layout == "v4"
    size = page_bytes(shape.page_size) if v4 else shape.page_size * TOKEN_BYTES[layout]
    pages = torch.full((page_count, size), POISON, dtype=torch.uint8, device=device)
    # Slot 0 stays poisoned: it is what a kernel that clamps -1 would read.
    slots = 1 + torch.randperm(page_count * shape.page_size - 1, generator=generator, device=device)
    slots = slots[:keys].int()

    groups = (keys, _key_dim(layout) // GROUP_DIM.value)
    values = torch.randn(*groups, GROUP_DIM.value, generator=generator, device=device)
    values *= 2.0 ** torch.randint(-2, 2, (*groups, 1), generator=generator, device=device)
    write = write_tokens if v4 else dsa_layout.write_tokens
    write(pages, shape.page_size, slots, values.flatten(1))

    lengths = torch.tensor(shape.lengths, dtype=torch.int32, device=device)
    indices = torch.full((len(lengths), shape.width), -1, dtype=torch.int32, device=device)
    indices[torch.arange(shape.width, device=device) < lengths[:, None]] = slots
    return SparseCache(pages, shape.page_size, indices, lengths, "v4" if v4 else "dsa")
