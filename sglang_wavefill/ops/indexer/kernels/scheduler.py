"""The indexer's balanced schedule: all requests' keys on one line, split into equal partitions.

Each request starts on a whole block, so the line is described by where each one ends. A warp holds
those ends in its registers and works them out for itself. A logit belongs to one key, so nothing is
merged either, which leaves the kernel without a stored schedule, scratch or other state to share.
"""

import triton
import triton.language as tl

# A launch takes up to one of these counts of requests. The smaller costs a thread one register.
LANES = (32, 256)
INT32_MAX = tl.constexpr(2**31 - 1)
UNSPECIALISED = ["weights", "stride_weights", "lengths", "page_table", "stride_table", "page_count"]
UNSPECIALISED += ["out", "stride_out", "batch", "columns"]


@triton.jit
def find_partition(
    lengths: tl.tensor, request: tl.tensor, batch: tl.tensor, columns: tl.tensor,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return where each request ends, and where this CTA's partition begins and ends, in keys."""
    keys = 0
    for token in tl.static_range(TOKENS):
        keys = tl.maximum(keys, tl.load(lengths + request * TOKENS + token, request < batch, 0))
    keys = tl.minimum(keys, columns)
    padded = round_up(keys, BLOCK)
    blocks = tl.sum(padded, 0).to(tl.uint32) // BLOCK
    partition, partitions = tl.program_id(1), tl.num_programs(1)
    each = (blocks // partitions.to(tl.uint32)).to(tl.int32)
    longer = blocks.to(tl.int32) - each * partitions
    begin = (partition * each + tl.minimum(partition, longer)) * BLOCK
    return (
        tl.cumsum(padded, 0) - padded + keys,
        begin,
        begin + (each + (partition < longer)) * BLOCK,
    )


@triton.jit
def locate(ends: tl.tensor, position: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the request whose block starts at `position`, and where its keys start and stop."""
    behind = ends <= position
    start = round_up(tl.max(tl.where(behind, ends, 0), 0), BLOCK)
    return tl.sum(behind.to(tl.int32), 0), start, tl.min(tl.where(behind, INT32_MAX, ends), 0)


@triton.jit
def round_up(keys: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return (keys + BLOCK - 1) & -BLOCK
