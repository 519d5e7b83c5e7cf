"""Merges the segments of each split request, in a fixed order, and fills in the empty requests.

A request of n segments has n - 1 boundaries between partitions, and each boundary has a CTA for
each block of heads. They share the request's outputs, so each reads about as much whether n is 2 or
200. The grid does not grow with the batch.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .dispatch import Launcher
from .partials import NO_SEGMENT, saw_keys, unpack_statistics
from .scheduler import (
    COLUMNS,
    ENTRIES,
    FIRST_PARTITION,
    FIRST_REQUEST,
    LAST_PARTITION,
    MAX_PARTITIONS,
    list_bounds,
    scratch_row,
    statistics_index,
)
from .triton_utils import (
    EMPTY_ROW_MAX,
    LOG2E,
    launch_options,
    natural_lse,
    reciprocal_or_zero,
    round_to,
    row_starts,
    wait_for_previous_kernel,
)


@dataclass(frozen=True)
class MergeConfig:
    """How much one CTA of the merge reads. The merge is pure latency, so all is in flight at once.

    A CTA takes `radix` segments of `outputs` values, or at each further level `radix` times as many
    segments of that much fewer. It is one warp: Triton's sums across warps would cost microseconds.
    """

    outputs: int
    """Output values in a block of heads."""
    radix: int
    registers: int
    """For each thread. Left to itself ptxas takes fewer, and then serialises some of the loads."""

    @property
    def levels(self) -> int:
        return round(math.log(MAX_PARTITIONS.value, self.radix))


FINE = MergeConfig(512, 4, 72)
# For DSA and MLA from 16 heads, where FINE's many CTAs slow some batches by up to a tenth.
MEDIUM = MergeConfig(1_024, 4, 128)
# For the tall kernel's large results, which would otherwise take several waves of CTAs.
COARSE = MergeConfig(2_048, 2, 168)


def merge_launcher(
    out: Tensor, partitions: int, tokens: int = 1, config: MergeConfig = FINE, *,
    compile_only: bool = False, kernel: Any = None, **constants: Any,
) -> Launcher:  # fmt: skip
    """Return the launcher of the merge into `out`, `[batch * tokens, heads, dim]`.

    The heads of a request's `tokens` rows are merged as if they were one token's. Another
    `kernel` takes `merge_balanced`'s constants, and any others that are given.
    """
    heads, dim = out.shape[1] * tokens, out.shape[2]
    block_d = triton.next_power_of_2(dim)
    block_h = config.outputs // block_d
    return Launcher(
        kernel or merge_balanced, HEADS=heads, TOKENS=tokens, DIM=dim,
        BLOCK_H=block_h, BLOCK_D=block_d, RADIX=config.radix, LEVELS=config.levels,
        grid=(triton.cdiv(heads, block_h), partitions), num_warps=1, maxnreg=config.registers,
        **constants, **launch_options(compile_only),
    )  # fmt: skip


@triton.jit(do_not_specialize=["indptr", "sinks", "lse", "batch"])
def merge_balanced(
    schedule: tl.tensor, indptr: tl.tensor, sinks: tl.tensor, out: tl.tuple, lse: tl.tensor,
    scratch: tl.tuple, batch: tl.tensor,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, RADIX: tl.constexpr, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """Write `out`, and `lse` unless it is None, for each request that is split or empty.

    The grid is (blocks of heads, partitions). `HEADS` counts the heads of all a request's tokens.
    """
    # This kernel starts only after the attention kernel's own wait, so all before that is done.
    split = read_split(schedule, 2 * tl.num_programs(1))
    fill_empty_requests(
        schedule, indptr, sinks, out, lse, batch, HEADS, TOKENS, DIM, BLOCK_H, BLOCK_D
    )
    if tl.program_id(1) == 0:
        # This CTA waits on the next kernel's behalf, so other idle ones can leave at once.
        wait_for_previous_kernel()
    else:
        merge_share(
            sinks, out, lse, scratch, split, HEADS, TOKENS, DIM, BLOCK_H, BLOCK_D, RADIX, LEVELS
        )


class Split(NamedTuple):
    """A request's segments, and which share of their merge a CTA takes."""

    request: tl.tensor
    segments: tl.tensor
    share: tl.tensor
    first_row: tl.tensor
    """The first segment's row of scratch. Each later one's is `origin + stride * segment`."""
    origin: tl.tensor
    stride: tl.tensor
    scratch_rows: tl.tensor


@triton.jit
def read_split(schedule: tl.tensor, scratch_rows: tl.tensor) -> Split:
    """Return the request, if any, that is split at the start of this CTA's partition."""
    partition = tl.program_id(1)
    row = schedule + partition * COLUMNS
    first, last = tl.load(row + FIRST_PARTITION), tl.load(row + LAST_PARTITION)
    segments = tl.where((partition > first) & (partition <= last), last - first + 1, 0)
    rows = scratch_row(first, True), scratch_row(first, False), tl.cast(2, tl.int32), scratch_rows
    return Split(tl.load(row + FIRST_REQUEST), segments, partition - first - 1, *rows)


@triton.jit
def fill_empty_requests(
    schedule: tl.tensor, indptr: tl.tensor, sinks: tl.tensor, out: tl.tuple, lse: tl.tensor,
    batch: tl.tensor,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    head, entries = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H), tl.load(schedule + ENTRIES)
    for request in range(tl.program_id(1), batch, tl.num_programs(1)):
        start, stop = list_bounds(indptr, request, entries)
        if stop <= start:
            zeros = tl.zeros([BLOCK_H, BLOCK_D], tl.float32)
            _store(out, request, head, tl.arange(0, BLOCK_D), zeros, HEADS, TOKENS, DIM)
            if lse is not None:
                sink = _load_sinks(sinks, head, HEADS, TOKENS)
                tl.store(lse + tl.cast(request, tl.int64) * HEADS + head, sink, head < HEADS)


@triton.jit
def merge_share(
    sinks: tl.tensor, out: tl.tuple, lse: tl.tensor, scratch: tl.tuple, split: Split,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, RADIX: tl.constexpr, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge this CTA's share, at the first level that takes all the segments, if it has one."""
    for level in tl.static_range(LEVELS):
        if (
            (split.segments > (RADIX**level if level else 0))
            & (split.segments <= RADIX ** (level + 1))
            & (split.share < RADIX**level)
        ):
            _merge(
                sinks, out, lse, scratch, split,
                HEADS, TOKENS, DIM, BLOCK_H, BLOCK_D, RADIX, RADIX**level,
            )  # fmt: skip


@triton.jit
def _merge(
    sinks: tl.tensor, out: tl.tuple, lse: tl.tensor, scratch: tl.tuple, split: Split,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, RADIX: tl.constexpr, SHARES: tl.constexpr,
) -> None:  # fmt: skip
    """Merge one of `SHARES` equal shares of a block of outputs: some heads, or some of one head."""
    request, segments, share = split.request, split.segments, split.share
    first_head = tl.program_id(0) * BLOCK_H
    OUTPUTS: tl.constexpr = BLOCK_H * BLOCK_D // SHARES
    SHARE_D: tl.constexpr = OUTPUTS if OUTPUTS < BLOCK_D else BLOCK_D
    head = first_head + share * OUTPUTS // BLOCK_D + tl.arange(0, OUTPUTS // SHARE_D)
    dims = share % (BLOCK_D // SHARE_D) * SHARE_D + tl.arange(0, SHARE_D)
    segment = tl.arange(0, RADIX * SHARES)[None, :]
    rows = tl.where(segment == 0, split.first_row, split.origin + split.stride * segment)
    live = (segment < segments) & (head < HEADS)[:, None]
    sink = _load_sinks(sinks, head, HEADS, TOKENS)
    log2_sink = sink if sinks is None else tl.minimum(sink * LOG2E, -EMPTY_ROW_MAX)
    wait_for_previous_kernel()

    partial_out, statistics = scratch
    values = partial_out + (rows * HEADS + head[:, None])[:, :, None] * DIM + dims[None, None, :]
    values = tl.load(values, live[:, :, None] & (dims < DIM)[None, None, :], 0.0)
    statistics += statistics_index(rows, head[:, None], split.scratch_rows)
    segment_lse, factor = unpack_statistics(tl.load(statistics, live, NO_SEGMENT))
    row_max = tl.maximum(tl.maximum(tl.max(segment_lse, 1), log2_sink), EMPTY_ROW_MAX)
    weight = tl.exp2(segment_lse - row_max[:, None])
    merged = tl.sum(values.to(tl.float32) * (weight * factor)[:, :, None], 1)
    row_sum = tl.sum(weight, 1) + tl.exp2(log2_sink - row_max)
    merged *= reciprocal_or_zero(row_sum)[:, None]
    _store(out, request, head, dims, merged, HEADS, TOKENS, DIM)
    if lse is not None:
        has_keys = tl.max(saw_keys(segment_lse, factor).to(tl.int32), 1) != 0
        # Of the CTAs that share a head, the one with its first dimensions stores this.
        stored = tl.where(share % (BLOCK_D // SHARE_D) == 0, HEADS, 0)
        row = lse + request.to(tl.int64) * HEADS
        tl.store(row + head, natural_lse(row_max, row_sum, has_keys, sink), head < stored)


@triton.jit
def _load_sinks(
    sinks: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tensor:
    """Return each head's natural-log sink in float32, or minus infinity if there are none."""
    if sinks is None:
        return tl.full(head.shape, -float("inf"), tl.float32)
    else:
        its_head = _token_and_head(head, HEADS, TOKENS)[1]
        return tl.load(sinks + its_head, head < HEADS, 0.0).to(tl.float32)


@triton.jit
def _token_and_head(head: tl.tensor, HEADS: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    token = head // (HEADS // TOKENS) if TOKENS > 1 else 0
    return token, head - token * (HEADS // TOKENS)


@triton.jit
def _store(
    out: tl.tuple, request: tl.tensor, head: tl.tensor, dims: tl.tensor, values: tl.tensor,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    token, its_head = _token_and_head(head, HEADS, TOKENS)
    starts = row_starts(out, request * TOKENS + token, its_head)
    live = (head < HEADS)[:, None] & (dims < DIM)[None, :]
    tl.store(starts[:, None] + dims[None, :], round_to(values, out[0].dtype.element_ty), live)
