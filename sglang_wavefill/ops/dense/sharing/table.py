"""The table that describes a step's shared prefixes. It follows the ordinary schedule in memory.

The requests are put in an order in which those with a common prefix are neighbours. A *stretch* is
a run of keys that the same neighbours, its *members*, all have. Stretches nest, and each request
ends in one of its own. A *work item* is a stretch with as many of its members as fill a head tile.

    position 0  | system prompt | document A | own   |
    position 1  | system prompt | document A | own      |
    position 2  | system prompt | own                 |
                    level 0        level 1

The items are scheduled as if they were requests. Each segment of an item leaves a partial result
for each member, and a request's results are in consecutive rows of scratch.
"""

from itertools import accumulate

import triton.language as tl

from sglang_wavefill.ops.common.scheduler import schedule_size

from . import plan

MAX_BATCH, MAX_LEVELS = tl.constexpr(plan.MAX_BATCH), tl.constexpr(plan.MAX_LEVELS)
_ITEMS = (plan.MAX_LEVELS + 1) * plan.MAX_BATCH
_SIZES = (
    *(schedule_size(plan.MAX_BATCH), 1, 1),
    *[plan.MAX_BATCH] * 6,
    *(schedule_size(_ITEMS), _ITEMS + 1, _ITEMS, _ITEMS, _ITEMS, _ITEMS, _ITEMS),
    2 * plan.MAX_SCRATCH_ROWS,
)
(
    IS_SHARED,  # Whether the step follows this table. The ordinary schedule is then empty.
    JOB_COUNT,
    RANKS,  # By request: how many lists sort before its own.
    ORDER,  # By position: the request.
    DEPTHS,  # By position: the keys that it has in common with the one before.
    FIRST_ROWS,  # By position: the request's first row of scratch.
    RUN_ENDS,  # These two are the scheduler's workspace.
    RUN_DEPTHS,
    ITEM_SCHEDULE,
    ITEM_INDPTR,  # The items' bounds, as if their keys lay end to end.
    ITEM_OFFSETS,  # From there to where the keys are, in the list of the item's first member.
    ITEM_LIST_ENDS,  # The end of that list.
    ITEM_FIRST_MEMBERS,  # As `level * MAX_BATCH + position`.
    ITEM_SIZES,  # The number of members.
    MEMBER_ROWS,  # By that same index: plus the first row and the partition, a segment's row.
    JOBS,  # The merge's. Each is `request, share` and `first row, segments`, as pairs of halves.
    SIZE,
) = map(tl.constexpr, accumulate(_SIZES))


def table_size(batch: int) -> int:
    """Return the int32 elements that hold a step's schedule, and this table."""
    return max(schedule_size(batch), int(SIZE.value))
