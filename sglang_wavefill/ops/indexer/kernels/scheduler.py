"""The balanced schedule, as the indexer needs it: all requests' keys on one line, in equal parts.

Each request starts on a whole block, so the line is described by where each one ends. A warp holds
those ends in its registers and works them out for itself. A logit belongs to one key, so nothing is
merged either, which leaves the kernel without a table, scratch or any other state to share.
"""

import triton
import triton.language as tl

# The requests that a launch takes. The fewer cost a thread one register.
LANES = (32, 256)
FAR = tl.constexpr(2**31 - 1)
UNSPECIALISED = ["weights", "stride_weights", "lengths", "page_table", "stride_table", "page_count"]
UNSPECIALISED += ["out", "stride_out", "batch", "columns"]


@triton.jit
def lay_out(
    lengths: tl.tensor, request: tl.tensor, batch: tl.tensor, columns: tl.tensor,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Where each request ends on the line, and where this CTA's part begins and ends."""
    keys = 0
    for token in tl.static_range(TOKENS):
        keys = tl.maximum(keys, tl.load(lengths + request * TOKENS + token, request < batch, 0))
    keys = tl.minimum(keys, columns)
    room = round_up(keys, BLOCK)
    blocks = tl.sum(room, 0).to(tl.uint32) // BLOCK
    part, parts = tl.program_id(1), tl.num_programs(1)
    each = (blocks // parts.to(tl.uint32)).to(tl.int32)
    longer = blocks.to(tl.int32) - each * parts
    begin = (part * each + tl.minimum(part, longer)) * BLOCK
    return tl.cumsum(room, 0) - room + keys, begin, begin + (each + (part < longer)) * BLOCK


@triton.jit
def locate(ends: tl.tensor, position: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The request whose block starts at `position`, and where its keys start and stop."""
    behind = ends <= position
    start = round_up(tl.max(tl.where(behind, ends, 0), 0), BLOCK)
    return tl.sum(behind.to(tl.int32), 0), start, tl.min(tl.where(behind, FAR, ends), 0)


@triton.jit
def round_up(keys: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return (keys + BLOCK - 1) & -BLOCK
