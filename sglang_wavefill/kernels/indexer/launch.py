"""Launches the indexer's one kernel."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel

from ..primitives import launch_options, strided
from .call import IndexerCall
from .schedule import LANES
from .score import score_keys

KERNEL_NAMES = ("score_keys",)


@dataclass(frozen=True)
class IndexerLaunch:
    """Everything about a launch that is settled before its tensors are known."""

    parts: int
    key_block: int
    warps: int
    stages: int
    tokens_at_once: int

    def __str__(self) -> str:
        return f"the indexer at {self.key_block} keys and {self.warps} warps, on {self.parts} parts"


def launch_indexer(
    call: IndexerCall, out: Tensor, launch: IndexerLaunch, *, compile_only: bool = False
) -> CompiledKernel:
    """Allocates nothing and never synchronises. The arguments must have been validated."""
    batch, heads = len(call.page_table), call.q.shape[1]
    return score_keys.run(
        strided(call.q.view(torch.uint8)), call.weights, call.weights.stride(0), call.lengths,
        call.page_table, call.page_table.stride(0),
        call.pages, call.pages.stride(0), len(call.pages),
        out, out.stride(0), batch, min(out.shape[1], call.most_keys),
        HEADS=heads, TOKENS=call.tokens, BLOCK_H=max(triton.next_power_of_2(heads), 16),
        AT_ONCE=launch.tokens_at_once, BLOCK=launch.key_block, STAGES=launch.stages,
        LANES=LANES[batch > LANES[0]], num_warps=launch.warps,
        grid=(triton.cdiv(call.tokens, launch.tokens_at_once), launch.parts),
        **launch_options(compile_only),
    )  # fmt: skip
