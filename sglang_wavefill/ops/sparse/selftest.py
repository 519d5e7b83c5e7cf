"""The sparse start-up check: each config on the actual card, against the float64 reference."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_wavefill.ops.common.compile_cache import discard_damaged_entries
from sglang_wavefill.ops.common.selftest import POISON, require_lse_match, require_match, running
from sglang_wavefill.planner.waves import ResourceUsage

from .cache import spec_of
from .config import KernelConfig, LaunchConfig, SplitConfig
from .launch import (
    KERNEL_NAMES,
    MERGE_CHUNKS,
    describe,
    launch_balance,
    launch_sparse,
    scratch_for,
)
from .reference import SM_SCALE, ListShape, Problem, random_problem, sparse_decode_reference

# These cover ragged tiles, no keys, one key, a full row, and padding, whose one index is -1.
_WINDOW_LENGTHS = (37, 0, 1, 128, 1)
_EXTRA_LENGTHS = (5, 0, 0, 200, 1)
# These cover each kind of split and each size of merge, the first two over several chunks.
_SCHEDULES = (
    (SplitConfig(), None),
    *zip((SplitConfig(6), SplitConfig(11, whole=2), SplitConfig(7)), MERGE_CHUNKS, strict=True),
    (SplitConfig(3, whole=1, one_launch=True), None),
    (SplitConfig(parts=9), None),
    (SplitConfig(parts=3, one_launch=True), None),
)


class KernelKey(NamedTuple):
    """Everything that selects a sparse layer's binaries, besides their configs."""

    sinks_dtype: torch.dtype | None
    lse: bool = False


def check_configs(
    configs: Sequence[KernelConfig],
    key: KernelKey,
    *,
    use_gluon: bool,
    heads: int,
    page_sizes: Sequence[int],
    device: torch.device,
) -> tuple[tuple[KernelConfig, ...], float]:
    """Check each config, and return them with their compiled resource usage and the worst error.

    `page_sizes` are the window's and then each extra cache's. This compiles every binary that
    serving can launch. Its few megabytes of buffers are freed on return.
    """
    discard_damaged_entries(KERNEL_NAMES)
    window_page, *extra_pages = page_sizes
    # The CPU makes the inputs and the reference, so that a faulty card cannot agree with itself.
    pages, layout = extra_pages or [window_page], configs[0].layout
    problems = [_edge_case_problem(heads, window_page, page, layout, key) for page in pages]
    cases = [(problem.to(device), *_solve(problem)) for problem in problems]

    checked, worst = [], 0.0
    for config in configs:
        for index, (split, merge_chunk) in enumerate(_SCHEDULES):
            problem, reference, reference_lse = cases[index % len(cases)]
            spec = spec_of(problem.q, problem.caches)
            launch = LaunchConfig(config, 1, spec, len(problem.q), split, merge_chunk)
            lse = problem.new_out()[..., 0].float().contiguous() if key.lse else None
            result, resource_usage = _run(problem, launch, use_gluon, lse)
            worst = max(worst, require_match(describe(launch, use_gluon), result, reference))
            if lse is not None:
                require_lse_match(describe(launch, use_gluon), lse.cpu(), reference_lse)
        checked.append(replace(config, resource_usage=resource_usage or config.resource_usage))
    return tuple(checked), worst


def _edge_case_problem(
    heads: int, window_page: int, extra_page: int, layout: str, key: KernelKey
) -> Problem:
    lists = ListShape(window_page, 128, _WINDOW_LENGTHS), ListShape(extra_page, 256, _EXTRA_LENGTHS)
    problem = random_problem(heads, lists, "cpu", layout=layout)
    for cache in problem.caches:
        cache.indices[3, 3::7] = -1
        cache.indices[0, int(cache.lengths[0]) :] = 0  # Slot 0 is poison, and past the length.
        cache.indices[4] = -1
    sinks = torch.linspace(-1, 4, heads, dtype=key.sinks_dtype) if key.sinks_dtype else None
    return replace(problem, sinks=sinks)


def _solve(problem: Problem) -> tuple[Tensor, Tensor]:
    return sparse_decode_reference(
        problem.q, problem.caches, sm_scale=SM_SCALE, sinks=problem.sinks, return_lse=True
    )


def _run(
    problem: Problem, launch: LaunchConfig, use_gluon: bool, lse: Tensor | None
) -> tuple[Tensor, ResourceUsage | None]:
    """Launch once, and return the output and the kernel's resource usage.

    The interpreter compiles nothing, so there the usage is `None`.
    """
    out, scratch = problem.new_out(), scratch_for(problem.q, launch)
    scratch.partials.fill_(POISON)
    with running(describe(launch, use_gluon)):
        if scratch.schedule is not None:
            launch_balance(problem.caches, scratch.schedule, launch)
        kernel, *_ = launch_sparse(
            problem.q, problem.caches, problem.sinks, out, scratch, SM_SCALE, launch, use_gluon,
            lse=lse,
        )  # fmt: skip
    resource_usage = kernel and ResourceUsage(
        kernel.metadata.num_warps, kernel.n_regs, kernel.metadata.shared
    )
    return out.cpu(), resource_usage
