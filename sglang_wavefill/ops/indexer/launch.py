"""Launches the indexer's one kernel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.compiler import CompiledKernel

from sglang_wavefill.ops.common.dispatch import Binder, Launcher, bind_afresh
from sglang_wavefill.ops.common.triton_utils import INTERPRETED, launch_options, strided
from sglang_wavefill.ops.indexer.kernels.portable import score_plain
from sglang_wavefill.ops.indexer.kernels.scheduler import LANES
from sglang_wavefill.planner.devices import SM90

from .config import STAGES
from .params import IndexerParams
from .plan import IndexerPlan

KERNEL_NAMES = ("score_tuned", "score_plain")


@dataclass(frozen=True)
class IndexerLaunch:
    """Everything about a launch that is settled before its tensors are known."""

    tuned: bool
    parts: int
    key_block: int
    warps: int
    stages: int
    block_h: int
    tokens_at_once: int
    max_registers: int
    wgmma: bool

    def __str__(self) -> str:
        return f"the indexer at {self.key_block} keys and {self.warps} warps, on {self.parts} parts"


def launch_indexer(
    call: IndexerParams, out: Tensor, launch: IndexerLaunch, *,
    compile_only: bool = False, binder: Binder = bind_afresh,
) -> CompiledKernel:  # fmt: skip
    """Allocates nothing and never synchronises. The arguments must have been validated."""
    for first, score in binder(_bind, call, launch, compile_only).items():
        some, rows = call.requests(first, first + LANES[-1]), out[first * call.tokens :]
        kernel = score(
            strided(some.q.view(torch.uint8)), some.weights, some.weights.stride(0), some.lengths,
            some.page_table, some.page_table.stride(0),
            call.pages, call.pages.stride(0), len(call.pages),
            rows, rows.stride(0), len(some.page_table), min(out.shape[1], call.most_keys),
        )  # fmt: skip
    return kernel


def _bind(call: IndexerParams, launch: IndexerLaunch, compile_only: bool) -> dict[int, Launcher]:
    """A launcher for each run of requests, by the first of them."""
    if launch.tuned:
        from sglang_wavefill.ops.indexer.kernels.logits import (
            score_tuned,  # Late: Gluon's API moves, and plain must not care.
        )

        kernel = score_tuned
        tiling = {"STAGES": launch.stages, "WGMMA": launch.wgmma, "maxnreg": launch.max_registers}
    else:
        kernel, tiling = score_plain, {}
    batch, tokens = len(call.page_table), call.tokens
    return {
        first: Launcher(
            kernel, HEADS=call.q.shape[1], TOKENS=tokens, BLOCK_H=launch.block_h,
            AT_ONCE=launch.tokens_at_once, BLOCK=launch.key_block,
            LANES=next((lanes for lanes in LANES if lanes >= batch - first), LANES[-1]),
            grid=(math.ceil(tokens / launch.tokens_at_once), launch.parts),
            num_warps=launch.warps, num_stages=1, **tiling, **launch_options(compile_only),
        )
        for first in range(0, batch, LANES[-1])
    }  # fmt: skip


def launch_of(plan: IndexerPlan) -> IndexerLaunch:
    indexer, tiling, sm = plan.indexer, plan.tiling, plan.gpu.architecture
    return IndexerLaunch(
        not INTERPRETED, plan.parts, tiling.key_block, tiling.warps, STAGES, indexer.block_h,
        indexer.tokens_at_once, tiling.max_registers(sm), wgmma=sm == SM90,
    )  # fmt: skip
