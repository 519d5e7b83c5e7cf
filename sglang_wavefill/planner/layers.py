"""A kind of sparse attention layer, and the lengths that a plan for it must be good at."""

from collections.abc import Container
from dataclasses import dataclass

from ..errors import BadInput
from .occupancy import ceil_div

TILE_KEYS = 32
MAX_HEADS = 128
MAX_CONTEXT = 1 << 24
INDEX_WIDTH_GRAIN = 64
# The engine's compress ratio: tokens of context to one entry of the extra cache.
LAYER_KINDS = {0: "swa", 4: "c4", 128: "c128"}
TYPICAL_CONTEXT = 8_192
# A captured graph cannot know its lengths, so it is priced on a mix. Each row is a weight, the
# context of most requests, and the context of the longest.
CONTEXT_MIX = (
    (0.7, TYPICAL_CONTEXT, TYPICAL_CONTEXT),
    (0.2, 65_536, 65_536),
    (0.1, TYPICAL_CONTEXT, 262_144),
)


@dataclass(frozen=True)
class Lengths:
    """A batch whose requests have `tiles` tiles each, but for one that has `longest`."""

    tiles: int
    longest: int


@dataclass(frozen=True)
class Layer:
    heads: int
    window: int
    """The width of the window's index list."""
    capacity: int = 0
    """The width of the extra cache's index list: a bound on its length, which may be far less."""
    ratio: int = 0

    @property
    def kind(self) -> str:
        return LAYER_KINDS[self.ratio]

    @property
    def most_tiles(self) -> int:
        return max(ceil_div(self.window, TILE_KEYS) + ceil_div(self.capacity, TILE_KEYS), 1)

    def keys_at(self, context: int) -> tuple[int, int]:
        """The lengths of the window's list and the extra one, for a request of that many tokens."""
        extra = min(context // self.ratio, self.capacity) if self.ratio else 0
        return min(context, self.window), extra

    def tiles_at(self, context: int) -> int:
        return max(sum(ceil_div(keys, TILE_KEYS) for keys in self.keys_at(context)), 1)

    def length_mix(self) -> dict[Lengths, float]:
        """The weight of each batch that is priced. The typical one is first.

        >>> Layer(heads=16, window=128, capacity=512, ratio=4).length_mix().keys()
        dict_keys([Lengths(tiles=20, longest=20)])
        """
        mix: dict[Lengths, float] = {}
        for weight, most, longest in CONTEXT_MIX:
            lengths = Lengths(self.tiles_at(most), self.tiles_at(longest))
            mix[lengths] = mix.get(lengths, 0.0) + weight
        return mix


def heads_per_rank(heads: int, tp: int) -> int:
    if heads % tp:
        raise BadInput(f"--tp {tp} does not divide {heads} heads")
    return heads // tp


def v4_layers(
    heads: int, ratios: Container[int], top_k: int, context_limit: int, window: int = 128
) -> list[Layer]:
    """One of each kind, with index lists as wide as the engine makes them under graphs."""
    c128_width = ceil_div(context_limit, 128 * INDEX_WIDTH_GRAIN) * INDEX_WIDTH_GRAIN
    capacities = {0: 0, 4: top_k, 128: c128_width}
    return [Layer(heads, window, width, r) for r, width in capacities.items() if r in ratios]
