"""Turns the indexer's plan into its kernel's terms."""

from ...kernels.indexer.launch import IndexerLaunch
from ...kernels.primitives import INTERPRETED
from ...planner.devices import SM90
from ...planner.indexer import STAGES
from ...planner.indexer_plan import IndexerPlan


def launch_of(plan: IndexerPlan) -> IndexerLaunch:
    indexer, tiling, sm = plan.indexer, plan.tiling, plan.gpu.architecture
    return IndexerLaunch(
        not INTERPRETED, plan.parts, tiling.key_block, tiling.warps, STAGES, indexer.block_h,
        indexer.tokens_at_once, tiling.max_registers(sm), wgmma=sm == SM90,
    )  # fmt: skip
