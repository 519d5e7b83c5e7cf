"""Chooses the one configuration of the Gluon kernel that serves a dense spec at every batch.

The rules sum up sweeps on an H100. There, about 64 KB of copies in flight on each SM saturate the
memory. More only lengthen the queue, and with it every CTA's start and finish.
"""

from dataclasses import dataclass, replace

from sglang_wavefill.planner.devices import SM90, Architecture
from sglang_wavefill.planner.waves import ResourceUsage, ceil_div

from .spec import WIDE_DIM, DenseSpec

BLOCK_HS = (8, 16)
TALL_BLOCK_H, SWAPPED_BLOCK_H = 64, 32
# The tall kernel's producer is one warpgroup, which leaves most of its registers to the consumers.
COPY_WARPS, COPY_REGISTERS = 4, 56
WARPS_PER_SM = 4
MIN_BYTES_IN_FLIGHT = 48 << 10
# Plans assume the maximum, so that they do not depend on the compiler.
REGISTERS_PER_THREAD = 255


@dataclass(frozen=True)
class KernelConfig:
    """The dense kernel's compile-time parameters, and how many of its CTAs an SM should run."""

    block_h: int
    """Query rows per CTA. Each head of each draft token is a row."""
    warps: int
    tile: int
    """Keys per pipeline stage."""
    stages: int
    ctas_per_sm: int
    """The number of CTAs per SM that saturates the memory. More may fit."""
    tall: bool = False
    """Whether it selects the tall kernel, in which `warps` counts only the consumers."""
    swapped: bool = False
    """Whether the tall kernel has keys on the MMA's long axis, and not queries."""

    @property
    def registers(self) -> int:
        """The tall kernel's registers for each thread, before the producer gives up some."""
        threads = 32 * (self.warps + COPY_WARPS) * self.ctas_per_sm
        return min(SM90.registers // threads, REGISTERS_PER_THREAD) // 8 * 8

    def resource_usage(self, spec: DenseSpec) -> ResourceUsage:
        """Return an upper bound on a CTA's resources. It mirrors the kernel's allocations."""
        if self.swapped:
            first, second = (2 * tall_width(dim // 2) for dim in spec.row_dims)
            stages = self.stages * self.tile * (first + second + 4)
            head = self.block_h * (2 * first + 4)
            weights_or_results = 2 * self.block_h * max(self.tile, second * (first != second))
            shared = stages + head + weights_or_results + 3_584
            return ResourceUsage(self.warps + COPY_WARPS, self.registers, shared)
        if self.tall:
            first, second = map(tall_width, spec.row_dims)
            stages = self.stages * self.tile * ((first + second) * (1 if spec.fp8 else 2) + 4)
            widened = 2 * self.tile * (first + second) * spec.fp8
            head = self.block_h * (2 * (first + second * spec.mla) + 4)
            weights = 2 * self.block_h * self.tile * (16 * self.warps > self.block_h)
            converted = not spec.mla and (first <= 128 or first != second)
            results = 2 * self.block_h * second * converted
            shared = stages + widened + head + weights + results + 1_536
            return ResourceUsage(self.warps + COPY_WARPS, self.registers, shared)
        per_word = 2 if spec.fp8 else 1
        first, second = (
            max(_power_of_two(dim // per_word), 16 * self.warps, 32) for dim in spec.row_dims
        )
        pipeline = self.stages * self.tile * (2 * (first + second) + 12)
        request = 2 * per_word * self.block_h * (first + second * spec.mla) + 16
        scores = 4 * self.warps * self.tile * self.block_h
        result = 2 * per_word * self.block_h * (first if spec.mla else second)
        shared = pipeline + request + scores + result
        return ResourceUsage(self.warps, REGISTERS_PER_THREAD, shared)


def config_for(spec: DenseSpec, sm: Architecture, block_h: int | None = None) -> KernelConfig:
    """Return the config for a spec, with fewer stages if shared memory requires it.

    >>> from sglang_wavefill.planner.devices import SM90
    >>> config_for(DenseSpec(32, 8, 128, 128), SM90)
    KernelConfig(block_h=8, warps=2, tile=32, stages=2, ctas_per_sm=2, tall=False, swapped=False)
    """
    # Without wgmma, MLA's tall tiles were no faster than several narrow ones.
    if spec.queries > BLOCK_HS[-1] and block_h not in BLOCK_HS and (sm == SM90 or not spec.mla):
        swaps = spec.fp8 and not spec.mla and spec.dim <= WIDE_DIM
        # On sm90, swapping a tile of 64 queries gains nothing.
        swaps &= spec.queries <= (SWAPPED_BLOCK_H if sm == SM90 else TALL_BLOCK_H)
        return _swapped_config(spec, sm) if swaps else tall_config(spec, sm)
    block_h = min(block_h or _power_of_two(max(spec.queries, BLOCK_HS[0])), BLOCK_HS[-1])
    if spec.mla:
        # One CTA cannot keep up with an H200's memory. A second overlaps with its arithmetic.
        config = KernelConfig(block_h, 4, *((32, 2) if spec.fp8 else (16, 3)), ctas_per_sm=2)
    else:
        widest = max(spec.row_dims)
        # One KV head has too few CTAs, at one per partition, to fill the SMs with single warps.
        warps = 1 if widest <= 64 and spec.kv_heads > 1 else 2 if widest <= WIDE_DIM else 4
        tile = 32 if widest <= 128 else 16
        ctas_per_sm = WARPS_PER_SM // warps
        stages = ceil_div(MIN_BYTES_IN_FLIGHT, ctas_per_sm * tile * spec.key_bytes)
        fewest = 2 if ctas_per_sm > 1 else 3
        config = KernelConfig(block_h, warps, tile, min(max(stages, fewest), 4), ctas_per_sm)
    while not (resident := config.resource_usage(spec).ctas_per_sm(sm)):
        if config.stages == 2:  # With one stage, no copy would overlap with arithmetic.
            return tall_config(spec, sm)
        config = replace(config, stages=config.stages - 1)
    return replace(config, ctas_per_sm=min(config.ctas_per_sm, resident))


def tall_config(spec: DenseSpec, sm: Architecture) -> KernelConfig:
    """Return the tall kernel's config: the largest tile, and then the most stages, that fit."""
    if spec.v_dim > WIDE_DIM:
        block_h, ctas_per_sm = TALL_BLOCK_H if sm == SM90 else TALL_BLOCK_H // 2, 1
        warps = block_h // 8
    else:
        block_h, warps = TALL_BLOCK_H, TALL_BLOCK_H // 16
        ctas_per_sm = 2 if spec.v_dim <= 128 and sm == SM90 else 1
    # Without wgmma a tile passes through registers, which wide results leave few of.
    tiles = (64, 32) if sm == SM90 else (32, 16) if spec.v_dim <= 128 else (16,)
    configs = (
        KernelConfig(block_h, warps, tile, stages, ctas_per_sm, tall=True)
        for tile in tiles
        for stages in (3, 2)
    )
    return next(c for c in configs if c.resource_usage(spec).ctas_per_sm(sm) >= ctas_per_sm)


def _swapped_config(spec: DenseSpec, sm: Architecture) -> KernelConfig:
    """Return the swapped config: the largest tile, and then the most stages, that fit.

    It takes eight consumer warps on an SM to widen FP8 as fast as it arrives. Values of up to 128
    columns are too narrow for `wgmma` to split among eight, so they get two CTAs of four.
    """
    block_h = SWAPPED_BLOCK_H if spec.queries <= SWAPPED_BLOCK_H else TALL_BLOCK_H
    ctas_per_sm = 2 if spec.v_dim <= 128 and sm == SM90 else 1
    tilings = ((128, 2), (64, 3)) if sm == SM90 else ((64, 3), (64, 2), (32, 3))
    configs = (
        KernelConfig(block_h, 8 // ctas_per_sm, *tiling, ctas_per_sm, tall=True, swapped=True)
        for tiling in tilings
    )
    return next(c for c in configs if c.resource_usage(spec).ctas_per_sm(sm) >= ctas_per_sm)


def tall_change_keys(config: KernelConfig) -> int:
    """Return the keys that the tall kernel could read while it stores one item's results."""
    return 64 if config.ctas_per_sm > 1 else 160  # A second CTA hides most of that time.


def tall_width(dim: int) -> int:
    """Return a row's width in the tall kernel's shared memory."""
    return max(1 << (dim - 1).bit_length(), 64)


def _power_of_two(minimum: int) -> int:
    """Round up to a power of two."""
    return 1 << max(minimum - 1, 0).bit_length()
