"""The balanced schedule, as the indexer needs it: all blocks of keys end to end, in equal parts.

A logit belongs to one key, so nothing is merged and a part need know only where it starts. Each CTA
finds that for itself, which leaves the kernel without a table or any other state to share.
"""

import triton
import triton.language as tl

# Requests that a CTA looks at together. A warp needs no barrier for the fewer.
LANES = (32, 256)


@triton.jit
def longest_row(
    lengths: tl.tensor, request: tl.tensor, exists: tl.tensor, columns: tl.tensor,
    TOKENS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    longest = tl.load(lengths + request * TOKENS, exists, 0)
    for token in tl.static_range(1, TOKENS):
        longest = tl.maximum(longest, tl.load(lengths + request * TOKENS + token, exists, 0))
    return tl.minimum(tl.maximum(longest, 0), columns)


@triton.jit
def find_part(
    part: tl.tensor, parts: tl.tensor, lengths: tl.tensor, batch: tl.tensor, columns: tl.tensor,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Its first request, its first block within that, and its count of blocks."""
    total = 0
    for first in range(0, batch, LANES):
        total += tl.sum(_blocks(lengths, first, batch, columns, TOKENS, BLOCK, LANES), 0)
    each = total.to(tl.uint32) // parts.to(tl.uint32)
    each, longer = each.to(tl.int32), total - each.to(tl.int32) * parts
    begin, count = part * each + tl.minimum(part, longer), each + (part < longer)

    request, block, passed = 0, begin, 0
    for first in range(0, tl.where(count > 0, batch, 0), LANES):
        blocks = _blocks(lengths, first, batch, columns, TOKENS, BLOCK, LANES)
        behind = passed + tl.cumsum(blocks, 0) <= begin
        request += tl.sum(behind.to(tl.int32), 0)
        block -= tl.sum(tl.where(behind, blocks, 0), 0)
        if first + LANES < batch:
            passed += tl.sum(blocks, 0)
    return request, block, count


@triton.jit
def _blocks(
    lengths: tl.tensor, first: tl.tensor, batch: tl.tensor, columns: tl.tensor,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    request = first + tl.arange(0, LANES)
    return (longest_row(lengths, request, request < batch, columns, TOKENS) + BLOCK - 1) // BLOCK
