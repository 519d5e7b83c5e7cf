"""The tuned kernel's variants, as the planner sees them."""

from dataclasses import dataclass

from .devices import SM90, Architecture
from .occupancy import Footprint, ceil_div

COPY_WARPS = 4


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
    """Those that attend. `COPY_WARPS` more feed them."""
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


def _variant(name: str, block_h: int, warps: int, stages: int, shared_bytes: int) -> Variant:
    tile_keys = 64 if name.startswith("wgmma") else 32
    # These fill an sm90 SM: with two CTAs of four attending warps, or one of eight.
    registers = 128 if warps == 4 else 168
    footprint = Footprint(warps + COPY_WARPS, registers, shared_bytes)
    return Variant(name, block_h, warps, tile_keys, stages, registers, footprint, _PACES[name])


_PACES = {
    "mma8": Pace(start_us=1.88, tile_us=0.848, change_us=0.815, crowding=0.432),
    "mma16": Pace(start_us=2.24, tile_us=0.957, change_us=0.983, crowding=0.448),
    "mma32": Pace(start_us=2.67, tile_us=1.71, change_us=0.0),
    "wgmma16": Pace(start_us=2.76, tile_us=1.64, change_us=1.13),
    "wgmma32": Pace(start_us=3.32, tile_us=2.07, change_us=1.4),
    "wgmma64": Pace(start_us=4.75, tile_us=3.23, change_us=3.25),
}
VARIANTS = {
    variant.name: variant
    for variant in (
        _variant("mma8", block_h=8, warps=4, stages=2, shared_bytes=56_680),
        _variant("mma16", block_h=16, warps=4, stages=2, shared_bytes=69_512),
        _variant("mma32", block_h=32, warps=8, stages=2, shared_bytes=95_176),
        _variant("wgmma16", block_h=16, warps=8, stages=2, shared_bytes=177_800),
        _variant("wgmma32", block_h=32, warps=8, stages=2, shared_bytes=204_488),
        _variant("wgmma64", block_h=64, warps=8, stages=1, shared_bytes=216_136),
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
