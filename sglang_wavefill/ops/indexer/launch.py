"""Launches the indexer's one kernel."""

import math

import torch
from torch import Tensor
from triton.compiler import CompiledKernel

from sglang_wavefill.ops.common.dispatch import Binder, Launcher, bind_uncached
from sglang_wavefill.ops.common.triton_utils import launch_options, strided
from sglang_wavefill.ops.indexer.kernels.portable import score_portable
from sglang_wavefill.ops.indexer.kernels.scheduler import LANES
from sglang_wavefill.planner.devices import SM90

from .config import STAGES
from .params import IndexerParams
from .plan import IndexerPlan

KERNEL_NAMES = ("score_gluon", "score_portable")


def describe(plan: IndexerPlan) -> str:
    """Name the kernel's configuration and its partitions, for a message."""
    config = f"{plan.config.key_block} keys and {plan.config.warps} warps"
    return f"the indexer at {config}, on {plan.partitions} parts"


def launch_indexer(
    params: IndexerParams, out: Tensor, plan: IndexerPlan, use_gluon: bool, *,
    compile_only: bool = False, binder: Binder = bind_uncached,
) -> CompiledKernel:  # fmt: skip
    """Launch the kernel that writes the logits to `out`, float32 `[rows, columns]`.

    It allocates nothing and never synchronises. The arguments must have been validated.
    """
    for first, score in binder(_bind, params, plan, use_gluon, compile_only).items():
        chunk, rows = params.requests(first, first + LANES[-1]), out[first * params.tokens :]
        kernel = score(
            strided(chunk.q.view(torch.uint8)), chunk.weights, chunk.weights.stride(0),
            chunk.lengths, chunk.page_table, chunk.page_table.stride(0),
            params.pages, params.pages.stride(0), len(params.pages),
            rows, rows.stride(0), len(chunk.page_table), min(out.shape[1], params.max_keys),
        )  # fmt: skip
    return kernel


def _bind(
    params: IndexerParams, plan: IndexerPlan, use_gluon: bool, compile_only: bool
) -> dict[int, Launcher]:
    """Return a launcher for each chunk of the batch, keyed by the chunk's first request."""
    spec, config, sm = plan.spec, plan.config, plan.gpu.architecture
    if use_gluon:
        # Gluon is imported late, so that a change in its API cannot break the portable kernel.
        from sglang_wavefill.ops.indexer.kernels.logits import score_gluon

        kernel = score_gluon
        constants = {"STAGES": STAGES, "WGMMA": sm == SM90, "maxnreg": config.max_registers(sm)}
    else:
        kernel, constants = score_portable, {}
    batch, tokens = len(params.page_table), params.tokens
    return {
        first: Launcher(
            kernel, HEADS=params.q.shape[1], TOKENS=tokens, BLOCK_H=spec.block_h,
            AT_ONCE=spec.tokens_at_once, BLOCK=config.key_block,
            LANES=next((lanes for lanes in LANES if lanes >= batch - first), LANES[-1]),
            grid=(math.ceil(tokens / spec.tokens_at_once), plan.partitions),
            num_warps=config.warps, num_stages=1, **constants, **launch_options(compile_only),
        )
        for first in range(0, batch, LANES[-1])
    }  # fmt: skip
