"""The merge for a launch whose steps may share prefixes: by the table, or else as usual."""

import triton
import triton.language as tl

from sglang_wavefill.ops.common.merge import Split, fill_empty_requests, merge_share, read_split
from sglang_wavefill.ops.common.triton_utils import wait_for_previous_kernel

from .table import IS_SHARED, JOB_COUNT, JOBS


@triton.jit(do_not_specialize=["indptr", "sinks", "lse", "batch", "partitions"])
def merge_shared(
    schedule: tl.tensor, indptr: tl.tensor, sinks: tl.tensor, out: tl.tuple, lse: tl.tensor,
    scratch: tl.tuple, batch: tl.tensor, partitions: tl.tensor,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, RADIX: tl.constexpr, LEVELS: tl.constexpr,
    SCRATCH_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Do as `merge_balanced`. The grid's second axis is at least the ordinary `partitions`."""
    program, programs = tl.program_id(1), tl.num_programs(1)
    # The tall kernel leaves no room to start early, so no load here waits for another.
    shared, shared_jobs = tl.load(schedule + IS_SHARED) != 0, tl.load(schedule + JOB_COUNT)
    upcoming = _read_job(schedule, program, SCRATCH_ROWS)
    usual = read_split(schedule, tl.cast(SCRATCH_ROWS, tl.int32))
    fill_empty_requests(
        schedule, indptr, sinks, out, lse, batch, HEADS, TOKENS, DIM, BLOCK_H, BLOCK_D
    )
    jobs = tl.where(shared, shared_jobs, partitions)
    # Hoisted out of this loop, every level's addresses would spill.
    for job in tl.range(program, jobs, programs, disable_licm=True):
        split = usual
        if shared:
            split, upcoming = upcoming, _read_job(schedule, job + programs, SCRATCH_ROWS)
        merge_share(
            sinks, out, lse, scratch, split, HEADS, TOKENS, DIM, BLOCK_H, BLOCK_D, RADIX, LEVELS
        )
    if program == 0:
        wait_for_previous_kernel()


@triton.jit
def _read_job(table: tl.tensor, job: tl.tensor, SCRATCH_ROWS: tl.constexpr) -> Split:
    """Return a job, which past the step's last is garbage."""
    words = table + JOBS + 2 * tl.minimum(job, SCRATCH_ROWS - 1)
    owner, rows = tl.load(words), tl.load(words + 1)
    places = rows & 0xFFFF, rows & 0xFFFF, tl.cast(1, tl.int32), tl.cast(SCRATCH_ROWS, tl.int32)
    return Split(owner & 0xFFFF, rows >> 16, owner >> 16, *places)
