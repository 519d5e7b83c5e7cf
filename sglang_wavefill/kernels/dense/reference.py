"""Dense decode in float64, written to be obviously right."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .call import DenseCall


def dense_decode_reference(call: DenseCall) -> Tensor:
    out = call.q.new_zeros(call.out_shape, dtype=torch.float64)
    k_live, v_live = map(float, call.live_scales or (1, 1))
    scale, v_scale = call.scale * k_live, call.v_scale * v_live
    for row, slots in enumerate(_seen_by_each_token(call)):
        slots = slots[(slots >= 0) & (slots < len(call.first))]
        if len(slots) == 0:
            continue
        q, keys = call.q[row].double(), _rows(call.first, slots)
        if call.q_rope is not None:
            q = torch.cat([q, call.q_rope[row].double()], -1)
            keys = torch.cat([keys, _rows(call.second, slots)], -1)
        logits = torch.einsum("hgd,thd->hgt", q.unflatten(0, (keys.shape[1], -1)), keys) * scale
        if call.cap is not None:
            logits = call.cap * torch.tanh(logits / call.cap)
        if call.sinks is not None:
            logits = torch.cat([logits, call.sinks.double().view(*logits.shape[:2], 1)], -1)
        weights = logits.softmax(-1)[..., : len(slots)]
        values = _rows(call.values, slots) * v_scale
        out[row] = torch.einsum("hgt,thd->hgd", weights, values).flatten(0, 1)
    return out


def _seen_by_each_token(call: DenseCall) -> Iterator[Tensor]:
    for start, stop in itertools.pairwise(call.indptr.tolist()):
        listed = call.indices[start:stop].long()
        for later_tokens in reversed(range(call.tokens)):
            yield listed[: max(len(listed) - later_tokens, 0)][-call.window :]


def _rows(cache: Tensor, slots: Tensor) -> Tensor:
    """As integers, because torch cannot index every FP8 dtype."""
    bits = cache.view(torch.int8 if cache.element_size() == 1 else torch.int16)
    return bits[slots].view(cache.dtype).double()
