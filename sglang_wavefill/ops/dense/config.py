"""Chooses the one configuration of the Gluon kernel that serves a dense spec at every batch.

The rules sum up sweeps on an H100. There, about 64 KB of copies in flight on each SM saturate the
memory. More only lengthen the queue, and with it every CTA's start and finish.
"""

from dataclasses import dataclass, replace

from sglang_wavefill.planner.devices import SM90, Architecture
from sglang_wavefill.planner.waves import ResourceUsage, ceil_div

from .spec import DenseSpec

BLOCK_HS = (8, 16)
WIDE_BLOCK_H = WIDE_TILE = 64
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

    @property
    def wide(self) -> bool:
        """Whether it selects the wgmma kernel, which takes 64 query rows at once."""
        return self.block_h == WIDE_BLOCK_H

    def resource_usage(self, spec: DenseSpec) -> ResourceUsage:
        """Return an upper bound on a CTA's resources. It mirrors the kernel's allocations."""
        if self.wide:
            first, second = (max(_power_of_two(dim), 64) for dim in spec.row_dims)
            pipeline = self.stages * self.tile * (2 * (first + second) + 12)
            request = 2 * self.block_h * (first + second * spec.mla)
            weights = 2 * self.block_h * self.tile * (self.warps > 4) + 1_024
            return ResourceUsage(self.warps, REGISTERS_PER_THREAD, pipeline + request + weights)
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
    KernelConfig(block_h=8, warps=2, tile=32, stages=2, ctas_per_sm=2)
    """
    wanted = block_h or _power_of_two(max(spec.queries, BLOCK_HS[0]))
    block_h = min(wanted, BLOCK_HS[-1])
    if wanted > block_h and spec.tokens > 1 and sm == SM90 and not spec.fp8:
        two_warpgroups = spec.mla or spec.v_dim > 128
        config = KernelConfig(WIDE_BLOCK_H, 8 if two_warpgroups else 4, WIDE_TILE, 2, ctas_per_sm=2)
    elif not spec.mla:
        widest = max(spec.row_dims)
        # One KV head has too few CTAs, at one per partition, to fill the SMs with single warps.
        warps = 1 if widest <= 64 and spec.kv_heads > 1 else 2
        tile = 32 if widest <= 128 else 16
        ctas_per_sm = WARPS_PER_SM // warps
        stages = ceil_div(MIN_BYTES_IN_FLIGHT, ctas_per_sm * tile * spec.key_bytes)
        config = KernelConfig(block_h, warps, tile, min(max(stages, 2), 4), ctas_per_sm)
    elif spec.fp8 or spec.queries > block_h:  # These are compute-bound, so two CTAs overlap.
        config = KernelConfig(block_h, 4, 32 if spec.fp8 else 16, stages=2, ctas_per_sm=2)
    else:
        config = KernelConfig(block_h, 4, 16, stages=4, ctas_per_sm=1)
    while not (resident := config.resource_usage(spec).ctas_per_sm(sm)):
        config = replace(config, stages=config.stages - 1)
    return replace(config, ctas_per_sm=min(config.ctas_per_sm, resident))


def _power_of_two(minimum: int) -> int:
    """Round up to a power of two."""
    return 1 << max(minimum - 1, 0).bit_length()
