"""The indexer's logits in float64, written to be obviously right."""

import math

import torch
from torch import Tensor

from .call import DIM, PAGE_BYTES, PAGE_KEYS, SCALES_AT, IndexerCall


def indexer_reference(call: IndexerCall) -> Tensor:
    """Columns past a row's length are NaN."""
    out = call.weights.new_full((len(call.q), call.most_keys), math.nan, dtype=torch.float64)
    for row, length in enumerate(call.lengths.clamp(0, call.most_keys).tolist()):
        listed = call.page_table[row // call.tokens, : math.ceil(length / PAGE_KEYS.value)].long()
        exists = (listed >= 0) & (listed < len(call.pages))
        pages = call.pages[listed.where(exists, 0)]
        keys = pages[:, : SCALES_AT.value].view(torch.float8_e4m3fn).double().view(-1, DIM.value)
        scales = pages[:, SCALES_AT.value : PAGE_BYTES].view(torch.float32).double().flatten()
        logits = (keys @ call.q[row].double().T).relu() @ call.weights[row].double() * scales
        logits[~exists.repeat_interleave(PAGE_KEYS.value)] = -math.inf
        out[row, :length] = logits[:length]
    return out
