"""The indexer's start-up check: each binary on the actual card, against the float64 reference."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sglang_wavefill.ops.common.compile_cache import discard_damaged_entries
from sglang_wavefill.ops.common.selftest import require_match, running
from sglang_wavefill.ops.indexer.kernels.scheduler import LANES

from .launch import KERNEL_NAMES, IndexerLaunch, launch_indexer, launch_of
from .params import IndexerParams
from .plan import IndexerPlan
from .reference import indexer_reference, random_call

# Several blocks, an empty row, a few keys, a whole page, a ragged one, and padding. No draft token
# is left a lone key: its heads may nearly cancel, and rounding would then look like a fault.
_LENGTHS = (700, 0, 25, 64, 150, 0)


def check_plan(plan: IndexerPlan, device: torch.device) -> float:
    """Returns the worst error seen. This compiles the plan's tiling for every batch."""
    discard_damaged_entries(KERNEL_NAMES)
    worst = 0.0
    for padding, parts in ((0, 2), (LANES[0], 5)):
        # Built and solved on the CPU, so that the card under test does not mark its own work.
        call = random_call(plan.indexer, [0] * padding + [*_LENGTHS], "cpu")
        call.page_table[padding, 3] = -1
        launch = replace(launch_of(plan), parts=parts)
        with running(launch):
            result = run_poisoned(
                IndexerParams(*(t.to(device) for t in vars(call).values())), launch
            )
        worst = max(
            worst, require_match(launch, *comparable(result.cpu(), indexer_reference(call)))
        )
    return worst


def run_poisoned(call: IndexerParams, launch: IndexerLaunch) -> Tensor:
    out = call.weights.new_full((len(call.q), call.most_keys), math.nan)
    launch_indexer(call, out, launch)
    return out


def comparable(result: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """With zeros past each row's length, and where both have minus infinity."""
    moot = reference.isnan() | (result == reference) & reference.isinf()
    return result.masked_fill(moot, 0), reference.masked_fill(moot, 0)
