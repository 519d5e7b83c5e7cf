"""The shape of a sparse attention layer, and the context lengths that its plans are judged on."""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from sglang_wavefill.planner.plan import DSA_RATIO, TYPICAL_CONTEXT
from sglang_wavefill.planner.waves import ceil_div

MAX_HEADS = 128
INDEX_WIDTH_GRAIN = 64
# V4's layer kinds go by compress ratio, the tokens of context to one entry of the extra cache.
LAYER_KINDS = {0: "swa", 4: "c4", 128: "c128"}
# V4.1's layers compress less, but each attends to a window and a top-k, as a c4 layer does.
LOW_RATIO_KINDS = {1: "c1", 2: "c2"}
TOP_K_RATIO = 4
# A token takes this many bytes of the cache in each layout.
TOKEN_BYTES = {"v4": 584, "dsa": 656, "dsa_bf16": 1_152}
LATENT_DIM, ROPE_DIM = 512, 64
# A list no wider than this is taken for a top-k, which is usually full. A wider one is taken to
# be sized by the context limit, as a C128 list is.
WIDEST_TOP_K = 2_048


class Contexts(NamedTuple):
    """A batch's context lengths in tokens: that of most requests, and that of the longest."""

    usual: int
    longest: int
    name: str = ""


class Lengths(NamedTuple):
    """Key counts, over both index lists: that of most requests, and that of the longest."""

    keys: int
    longest: int


TYPICAL = Contexts(TYPICAL_CONTEXT, TYPICAL_CONTEXT, "typical")
# A captured graph cannot know its lengths, so it is planned and tuned on a weighted mix.
CONTEXT_MIX = {
    TYPICAL: 0.6,
    Contexts(512, 512, "short"): 0.1,
    Contexts(65_536, 65_536, "long"): 0.2,
    Contexts(1_024, 1_048_576, "uneven"): 0.1,
}


@dataclass(frozen=True)
class SparseSpec:
    """The shape of one kind of sparse attention layer, as one rank sees it.

    A request attends to two index lists: one into the sliding window's cache, and one into an extra
    cache. `ratio` is the tokens of context to one entry of that cache, or 0 if there is none.
    """

    heads: int
    window: int
    """The width of the window's index list, in keys."""
    capacity: int = 0
    """The most keys in the extra cache's index list. A request may have far fewer."""
    ratio: int = 0
    layout: str = "v4"

    @property
    def kind(self) -> str:
        return LAYER_KINDS[self.ratio] if self.layout == "v4" else "dsa"

    @property
    def as_measured(self) -> "SparseSpec":
        """The spec under which layers like this one are timed, tuned and routed."""
        return self

    @property
    def layers_per_schedule(self) -> int:
        """The approximate number of a model's layers of this kind, which share a schedule."""
        return {"swa": 2, "dsa": 60}.get(self.kind, 20)

    @property
    def max_keys(self) -> int:
        return self.window + self.capacity

    def keys_at(self, context: int) -> tuple[int, int]:
        """Return the lengths of the window's list and the extra one, at `context` tokens."""
        extra = min(context // self.ratio, self.capacity) if self.ratio else 0
        return min(context, self.window), extra

    def lengths_at(self, contexts: Contexts) -> Lengths:
        """Convert context lengths in tokens to key counts."""
        return Lengths(sum(self.keys_at(contexts.usual)), sum(self.keys_at(contexts.longest)))

    def context_mix(self) -> dict[Contexts, float]:
        """Return each context's weight. Those with equal key counts are merged into the first.

        >>> mix = SparseSpec(heads=16, window=128, capacity=512, ratio=4).context_mix()
        >>> {contexts.name: round(weight, 2) for contexts, weight in mix.items()}
        {'typical': 0.8, 'short': 0.1, 'uneven': 0.1}
        """
        firsts: dict[Lengths, Contexts] = {}
        mix: dict[Contexts, float] = {}
        for contexts, weight in CONTEXT_MIX.items():
            first = firsts.setdefault(self.lengths_at(contexts), contexts)
            mix[first] = mix.get(first, 0.0) + weight
        return mix


@dataclass(frozen=True)
class LowRatioSpec(SparseSpec):
    """A c1 or c2 layer of V4.1. The kernels treat it as a c4 layer, so its `ratio` is 4.

    `own_ratio` is its real compress ratio, by which its top-k list fills at a shorter context.

    >>> c1 = LowRatioSpec.like(SparseSpec(16, window=128, capacity=512, ratio=4), 1)
    >>> c1.kind, c1.keys_at(400), c1.as_measured.keys_at(400)
    ('c1', (128, 400), (128, 100))
    """

    own_ratio: int = 1

    @classmethod
    def like(cls, c4: SparseSpec, ratio: int) -> "LowRatioSpec":
        return cls(c4.heads, c4.window, c4.capacity, TOP_K_RATIO, own_ratio=ratio)

    @property
    def kind(self) -> str:
        return LOW_RATIO_KINDS[self.own_ratio]

    @property
    def as_measured(self) -> SparseSpec:
        return SparseSpec(self.heads, self.window, self.capacity, TOP_K_RATIO)

    def keys_at(self, context: int) -> tuple[int, int]:
        return min(context, self.window), min(context // self.own_ratio, self.capacity)


def dsa_spec(heads: int, top_k: int, fp8: bool) -> SparseSpec:
    """Return the spec of a DSA layer, which has no window and one list of the indexer's top-k."""
    return SparseSpec(heads, 0, top_k, DSA_RATIO, "dsa" if fp8 else "dsa_bf16")


def v4_specs(
    heads: int, ratios: Container[int], top_k: int, context_limit: int, window: int = 128
) -> list[SparseSpec]:
    """Return a spec for each of V4's or V4.1's `ratios`, with lists sized for the context limit.

    The engine's own lists may be wider.
    """
    c128_width = ceil_div(context_limit, 128 * INDEX_WIDTH_GRAIN) * INDEX_WIDTH_GRAIN
    capacities = {0: 0, 4: top_k, 128: c128_width}
    specs = {ratio: SparseSpec(heads, window, width, ratio) for ratio, width in capacities.items()}
    specs |= {ratio: LowRatioSpec.like(specs[TOP_K_RATIO], ratio) for ratio in LOW_RATIO_KINDS}
    return [spec for ratio, spec in specs.items() if ratio in ratios]
