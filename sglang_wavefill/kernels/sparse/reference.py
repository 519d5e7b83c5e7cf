"""Sparse decode in float64, written to be obviously right."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .cache import SparseCache
from .v4_layout import DIM


def sparse_decode_reference(
    q: Tensor, caches: Sequence[SparseCache], *, sm_scale: float, sinks: Tensor | None = None
) -> Tensor:
    out = torch.zeros(*q.shape[:2], DIM.value, dtype=torch.float64, device=q.device)
    for request in range(len(q)):
        keys = torch.cat([_keys_of(cache, request) for cache in caches])
        logits = q[request].double() @ keys.T * sm_scale
        if sinks is not None:  # A sink is one more key, whose value is zero.
            logits = torch.cat([logits, sinks.double()[:, None]], dim=1)
        out[request] = logits.softmax(dim=1)[:, : len(keys)] @ keys[:, : DIM.value]
    return out


def _keys_of(cache: SparseCache, request: int) -> Tensor:
    slots = cache.indices[request, : max(int(cache.lengths[request]), 0)]
    return cache.read(slots[(slots >= 0) & (slots < cache.slots)])
