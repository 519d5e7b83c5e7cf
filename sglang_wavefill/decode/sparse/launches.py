"""Turns the planner's choice into the kernels' terms. Neither package imports the other."""

from ...kernels.sparse.launch import Launch, Tiling
from ...planner.grid import Cut
from ...planner.variants import Variant


def launch_of(tuned: bool, variant: Variant, cut: Cut) -> Launch:
    shape = (variant.block_h, variant.warps, variant.tile_keys, variant.stages)
    return Launch(tuned, Tiling(*shape, variant.wgmma, variant.max_registers), **vars(cut))
