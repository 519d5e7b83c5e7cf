"""Computes occupancy: how many CTAs an SM holds at once, and in how many waves a grid runs."""

from dataclasses import dataclass

from .devices import Architecture

WARP_THREADS = 32
SM_PARTITIONS = 4  # Each sub-core has a quarter of the registers, and a warp lives in one.
REGISTER_GRAIN = 8
SHARED_GRAIN = 128
SHARED_RESERVED_PER_CTA = 1_024


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


@dataclass(frozen=True)
class ResourceUsage:
    """The warps, registers and shared memory that one CTA of a compiled kernel occupies."""

    warps: int
    registers_per_thread: int
    shared_bytes: int

    def ctas_per_sm(self, sm: Architecture) -> int:
        """Return how many such CTAs an SM holds at once, or zero if none fits.

        >>> from sglang_wavefill.planner.devices import SM90, SM120
        >>> [ResourceUsage(4, 255, size).ctas_per_sm(SM120) for size in (50_176, 50_177, 101_377)]
        [2, 1, 0]
        >>> ResourceUsage(4, 255, 50_176).ctas_per_sm(SM90)  # Bound by registers.
        2
        """
        shared = ceil_div(self.shared_bytes + SHARED_RESERVED_PER_CTA, SHARED_GRAIN) * SHARED_GRAIN
        registers = ceil_div(self.registers_per_thread, REGISTER_GRAIN) * REGISTER_GRAIN
        warps = sm.registers // SM_PARTITIONS // (registers * WARP_THREADS) * SM_PARTITIONS
        warps = min(warps, sm.threads // WARP_THREADS)
        return min(sm.ctas, sm.shared_bytes // shared, warps // self.warps)


@dataclass(frozen=True)
class Waves:
    """The number of waves in which a grid runs, and how full they are."""

    count: int
    utilization: float
    """The share of those waves' CTA slots that the grid fills, from 0 to 1."""


def waves(ctas: int, sms: int, ctas_per_sm: int = 1) -> Waves:
    """Return the waves in which a grid of `ctas` runs. A partly filled last wave counts whole.

    >>> waves(ctas=198, sms=132, ctas_per_sm=1)
    Waves(count=2, utilization=0.75)
    """
    for name, value, minimum in (
        ("ctas", ctas, 0),
        ("sms", sms, 1),
        ("ctas_per_sm", ctas_per_sm, 1),
    ):
        if value < minimum:
            raise ValueError(f"{name} must be at least {minimum}, not {value}")
    count = ceil_div(ctas, sms * ctas_per_sm)
    return Waves(count, ctas / (count * sms * ctas_per_sm) if ctas else 0.0)
