"""Launches the indexer's one kernel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.compiler import CompiledKernel

from ..dispatch import Run, dispatch
from ..primitives import launch_options, strided
from .call import IndexerCall
from .plain import score_plain
from .schedule import LANES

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
    call: IndexerCall, out: Tensor, launch: IndexerLaunch, *,
    compile_only: bool = False, run: Run = dispatch,
) -> CompiledKernel:  # fmt: skip
    """Allocates nothing and never synchronises. The arguments must have been validated."""
    if launch.tuned:
        from .tuned import score_tuned  # Late: Gluon's API moves, and plain must not care.

        score = score_tuned
        tiling = {"STAGES": launch.stages, "WGMMA": launch.wgmma, "maxnreg": launch.max_registers}
    else:
        score, tiling = score_plain, {}
    heads, tokens = call.q.shape[1], call.tokens
    for first in range(0, len(call.page_table), LANES[-1]):
        some, rows = call.requests(first, first + LANES[-1]), out[first * tokens :]
        batch = len(some.page_table)
        kernel = run(
            score, strided(some.q.view(torch.uint8)), some.weights, some.weights.stride(0),
            some.lengths, some.page_table, some.page_table.stride(0),
            call.pages, call.pages.stride(0), len(call.pages),
            rows, rows.stride(0), batch, min(out.shape[1], call.most_keys),
            HEADS=heads, TOKENS=tokens, BLOCK_H=launch.block_h,
            AT_ONCE=launch.tokens_at_once, BLOCK=launch.key_block,
            LANES=min(lanes for lanes in LANES if lanes >= batch),
            grid=(math.ceil(tokens / launch.tokens_at_once), launch.parts),
            num_warps=launch.warps, num_stages=1, **tiling, **launch_options(compile_only),
        )  # fmt: skip
    return kernel
