"""Seeded dense inputs for the start-up check, the benchmark and the tests."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from ...kernels.dense.call import DenseCall, latent_and_rope
from ...planner.occupancy import ceil_div
from ..poison import POISON
from .kind import Kind

# Low enough to bend the logits of random data.
LOGIT_CAP = 2.0


def random_call(
    kind: Kind, lengths: Sequence[int], device: torch.device | str,
    page_size: int = 1, unused: int = POISON,
) -> DenseCall:  # fmt: skip
    """Requests on shuffled pages. Other slots, page 0's too, are filled with the byte `unused`.

    Draws from a private generator, so that an engine's own random stream does not move.
    """
    generator, layer = torch.Generator(device).manual_seed(0), kind.layer

    def normal(*shape: int, dtype: torch.dtype = kind.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=kind.dtype).to(dtype)

    counts = torch.tensor(lengths, device=device)
    spans = (counts + page_size - 1) // page_size * page_size
    page_count = sum(ceil_div(length, page_size) for length in lengths)
    pages = 1 + torch.randperm(page_count, generator=generator, device=device)
    slots = (pages[:, None] * page_size + torch.arange(page_size, device=device)).flatten()
    ends = torch.repeat_interleave(spans.cumsum(0) - spans + counts, spans)
    used = torch.arange(len(slots), device=device) < ends

    def cache(dim: int) -> Tensor:
        rows = normal(len(slots) + page_size, layer.kv_heads, dim, dtype=kind.cache_dtype)
        rows.view(torch.uint8)[:page_size] = unused
        rows.view(torch.uint8)[slots[~used]] = unused
        return rows

    q = normal(len(lengths) * layer.tokens, layer.heads, layer.dim)
    indptr = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    lists, scale = (indptr, slots[used].int()), layer.dim**-0.5
    if layer.mla:
        columns = *latent_and_rope(q, layer.v_dim), *latent_and_rope(cache(layer.dim), layer.v_dim)
        call = DenseCall(*columns, *lists, scale)
    else:
        call = DenseCall(q, None, cache(layer.dim), cache(layer.v_dim), *lists, scale)
    sinks = normal(layer.heads, dtype=kind.sinks_dtype) + 2 if kind.sinks_dtype else None
    if kind.live_scales:
        k_scale, v_scale = (torch.tensor(x, dtype=torch.float32, device=device) for x in (0.7, 1.3))
        call = replace(call, live_scales=(k_scale, v_scale))
    call = replace(call, tokens=layer.tokens, window=layer.masked_window)
    return replace(call, sinks=sinks, cap=LOGIT_CAP if kind.capped else None)


def joined(latent: Tensor, rope: Tensor) -> Tensor:
    """The whole rows of which `random_call` gave these two views."""
    return latent.as_strided((*latent.shape[:2], latent.shape[2] + rope.shape[2]), latent.stride())


def with_caches(call: DenseCall, copy: Callable[[Tensor], Tensor]) -> DenseCall:
    """The same call on copies of its caches. MLA's two views stay views of one."""
    if call.q_rope is None:
        return replace(call, first=copy(call.first), second=copy(call.second))
    first, second = latent_and_rope(copy(joined(call.first, call.second)), call.first.shape[2])
    return replace(call, first=first, second=second)


def moved(call: DenseCall, device: torch.device) -> DenseCall:
    small = ("q", "q_rope", "indptr", "indices", "sinks")
    copies = {name: t.to(device) for name in small if (t := getattr(call, name)) is not None}
    if call.live_scales:
        copies["live_scales"] = tuple(scale.to(device) for scale in call.live_scales)
    return replace(with_caches(call, lambda cache: cache.to(device)), **copies)
