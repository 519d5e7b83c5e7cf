"""The indexer in portable Triton, for the interpreter, with the Gluon kernel's schedule."""

import triton
import triton.language as tl

from sglang_wavefill.ops.common.triton_utils import (
    INTERPRETED,
    row_starts,
    wait_for_previous_kernel,
    widen_e4m3,
)
from sglang_wavefill.ops.indexer.params import DIM, PAGE_KEYS, SCALES_AT

from .scheduler import UNSPECIALISED, find_partition, locate


@triton.jit(do_not_specialize=UNSPECIALISED)
def score_portable(
    q: tl.tuple, weights: tl.tensor, stride_weights: tl.tensor, lengths: tl.tensor,
    page_table: tl.tensor, stride_table: tl.tensor,
    pages: tl.tensor, stride_page: tl.tensor, page_count: tl.tensor,
    out: tl.tensor, stride_out: tl.tensor, batch: tl.tensor, columns: tl.tensor,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, BLOCK_H: tl.constexpr, AT_ONCE: tl.constexpr,
    BLOCK: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Write one partition's logits. The grid is (groups of `AT_ONCE` tokens, partitions)."""
    first_token = tl.program_id(0) * AT_ONCE
    head, dims = tl.arange(0, BLOCK_H), tl.arange(0, DIM)[None, :]
    wait_for_previous_kernel()

    ends, begin, end = find_partition(lengths, tl.arange(0, LANES), batch, columns, TOKENS, BLOCK)
    for position in range(begin, end, BLOCK):
        request, start, stop = locate(ends, position, BLOCK)
        key = position - start + tl.arange(0, BLOCK)
        listed = page_table + request.to(tl.int64) * stride_table + key // PAGE_KEYS
        page = tl.load(listed, key < stop - start, -1)
        live = (page >= 0) & (page < page_count)
        at, slot = pages + page.to(tl.int64) * stride_page, key % PAGE_KEYS
        keys = _as_operand(tl.load((at + slot * DIM)[:, None] + dims, live[:, None], 0))
        scale = tl.load((at + SCALES_AT).to(tl.pointer_type(tl.float32)) + slot, live, 0.0)
        for token in range(first_token, tl.minimum(first_token + AT_ONCE, TOKENS)):
            row = (request * TOKENS + token).to(tl.int64)
            query = tl.load(row_starts(q, row, head)[:, None] + dims, (head < HEADS)[:, None], 0)
            gains = tl.load(weights + row * stride_weights + head, head < HEADS, 0.0)[None, :]
            dots = tl.dot(keys, tl.trans(_as_operand(query)))
            logits = tl.where(live, tl.sum(tl.maximum(dots, 0.0) * gains, 1) * scale, -float("inf"))
            length = tl.minimum(tl.load(lengths + row), columns)
            tl.store(out + row * stride_out + key, logits, key < length)


@triton.jit
def _as_operand(values: tl.tensor) -> tl.tensor:
    """Return e4m3 bytes as FP8, or as float32 in the interpreter, which has no exact FP8."""
    return widen_e4m3(values) if INTERPRETED else values.to(tl.float8e4nv, bitcast=True)
