"""The tuned kernel's variants, as the planner sees them."""

from dataclasses import dataclass

from .devices import SM90, Architecture
from .occupancy import Footprint, ceil_div


@dataclass(frozen=True)
class Pace:
    """A CTA's microseconds, with the SM to itself."""

    start_us: float
    """Lengths, then slots, then its first rows, and at the end its stores."""
    tile_us: float
    change_us: float
    """Going on to another request."""
    crowding: float = 1.0
    """How much a second CTA on the SM slows it. Those that sm90 holds one of have no figure."""


@dataclass(frozen=True)
class Variant:
    name: str
    """Tuned tables store it."""
    block_h: int
    """Query heads per CTA."""
    warps: int
    """Those that attend. Four more copy."""
    tile_keys: int
    stages: int
    max_registers: int
    footprint: Footprint
    """As compiled for sm90. A server replaces it with that of the binary it has loaded."""
    pace: Pace

    @property
    def wgmma(self) -> bool:
        return self.name.startswith("wgmma")

    def tiles(self, keys: int) -> int:
        return max(ceil_div(keys, self.tile_keys), 1)


VARIANTS = {
    variant.name: variant
    for variant in (
        Variant(
            "mma8", 8, 4, 32, 2, 128, Footprint(8, 128, 56_680), Pace(1.88, 0.848, 0.815, 0.432)
        ),
        Variant(
            "mma16", 16, 4, 32, 2, 128, Footprint(8, 128, 69_512), Pace(2.24, 0.957, 0.983, 0.448)
        ),
        Variant("mma32", 32, 8, 32, 2, 168, Footprint(12, 168, 95_176), Pace(3.0, 1.45, 1.6)),
        Variant("wgmma16", 16, 8, 64, 2, 168, Footprint(12, 168, 177_800), Pace(2.76, 1.64, 1.13)),
        Variant("wgmma32", 32, 8, 64, 2, 168, Footprint(12, 168, 204_488), Pace(3.32, 2.07, 1.4)),
        Variant("wgmma64", 64, 8, 64, 1, 168, Footprint(12, 168, 216_136), Pace(4.75, 3.23, 3.25)),
    )
}
BLOCK_HS = tuple(sorted({variant.block_h for variant in VARIANTS.values()}))
_ON_SM90 = ("mma8", "mma16", "wgmma16", "wgmma32", "wgmma64")
_ELSEWHERE = ("mma8", "mma16", "mma32")


def variants_for(sm: Architecture, heads: int, block_h: int | None = None) -> tuple[Variant, ...]:
    """Those nearest the pin, or all but those whose head tile would be half empty.

    >>> from .devices import SM120
    >>> [variant.name for variant in variants_for(SM90, heads=12)]
    ['mma8', 'mma16', 'wgmma16']
    >>> [variant.name for variant in variants_for(SM120, heads=64, block_h=64)]
    ['mma32']
    """
    offered = tuple(VARIANTS[name] for name in (_ON_SM90 if sm == SM90 else _ELSEWHERE))
    if block_h is not None:
        return tuple(v for v in offered if v.block_h == min(block_h, offered[-1].block_h))
    return tuple(variant for variant in offered if variant.block_h < 2 * heads) or offered[:1]
