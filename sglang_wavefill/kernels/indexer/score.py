"""The kernel: a key's scale times the sum over heads of weight x ReLU(q · key).

Keys lie on the MMA's long axis, so the sum over heads stays within four threads. Both operands stay
in FP8, for sm90's `wgmma` and sm120's `mma.sync`.
"""

import triton
import triton.language as tl

from ..primitives import INTERPRETED, row_starts, wait_for_previous_kernel, widen_e4m3
from .call import DIM, PAGE_KEYS, SCALES_AT
from .schedule import find_part, longest_row

UNSPECIALISED = ["weights", "stride_weights", "lengths", "page_table", "stride_table", "page_count"]
UNSPECIALISED += ["out", "stride_out", "batch", "columns"]


@triton.jit(do_not_specialize=UNSPECIALISED)
def score_keys(
    q: tl.tuple, weights: tl.tensor, stride_weights: tl.tensor, lengths: tl.tensor,
    page_table: tl.tensor, stride_table: tl.tensor,
    pages: tl.tensor, stride_page: tl.tensor, page_count: tl.tensor,
    out: tl.tensor, stride_out: tl.tensor, batch: tl.tensor, columns: tl.tensor,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, BLOCK_H: tl.constexpr, AT_ONCE: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (groups of `AT_ONCE` tokens, parts)."""
    first_token = tl.program_id(0) * AT_ONCE
    head, dims = tl.arange(0, BLOCK_H), tl.arange(0, DIM)[None, :]
    wait_for_previous_kernel()

    request, block, left = find_part(
        tl.program_id(1), tl.num_programs(1), lengths, batch, columns, TOKENS, BLOCK, LANES
    )
    while left > 0:
        start = block * BLOCK
        stop = tl.minimum(
            longest_row(lengths, request, left > 0, columns, TOKENS), start + left * BLOCK
        )
        queries, gains, results, ends = (), (), (), ()
        for i in tl.static_range(AT_ONCE):
            # A last group that is short of tokens repeats its final one.
            row = (request * TOKENS + tl.minimum(first_token + i, TOKENS - 1)).to(tl.int64)
            rows = row_starts(q, row, head)[:, None] + dims
            queries += (tl.trans(_as_operand(tl.load(rows, (head < HEADS)[:, None], 0))),)
            gains += (tl.load(weights + row * stride_weights + head, head < HEADS, 0.0)[None, :],)
            results += (out + row * stride_out,)
            ends += (tl.minimum(tl.load(lengths + row), stop),)
        listed = page_table + request.to(tl.int64) * stride_table
        for first in tl.range(start, stop, BLOCK, num_stages=STAGES):
            key = first + tl.arange(0, BLOCK)
            page, slot = (
                tl.load(listed + key // PAGE_KEYS, key < stop, -1),
                tl.arange(0, BLOCK) % PAGE_KEYS,
            )
            live = page.to(tl.uint32) < page_count.to(tl.uint32)  # -1 is too large for any pool.
            at = pages + page.to(tl.int64) * stride_page
            keys = _as_operand(tl.load((at + slot * DIM)[:, None] + dims, live[:, None], 0))
            scale = tl.load((at + SCALES_AT).to(tl.pointer_type(tl.float32)) + slot, live, 0.0)
            for i in tl.static_range(AT_ONCE):
                logits = tl.sum(tl.maximum(tl.dot(keys, queries[i]), 0.0) * gains[i], 1) * scale
                tl.store(results[i] + key, tl.where(live, logits, -float("inf")), key < ends[i])
        left -= tl.cdiv(stop - start, BLOCK)
        request, block = request + 1, 0


@triton.jit
def _as_operand(values: tl.tensor) -> tl.tensor:
    """The interpreter has no exact FP8."""
    return widen_e4m3(values) if INTERPRETED else values.to(tl.float8e4nv, bitcast=True)
