"""The indexer's start-up check: each binary on the actual card, against the float64 reference."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sglang_wavefill.ops.common.compile_cache import discard_damaged_entries
from sglang_wavefill.ops.common.selftest import require_match, running
from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.ops.indexer.kernels.scheduler import LANES

from .launch import KERNEL_NAMES, describe, launch_indexer
from .params import IndexerParams
from .plan import IndexerPlan
from .reference import indexer_reference, random_params

# These cover several blocks, no keys, a few, a whole page, a ragged one, and padding. No draft
# token is left a lone key: its heads may nearly cancel, and rounding would then look like a fault.
_LENGTHS = (700, 0, 25, 64, 150, 0)


def check_plan(plan: IndexerPlan, device: torch.device) -> float:
    """Check the plan's config, compiling it for every batch size, and return the worst error."""
    discard_damaged_entries(KERNEL_NAMES)
    worst = 0.0
    for padding, partitions in ((0, 2), (LANES[0], 5)):
        # The CPU makes the inputs and the reference, so a faulty card cannot agree with itself.
        params = random_params(plan.spec, [0] * padding + [*_LENGTHS], "cpu")
        params.page_table[padding, 3] = -1
        trial = replace(plan, forced_partitions=partitions)
        with running(describe(trial)):
            on_device = IndexerParams(*(tensor.to(device) for tensor in vars(params).values()))
            result = run_poisoned(on_device, trial)
        pair = comparable(result.cpu(), indexer_reference(params))
        worst = max(worst, require_match(describe(trial), *pair))
    return worst


def run_poisoned(params: IndexerParams, plan: IndexerPlan) -> Tensor:
    """Launch the plan into an output filled with NaN, and return that output."""
    out = params.weights.new_full((len(params.q), params.max_keys), math.nan)
    launch_indexer(params, out, plan, not INTERPRETED)
    return out


def comparable(result: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Return both tensors with zeros past each row's length, and where both are minus infinity."""
    moot = reference.isnan() | (result == reference) & reference.isinf()
    return result.masked_fill(moot, 0), reference.masked_fill(moot, 0)
