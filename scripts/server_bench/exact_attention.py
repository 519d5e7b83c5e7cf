"""DSA's attention in float64, in place of SGLang's two decode kernels.

Prefill is not captured in a graph, so it keeps its kernel and stays the same in every arm.
"""

from typing import Any

import torch
from torch import Tensor


def on_fp8_rows(stock: Any, backend: Any, **operands: Any) -> Tensor:
    if not torch.cuda.is_current_stream_capturing():
        return stock(backend, **operands)
    slots = operands["page_table_1"]
    return _attend(operands["q_all"], slots, slots >= 0, operands)[:, None]


def on_bf16_rows(stock: Any, backend: Any, **operands: Any) -> Tensor:
    if not torch.cuda.is_current_stream_capturing():
        return stock(backend, **operands)
    slots = operands["page_table"]
    live = torch.arange(slots.shape[1], device=slots.device) < operands["cache_seqlens"][:, None]
    q = torch.cat([operands["q_nope"], operands["q_rope"]], 2)
    return _attend(q, slots, live, operands)


def _attend(q: Tensor, slots: Tensor, live: Tensor, operands: dict[str, Any]) -> Tensor:
    from sglang_wavefill.ops.sparse.dsa_layout import read_tokens

    print("shim: exact layer", flush=True)
    rows = operands["kv_cache"].flatten(1).view(torch.uint8)
    keys = read_tokens(rows, 1, (slots * live).flatten()).unflatten(0, slots.shape)
    keys.masked_fill_(~live[..., None], 0)
    q = q.view(len(slots), -1, keys.shape[2])
    scores = (q.double() @ keys.mT * operands["sm_scale"]).masked_fill(~live[:, None], -1e30)
    return (scores.softmax(2) @ keys[..., : operands["v_head_dim"]]).to(q.dtype)


EXACT = {"_forward_flashmla_kv": on_fp8_rows, "_forward_fa3": on_bf16_rows}
