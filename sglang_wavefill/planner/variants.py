"""The tuned kernel's variants, as the planner sees them."""

from dataclasses import dataclass

from .occupancy import Footprint


@dataclass(frozen=True)
class Variant:
    block_h: int
    """Query heads per CTA."""
    footprint: Footprint
    """As compiled for sm90. A server replaces it with that of the binary it has loaded."""
    start_us: float
    """A CTA's fixed time: lengths, then slots, then its first rows, and at the end its stores."""
    tile_us: float
    """One tile, with the SM to itself."""
    crowding: float
    """How much each further CTA on the SM slows it."""


VARIANTS = (
    Variant(8, Footprint(4, 218, 46_624), start_us=1.94, tile_us=0.954, crowding=0.29),
    Variant(16, Footprint(4, 254, 51_264), start_us=2.44, tile_us=1.04, crowding=0.339),
    # Its registers keep it alone on an SM, so its crowding cannot be measured.
    Variant(32, Footprint(8, 250, 60_544), start_us=3.76, tile_us=1.41, crowding=1.0),
)
BLOCK_HS = tuple(variant.block_h for variant in VARIANTS)


def variants_for(heads: int, block_h: int | None = None) -> tuple[Variant, ...]:
    """The pinned variant, or all but those whose head tile would be half empty.

    >>> [variant.block_h for variant in variants_for(heads=12)]
    [8, 16]
    """
    if block_h is not None:
        return (VARIANTS[BLOCK_HS.index(block_h)],)
    return tuple(variant for variant in VARIANTS if variant.block_h < 2 * heads) or VARIANTS[:1]
