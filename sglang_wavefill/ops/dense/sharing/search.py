"""Finds how many keys each request has in common with its neighbour in sorted order.

The order is only a guess, from a few samples of each pair of lists. It is right for the lists of a
prefix cache. The depths are then counted key by key, so a wrong guess can cost only some sharing.
"""

import triton
import triton.language as tl

from sglang_wavefill.ops.common.scheduler import list_bounds
from sglang_wavefill.ops.common.triton_utils import wait_for_previous_kernel

from .table import DEPTHS, MAX_BATCH, ORDER, RANKS

UNSPECIALISED = ["indptr", "indices", "batch", "entries", "min_stretch"]
NO_SLOT = tl.constexpr(-(1 << 31))
COMPARED_AT_ONCE = tl.constexpr(8_192)


@triton.jit
def _shareable(
    indptr: tl.tensor, request: tl.tensor, entries: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return where a list starts, and its length without the step's own tokens.

    Those stay in the request's own stretch, so that no shared one needs a causal mask.
    """
    start, stop = list_bounds(indptr, request, entries)
    return start, tl.maximum(stop - start - TOKENS, 0)


@triton.jit(do_not_specialize=UNSPECIALISED)
def rank_lists(
    indptr: tl.tensor, indices: tl.tensor, table: tl.tensor, batch: tl.tensor, entries: tl.tensor,
    min_stretch: tl.tensor, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Count the lists that sort before each request's. The grid is the requests."""
    request, others = tl.program_id(0), tl.arange(0, BLOCK)
    wait_for_previous_kernel()
    own = _shareable(indptr, request, entries, TOKENS)
    theirs = _shareable(indptr, tl.minimum(others, batch - 1), entries, TOKENS)

    # Lists that differ this early share too little to count, so one sample orders them.
    probed = _slot_at(indices, own, min_stretch - 1)
    related = (_slot_at(indices, theirs, min_stretch - 1) == probed) & (probed != NO_SLOT)
    related &= (others != request) & (others < batch)
    low = tl.where(related, min_stretch, min_stretch - 1)
    high = tl.where(related, tl.minimum(own[1], theirs[1]), low)
    span = tl.max(high - low, 0)
    while span > 0:
        middle = low + (high - low) // 2
        alike = _slot_at(indices, own, middle) == _slot_at(indices, theirs, middle)
        low = tl.where(alike & (low < high), middle + 1, low)
        high, span = tl.where(alike, high, middle), span // 2

    own_slot, their_slot = _slot_at(indices, own, low), _slot_at(indices, theirs, low)
    before = (their_slot < own_slot) & (others < batch)
    tl.store(table + RANKS + request, tl.sum(before.to(tl.int32), 0))


@triton.jit
def _slot_at(indices: tl.tensor, listed: tl.tuple, depth: tl.tensor) -> tl.tensor:
    start, length = listed
    return tl.load(indices + start + depth, depth < length, NO_SLOT)


@triton.jit(do_not_specialize=UNSPECIALISED)
def compare_neighbours(
    indptr: tl.tensor, indices: tl.tensor, table: tl.tensor, batch: tl.tensor, entries: tl.tensor,
    min_stretch: tl.tensor, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Put each request in its position, and count its depth. The grid is the requests."""
    request, others = tl.program_id(0), tl.arange(0, BLOCK)
    wait_for_previous_kernel()
    # The request's number breaks ties, so the order is a permutation whatever the ranks are.
    sort_keys = tl.load(table + RANKS + others, others < batch, MAX_BATCH) * MAX_BATCH + others
    earlier = sort_keys < tl.load(table + RANKS + request) * MAX_BATCH + request
    position = tl.sum(earlier.to(tl.int32), 0)
    neighbour = tl.max(tl.where(earlier, sort_keys, 0), 0) % MAX_BATCH

    own = _shareable(indptr, request, entries, TOKENS)
    theirs = _shareable(indptr, neighbour, entries, TOKENS)
    related = _slot_at(indices, own, min_stretch - 1) == _slot_at(indices, theirs, min_stretch - 1)
    depth, checked = tl.where(related & (position > 0), tl.minimum(own[1], theirs[1]), 0), 0
    while checked < depth:
        keys = checked + tl.arange(0, COMPARED_AT_ONCE)
        differs = _slot_at(indices, own, keys) != _slot_at(indices, theirs, keys)
        depth = tl.min(tl.where(differs, tl.minimum(keys, depth), depth), 0)
        checked += COMPARED_AT_ONCE
    tl.store(table + ORDER + position, request)
    tl.store(table + DEPTHS + position, depth)
