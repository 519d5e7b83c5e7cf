"""The start-up check of the dense kernels: on the actual card, against the float64 reference."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.compile_cache import discard_damaged_entries
from sglang_wavefill.ops.common.kv_indices import Paging, launch_packing, launch_page_packing
from sglang_wavefill.ops.common.scheduler import launch_schedule
from sglang_wavefill.ops.common.selftest import POISON, require_lse_match, require_match, running
from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides

from .launch import KERNEL_NAMES, describe, launch_dense, merge_config
from .params import DenseParams, KernelKey
from .plan import DensePlan, max_partitions, plan_dense
from .reference import dense_decode_reference, moved, random_params, sharing_params
from .sharing.launch import launch_search
from .sharing.plan import plan_sharing
from .sharing.table import table_size

# These cover many tiles, no keys, one key, ragged tiles, a lone index of -1, and padding.
_LENGTHS = (500, 0, 1, 37, 1, 70, 0)
# Each request lists some stretches. These cover two groups, one within a group, a request that is
# wholly a prefix of others, one that shares nothing, and padding.
_STRETCHES = (300, 150, 140, 37, 1, 70, 0)
_PATHS = ((0, 1, 3), (2, 4), (0,), (0, 1, 5), (2, 3), (5,), (6,))
# These cover no split and each level of the merge. The interpreter takes seconds for 100 CTAs.
_GPU_PARTITIONS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_PARTITIONS = (1, 4) if INTERPRETED else _GPU_PARTITIONS
PACKING = "the kernel that packs index lists"


def check_key(
    key: KernelKey, gpu: Gpu, overrides: Overrides, device: torch.device, *, use_gluon: bool
) -> float:
    """Check every binary that `key` can launch, compiling it, and return the worst error."""
    discard_damaged_entries(KERNEL_NAMES)
    # The CPU makes the inputs and the reference, so that a faulty card cannot agree with itself.
    params = replace(random_params(key, _LENGTHS, "cpu"), v_scale=0.75)
    params.indices[3:500:7] = -1
    params.indices[params.indptr[4]] = -1
    plan = plan_dense(gpu, key.spec, len(_LENGTHS), overrides.unshared)
    counts = [min(count, max_partitions(key.spec, overrides)) for count in _PARTITIONS]
    trials = [replace(plan, partitions=count, min_keys=1) for count in counts]
    worst = _check_trials(key, params, trials, device, use_gluon)
    if overrides.share_prefixes and (sharing := plan_sharing(gpu, key.spec, len(_PATHS))):
        # Such a launch has other binaries, also for its steps that share nothing.
        trials = [trial for trial in trials if 2 * trial.partitions <= sharing.scratch_rows]
        idle = [replace(trial, sharing=replace(sharing, partitions=1)) for trial in trials]
        worst = max(worst, _check_trials(key, params, idle, device, use_gluon))
        params = sharing_params(key, _PATHS, _STRETCHES, "cpu")
        eager = replace(sharing, min_keys=1, change_keys=0, tall_cost=0.0, fixed_cost=0.0)
        trials = [
            replace(t, sharing=replace(eager, partitions=min(t.partitions, sharing.partitions)))
            for t in trials
        ]
        worst = max(worst, _check_trials(key, params, trials, device, use_gluon, must_share=True))
    return worst


def _check_trials(
    key: KernelKey, params: DenseParams, trials: list[DensePlan], device: torch.device,
    use_gluon: bool, must_share: bool = False,
) -> float:  # fmt: skip
    reference, reference_lse = dense_decode_reference(params, return_lse=True)
    params, worst = moved(params, device), 0.0
    for trial in trials:
        name = f"{describe(trial, use_gluon)} for {key.spec}" + ", sharing prefixes" * must_share
        lse = (
            torch.full_like(reference_lse, math.nan).to(device, torch.float32) if key.lse else None
        )
        key_counts = params.indptr.new_zeros(2, dtype=torch.int64)
        with running(name):
            result = run_poisoned(params, trial, use_gluon, lse, key_counts)
        worst = max(worst, require_match(name, result.cpu(), reference))
        if lse is not None:
            require_lse_match(name, lse.cpu(), reference_lse)
        if must_share and not key_counts[1]:
            raise Unsupported(f"{name} found no shared prefix in the start-up check")
    return worst


def check_packing(device: torch.device, translated: bool, drafts: int = 0) -> None:
    """Check the kernel that packs index lists from a table of slots, or raise `Unsupported`.

    The rows are one longer than the window, a short one, and padding.
    """
    req_to_token, window = torch.arange(3 * 5_000, dtype=torch.int32).view(3, -1), 4_500
    mapping = torch.arange(req_to_token.numel()).flip(0)
    slots, new = mapping[req_to_token] if translated else req_to_token, max(drafts, 1)
    long, short = slots[2, 1 - window - new :].tolist(), slots[1, : 3 + drafts].tolist()
    requests = [2, 1, 0], [5_000 - drafts, 3, 1]
    rows, lengths = (torch.tensor(each, device=device) for each in requests)
    indptr, indices = (rows.new_zeros(size, dtype=torch.int32) for size in (4, len(long + short)))
    newest = rows.new_ones(3 * new)
    with running(PACKING):
        launch_packing(
            req_to_token.to(device), rows, lengths, window,
            mapping.to(device) if translated else None, indptr, indices, newest, drafts=drafts,
        )  # fmt: skip
    bounds = [0, len(long), len(indices), len(indices)]
    expected = bounds, long + short, long[-new:] + short[-new:] + [0] * new
    if (indptr.tolist(), indices.tolist(), newest.tolist()) != expected:
        raise Unsupported(f"{PACKING} failed the start-up check")


def check_page_packing(device: torch.device) -> None:
    """Check the kernel that packs index lists from a block table, or raise `Unsupported`."""
    page_table, window = torch.arange(3 * 320, dtype=torch.int32).flip(0).view(3, -1), 4_500
    slots = (page_table[:, :, None] * 100 + torch.arange(16) * 3).flatten(1)
    listed = slots[0, 5_001 - window : 5_001].tolist() + slots[1, :3].tolist()
    lengths = torch.tensor([5_001, 3, 0], dtype=torch.int32, device=device)
    indptr, indices = lengths.new_zeros(4), lengths.new_zeros(len(listed))
    with running(PACKING):
        launch_page_packing(
            page_table.to(device), lengths, window, Paging(16, 100, 3), indptr, indices
        )
    if (indptr.tolist(), indices.tolist()) != ([0, window, len(listed), len(listed)], listed):
        raise Unsupported(f"{PACKING} failed the start-up check")


def run_poisoned(
    params: DenseParams, plan: DensePlan, use_gluon: bool, lse: Tensor | None = None,
    key_counts: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Launch the plan and return its output, with NaN wherever a kernel has yet to write."""
    out = params.q.new_full(params.out_shape, math.nan)
    schedule = params.q.new_full((table_size(params.batch),), -1, dtype=torch.int32)
    scratch = params.q.new_full((plan.scratch_bytes,), POISON, dtype=torch.uint8)
    launch_schedule(params.indptr, len(params.indices), schedule, plan)
    if plan.sharing:
        counts = schedule.new_zeros(2, dtype=torch.int64) if key_counts is None else key_counts
        lists, radix = (params.indptr, params.indices), merge_config(plan).radix
        launch_search(*lists, schedule, counts, plan.sharing, params.tokens, radix)
    launch_dense(params, out, schedule, scratch, plan, use_gluon, lse=lse)
    return out
