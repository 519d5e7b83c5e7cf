"""Launches the three small kernels that fill a step's table of shared prefixes."""

import triton
from torch import Tensor
from triton.compiler import CompiledKernel

from sglang_wavefill.ops.common.dispatch import Binder, Launcher, bind_uncached
from sglang_wavefill.ops.common.triton_utils import INTERPRETED, launch_options

from .plan import MAX_BATCH, MAX_LEVELS, SharingPlan
from .scheduler import schedule_items
from .search import compare_neighbours, rank_lists
from .table import table_size

KERNEL_NAMES = ("rank_lists", "compare_neighbours", "schedule_items", "merge_shared")


def launch_search(
    indptr: Tensor, indices: Tensor, table: Tensor, counters: Tensor, plan: SharingPlan,
    tokens: int, radix: int, *, compile_only: bool = False, binder: Binder = bind_uncached,
) -> tuple[CompiledKernel, ...]:  # fmt: skip
    """Fill `table`, which must already begin with the step's ordinary schedule.

    `radix` is the merge's. The int64 `counters` gain the keys listed, and the reads of them saved.
    """
    batch, entries = len(indptr) - 1, len(indices)
    if len(table) < table_size(batch):
        raise ValueError("the table is too small for a step that may share prefixes")
    rank, compare, schedule = binder(_bind, batch, tokens, radix, compile_only)
    lists = indptr, indices, table, batch, entries, plan.min_stretch
    return rank(*lists), compare(*lists), schedule(
        indptr, table, counters, batch, entries, plan.members, plan.scratch_rows, plan.min_stretch,
        plan.partitions, plan.min_keys, plan.change_keys, (batch * (MAX_LEVELS + 1)).bit_length(),
        plan.tall_cost, plan.reread_cost, plan.fixed_cost,
    )  # fmt: skip


def _bind(batch: int, tokens: int, radix: int, compile_only: bool) -> tuple[Launcher, ...]:
    # A GPU gets one binary for every batch. The interpreter's time grows with the block.
    block = triton.next_power_of_2(batch) if INTERPRETED else MAX_BATCH
    options = {"BLOCK": block, "num_warps": 8, **launch_options(compile_only)}
    return (
        Launcher(rank_lists, TOKENS=tokens, grid=(batch,), **options),
        Launcher(compare_neighbours, TOKENS=tokens, grid=(batch,), **options),
        Launcher(schedule_items, RADIX=radix, grid=(1,), **options),
    )
