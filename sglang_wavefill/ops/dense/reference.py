"""Dense decode in float64, and seeded inputs for the start-up check, benchmark and tests."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, Literal, overload

import torch
from torch import Tensor

from sglang_wavefill.ops.common.selftest import POISON
from sglang_wavefill.planner.waves import ceil_div

from .params import DenseParams, KernelKey, latent_and_rope

# This is low enough to bend the logits of random data.
LOGIT_CAP = 2.0


@overload
def dense_decode_reference(
    params: DenseParams, *, return_lse: Literal[False] = False
) -> Tensor: ...
@overload
def dense_decode_reference(
    params: DenseParams, *, return_lse: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def dense_decode_reference(
    params: DenseParams, *, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the float64 output, and if asked the natural log-sum-exp `[rows, heads]` as well."""
    out = params.q.new_zeros(params.out_shape, dtype=torch.float64)
    lse = out.new_full(out.shape[:2], -torch.inf)
    if params.sinks is not None:
        lse[:] = params.sinks
    k_live, v_live = map(float, params.live_scales or (1, 1))
    scale, v_scale = params.scale * k_live, params.v_scale * v_live
    for row, slots in enumerate(_seen_by_each_token(params)):
        slots = slots[(slots >= 0) & (slots < len(params.k))]
        if len(slots) == 0:
            continue
        q, keys = params.q[row].double(), _rows(params.k, slots)
        if params.q_rope is not None:
            q = torch.cat([q, params.q_rope[row].double()], -1)
            keys = torch.cat([keys, _rows(params.v_or_rope, slots)], -1)
        logits = torch.einsum("hgd,thd->hgt", q.unflatten(0, (keys.shape[1], -1)), keys) * scale
        if params.cap is not None:
            logits = params.cap * torch.tanh(logits / params.cap)
        if params.sinks is not None:
            logits = torch.cat([logits, params.sinks.double().view(*logits.shape[:2], 1)], -1)
        weights = logits.softmax(-1)[..., : len(slots)]
        values = _rows(params.values, slots) * v_scale
        out[row] = torch.einsum("hgt,thd->hgd", weights, values).flatten(0, 1)
        if return_lse:
            lse[row] = logits.logsumexp(-1).flatten()
    return (out, lse) if return_lse else out


def _seen_by_each_token(params: DenseParams) -> Iterator[Tensor]:
    """Yield the slots that each query row attends to, under causality and the window."""
    for start, stop in itertools.pairwise(params.indptr.tolist()):
        listed = params.indices[start:stop].long()
        for later_tokens in reversed(range(params.tokens)):
            yield listed[: max(len(listed) - later_tokens, 0)][-params.window :]


def _rows(cache: Tensor, slots: Tensor) -> Tensor:
    """Gather cache rows as float64, through integers since torch cannot index every FP8 dtype."""
    bits = cache.view(torch.int8 if cache.element_size() == 1 else torch.int16)
    return bits[slots].view(cache.dtype).double()


def random_params(
    key: KernelKey, lengths: Sequence[int], device: torch.device | str,
    page_size: int = 1, unused: int = POISON,
) -> DenseParams:  # fmt: skip
    """Return seeded inputs for requests of these lengths, on shuffled pages.

    Other slots, page 0's too, are filled with the byte `unused`. The generator is private, so that
    an engine's own random stream does not move.
    """
    generator, spec = torch.Generator(device).manual_seed(0), key.spec

    def normal(*shape: int, dtype: torch.dtype = key.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=key.dtype).to(dtype)

    counts = torch.tensor(lengths, device=device)
    spans = (counts + page_size - 1) // page_size * page_size
    page_count = sum(ceil_div(length, page_size) for length in lengths)
    pages = 1 + torch.randperm(page_count, generator=generator, device=device)
    slots = (pages[:, None] * page_size + torch.arange(page_size, device=device)).flatten()
    ends = torch.repeat_interleave(spans.cumsum(0) - spans + counts, spans)
    used = torch.arange(len(slots), device=device) < ends

    def cache(dim: int) -> Tensor:
        rows = normal(len(slots) + page_size, spec.kv_heads, dim, dtype=key.cache_dtype)
        rows.view(torch.uint8)[:page_size] = unused
        rows.view(torch.uint8)[slots[~used]] = unused
        return rows

    q = normal(len(lengths) * spec.tokens, spec.heads, spec.dim)
    indptr = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    lists, scale = (indptr, slots[used].int()), spec.dim**-0.5
    if spec.mla:
        columns = *latent_and_rope(q, spec.v_dim), *latent_and_rope(cache(spec.dim), spec.v_dim)
        params = DenseParams(*columns, *lists, scale)
    else:
        params = DenseParams(q, None, cache(spec.dim), cache(spec.v_dim), *lists, scale)
    sinks = normal(spec.heads, dtype=key.sinks_dtype) + 2 if key.sinks_dtype else None
    if key.live_scales:
        k_scale, v_scale = (torch.tensor(x, dtype=torch.float32, device=device) for x in (0.7, 1.3))
        params = replace(params, live_scales=(k_scale, v_scale))
    window = spec.window if key.masked else spec.masked_window
    params = replace(params, tokens=spec.tokens, window=window)
    return replace(params, sinks=sinks, cap=LOGIT_CAP if key.capped else None)


def sharing_params(
    key: KernelKey, paths: Sequence[Sequence[int]], stretches: Sequence[int],
    device: torch.device | str, page_size: int = 1, unused: int = POISON,
) -> DenseParams:  # fmt: skip
    """Return seeded inputs in which each request lists the stretches that its path numbers.

    `stretches` has their lengths. There must be at least as many as there are requests.
    """
    pool = random_params(key, stretches, device, page_size, unused)
    slots, rows = pool.indices.split(list(stretches)), slice(len(paths) * key.spec.tokens)
    lengths = (sum(stretches[each] for each in path) for path in paths)
    return replace(
        pool,
        q=pool.q[rows],
        q_rope=None if pool.q_rope is None else pool.q_rope[rows],
        indptr=pool.indptr.new_tensor([0, *accumulate(lengths)]),
        indices=torch.cat([slots[each] for path in paths for each in path]),
    )


def run_arguments(params: DenseParams) -> dict[str, Any]:
    """Return the keywords with which `DenseDecoder.run` launches on these parameters."""
    mla = params.q_rope is not None
    k_scale, v_scale = params.live_scales or (1.0, 1.0)
    return {
        "q": params.q, "q_rope": params.q_rope,
        "k_cache": params.k, "rope_cache" if mla else "v_cache": params.v_or_rope,
        "sm_scale": params.scale, "logit_cap": params.cap or 0.0, "sinks": params.sinks,
        "k_scale": k_scale, "v_scale": v_scale if params.v_scale == 1 else v_scale * params.v_scale,
    }  # fmt: skip


def full_rows(latent: Tensor, rope: Tensor) -> Tensor:
    """Return the whole MLA rows of which `latent` and `rope` are adjacent views."""
    return latent.as_strided((*latent.shape[:2], latent.shape[2] + rope.shape[2]), latent.stride())


def with_caches(params: DenseParams, copy: Callable[[Tensor], Tensor]) -> DenseParams:
    """Return the parameters with copies of their caches. MLA's two views stay views of one."""
    if params.q_rope is None:
        return replace(params, k=copy(params.k), v_or_rope=copy(params.v_or_rope))
    k, v_or_rope = latent_and_rope(copy(full_rows(params.k, params.v_or_rope)), params.k.shape[2])
    return replace(params, k=k, v_or_rope=v_or_rope)


def moved(params: DenseParams, device: torch.device) -> DenseParams:
    """Return a copy of the parameters on `device`."""
    small = ("q", "q_rope", "indptr", "indices", "sinks")
    copies = {name: t.to(device) for name in small if (t := getattr(params, name)) is not None}
    if params.live_scales:
        copies["live_scales"] = tuple(scale.to(device) for scale in params.live_scales)
    return replace(with_caches(params, lambda cache: cache.to(device)), **copies)
