"""The configurations of the indexer's kernel that fit an SM."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from sglang_wavefill.errors import BadInput
from sglang_wavefill.planner.devices import Architecture
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.waves import REGISTER_GRAIN, WARP_THREADS, ResourceUsage

from .spec import KEY_BYTES, IndexerSpec

KEY_BLOCKS, WARP_COUNTS = (64, 128, 256), (4, 8, 16)
WARP_KEYS = 16  # A warp takes at least the rows of one MMA.
STAGES = 2  # With four CTAs, an SM then has the 64 KB in flight that saturate an H100's memory.


@dataclass(frozen=True)
class KernelConfig:
    """A CTA's keys per block and warps, and the CTAs per SM. Files store it as `tiling`."""

    key_block: int
    warps: int
    ctas_per_sm: int

    def max_registers(self, sm: Architecture) -> int:
        """Return the compiler's limit of registers per thread, at which `ctas_per_sm` fit."""
        threads = self.ctas_per_sm * self.warps * WARP_THREADS
        return min(sm.registers // threads // REGISTER_GRAIN * REGISTER_GRAIN, 255)

    def __str__(self) -> str:
        return f"{self.key_block} keys x {self.warps} warps x {self.ctas_per_sm}"


def resource_usage(spec: IndexerSpec, key_block: int, warps: int) -> ResourceUsage:
    """Return a CTA's shared memory, mirroring the kernel, and the registers that it needs."""
    pipeline = STAGES * key_block * (KEY_BYTES + 8)
    tokens = 2 * spec.tokens_at_once * (spec.block_h * KEY_BYTES + 4)
    return ResourceUsage(warps, 128 if key_block == warps * WARP_KEYS else 255, pipeline + tokens)


def candidate_configs(spec: IndexerSpec, sm: Architecture) -> Iterator[KernelConfig]:
    """Yield each key block and warp count that fits, at full occupancy, smallest blocks first.

    >>> from sglang_wavefill.planner.devices import SM90
    >>> [str(config) for config in candidate_configs(IndexerSpec(64), SM90)][:3]
    ['64 keys x 4 warps x 4', '128 keys x 8 warps x 2', '128 keys x 4 warps x 2']
    """
    for key_block, warps in product(KEY_BLOCKS, reversed(WARP_COUNTS)):
        resident = resource_usage(spec, key_block, warps).ctas_per_sm(sm)
        if resident and warps * WARP_KEYS <= key_block:
            yield KernelConfig(key_block, warps, resident)


def default_config(spec: IndexerSpec, sm: Architecture, overrides: Overrides) -> KernelConfig:
    """Return the smallest config that the overrides allow: small CTAs hide one another's waits.

    Raises `BadInput` if the overrides allow none.
    """
    for config in candidate_configs(spec, sm):
        pairs = (overrides.key_block, config.key_block), (overrides.indexer_warps, config.warps)
        if all(forced in (None, value) for forced, value in pairs):
            return config
    raise BadInput(
        f"{overrides.of_indexer} does not fit the {spec} on {sm.name}: "
        "key_block and warps may be "
        + ", ".join(f"({t.key_block}, {t.warps})" for t in candidate_configs(spec, sm))
    )
