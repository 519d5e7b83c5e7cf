"""Dense decode in float64, and seeded inputs for the start-up check, benchmark and tests."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from sglang_wavefill.ops.common.selftest import POISON
from sglang_wavefill.planner.waves import ceil_div

from .params import DenseParams, KernelKey, latent_and_rope


def dense_decode_reference(call: DenseParams) -> Tensor:
    out = call.q.new_zeros(call.out_shape, dtype=torch.float64)
    k_live, v_live = map(float, call.live_scales or (1, 1))
    scale, v_scale = call.scale * k_live, call.v_scale * v_live
    for row, slots in enumerate(_seen_by_each_token(call)):
        slots = slots[(slots >= 0) & (slots < len(call.k))]
        if len(slots) == 0:
            continue
        q, keys = call.q[row].double(), _rows(call.k, slots)
        if call.q_rope is not None:
            q = torch.cat([q, call.q_rope[row].double()], -1)
            keys = torch.cat([keys, _rows(call.v_or_rope, slots)], -1)
        logits = torch.einsum("hgd,thd->hgt", q.unflatten(0, (keys.shape[1], -1)), keys) * scale
        if call.cap is not None:
            logits = call.cap * torch.tanh(logits / call.cap)
        if call.sinks is not None:
            logits = torch.cat([logits, call.sinks.double().view(*logits.shape[:2], 1)], -1)
        weights = logits.softmax(-1)[..., : len(slots)]
        values = _rows(call.values, slots) * v_scale
        out[row] = torch.einsum("hgt,thd->hgd", weights, values).flatten(0, 1)
    return out


def _seen_by_each_token(call: DenseParams) -> Iterator[Tensor]:
    for start, stop in itertools.pairwise(call.indptr.tolist()):
        listed = call.indices[start:stop].long()
        for later_tokens in reversed(range(call.tokens)):
            yield listed[: max(len(listed) - later_tokens, 0)][-call.window :]


def _rows(cache: Tensor, slots: Tensor) -> Tensor:
    """As integers, because torch cannot index every FP8 dtype."""
    bits = cache.view(torch.int8 if cache.element_size() == 1 else torch.int16)
    return bits[slots].view(cache.dtype).double()


# Low enough to bend the logits of random data.
LOGIT_CAP = 2.0


def random_call(
    kind: KernelKey, lengths: Sequence[int], device: torch.device | str,
    page_size: int = 1, unused: int = POISON,
) -> DenseParams:  # fmt: skip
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
        call = DenseParams(*columns, *lists, scale)
    else:
        call = DenseParams(q, None, cache(layer.dim), cache(layer.v_dim), *lists, scale)
    sinks = normal(layer.heads, dtype=kind.sinks_dtype) + 2 if kind.sinks_dtype else None
    if kind.live_scales:
        k_scale, v_scale = (torch.tensor(x, dtype=torch.float32, device=device) for x in (0.7, 1.3))
        call = replace(call, live_scales=(k_scale, v_scale))
    call = replace(call, tokens=layer.tokens, window=layer.masked_window)
    return replace(call, sinks=sinks, cap=LOGIT_CAP if kind.capped else None)


def joined(latent: Tensor, rope: Tensor) -> Tensor:
    """The whole rows of which `random_call` gave these two views."""
    return latent.as_strided((*latent.shape[:2], latent.shape[2] + rope.shape[2]), latent.stride())


def with_caches(call: DenseParams, copy: Callable[[Tensor], Tensor]) -> DenseParams:
    """The same call on copies of its caches. MLA's two views stay views of one."""
    if call.q_rope is None:
        return replace(call, k=copy(call.k), v_or_rope=copy(call.v_or_rope))
    k, v_or_rope = latent_and_rope(copy(joined(call.k, call.v_or_rope)), call.k.shape[2])
    return replace(call, k=k, v_or_rope=v_or_rope)


def moved(call: DenseParams, device: torch.device) -> DenseParams:
    small = ("q", "q_rope", "indptr", "indices", "sinks")
    copies = {name: t.to(device) for name in small if (t := getattr(call, name)) is not None}
    if call.live_scales:
        copies["live_scales"] = tuple(scale.to(device) for scale in call.live_scales)
    return replace(with_caches(call, lambda cache: cache.to(device)), **copies)
