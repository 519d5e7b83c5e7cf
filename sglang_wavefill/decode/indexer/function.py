"""`indexer_logits`, the public function."""

import torch
from torch import Tensor

from ...kernels.indexer.call import IndexerCall
from ...kernels.indexer.launch import launch_indexer
from ...planner.indexer import KEY_BLOCKS, WARP_COUNTS, Indexer
from ...planner.indexer_plan import plan_indexer
from ...planner.pins import Pins
from ..compile_cache import discard_damaged_entries
from ..expect import expect_gpu, expect_tensor
from .arguments import validate_indexer
from .launches import launch_of


def indexer_logits(
    q: Tensor,
    pages: Tensor,
    weights: Tensor,
    lengths: Tensor,
    page_table: Tensor,
    *,
    key_block: int | None = None,
    warps: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """FP8 paged MQA logits: a key's scale times the sum over heads of `weight * relu(q · key)`.

    Args:
        q: e4m3 `[rows, heads, 128]`, with 1 to 64 heads.
        pages: uint8 `[pages, 8448]`. Each holds 64 keys of 128 e4m3 values, then 64 float32 scales.
        weights: float32 `[rows, heads]`.
        lengths: int32 `[rows]`, each row's count of keys.
        page_table: int32 `[batch, width]`. The keys of a page outside the pool, such as -1, score
            minus infinity. If `rows` is a multiple of `batch`, so many draft tokens in a row share
            each request's pages.
        key_block: Keys that a CTA takes at a time: 64, 128 or 256. `None` lets the planner choose.
        warps: Of a CTA: 4, 8 or 16, and at most one for 16 keys.
        out: Where to put the result, float32 `[rows, columns]`. It may have any number of columns.

    Returns:
        float32 `[rows, 64 * width]`. Columns past a row's length are not written.

    Raises:
        ValueError: An argument has the wrong shape, dtype or device. The message names it.
    """
    call = IndexerCall(q, pages, weights, lengths, page_table)
    validate_indexer(call)
    for name, value, allowed in (
        ("key_block", key_block, KEY_BLOCKS),
        ("warps", warps, WARP_COUNTS),
    ):
        if value is not None and not (isinstance(value, int) and value in allowed):
            raise ValueError(f"{name} must be None or one of {allowed}, not {value!r}")
    gpu = expect_gpu(q)
    if out is None:
        out = weights.new_empty(len(q), call.most_keys)
    expect_tensor("out", out, (torch.float32,), (len(q), "columns"), q.device)
    if out.numel() == 0 or page_table.numel() == 0:
        return out
    if len(out) > 1 and out.stride(0) < out.shape[1]:
        raise ValueError("out has rows that overlap")

    pins = Pins(key_block=key_block, indexer_warps=warps)
    plan = plan_indexer(gpu, Indexer(q.shape[1], call.tokens), len(page_table), pins)
    discard_damaged_entries()
    with torch.cuda.device(q.device if q.is_cuda else -1):
        launch_indexer(call, out, launch_of(plan))
    return out
