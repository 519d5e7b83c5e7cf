"""A kind of sparse attention layer, and the lengths that a plan for it must be good at."""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from sglang_wavefill.planner.plan import DSA_RATIO, TYPICAL_CONTEXT
from sglang_wavefill.planner.waves import ceil_div

MAX_HEADS = 128
INDEX_WIDTH_GRAIN = 64
# The engine's compress ratio: tokens of context to one entry of the extra cache.
LAYER_KINDS = {0: "swa", 4: "c4", 128: "c128"}
# Of a token in the cache, by layout.
TOKEN_BYTES = {"v4": 584, "dsa": 656, "dsa_bf16": 1_152}
LATENT_DIM, ROPE_DIM = 512, 64
# A list no wider than this is taken for a top-k, which is usually full. A wider one is taken to
# be sized by the context limit, as a C128 list is.
WIDEST_TOP_K = 2_048


class Contexts(NamedTuple):
    """In tokens: of a batch's requests, and of one of them that may be longer."""

    usual: int
    longest: int
    name: str = ""


class Lengths(NamedTuple):
    """The same in keys, which count both of a request's lists."""

    keys: int
    longest: int


TYPICAL = Contexts(TYPICAL_CONTEXT, TYPICAL_CONTEXT, "typical")
# A captured graph cannot know its lengths, so it is priced and tuned on a weighted mix.
CONTEXT_MIX = {
    TYPICAL: 0.6,
    Contexts(512, 512, "short"): 0.1,
    Contexts(65_536, 65_536, "long"): 0.2,
    Contexts(1_024, 1_048_576, "uneven"): 0.1,
}


@dataclass(frozen=True)
class SparseSpec:
    heads: int
    window: int
    """The width of the window's index list."""
    capacity: int = 0
    """A bound on the length of the extra cache's index list, which may be far less."""
    ratio: int = 0
    layout: str = "v4"

    @property
    def kind(self) -> str:
        return LAYER_KINDS[self.ratio] if self.layout == "v4" else "dsa"

    @property
    def layers_per_schedule(self) -> int:
        """About so many of a model's layers are of this kind, and share a step's schedule."""
        return {"swa": 2, "dsa": 60}.get(self.kind, 20)

    @property
    def max_keys(self) -> int:
        return self.window + self.capacity

    def keys_at(self, context: int) -> tuple[int, int]:
        """The lengths of the window's list and the extra one, for a request of that many tokens."""
        extra = min(context // self.ratio, self.capacity) if self.ratio else 0
        return min(context, self.window), extra

    def lengths_at(self, contexts: Contexts) -> Lengths:
        return Lengths(sum(self.keys_at(contexts.usual)), sum(self.keys_at(contexts.longest)))

    def context_mix(self) -> dict[Contexts, float]:
        """Contexts that give the same lengths count as the first of them.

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


def dsa_spec(heads: int, top_k: int, fp8: bool) -> SparseSpec:
    """It has no window: one list holds the keys that the indexer chose."""
    return SparseSpec(heads, 0, top_k, DSA_RATIO, "dsa" if fp8 else "dsa_bf16")


def v4_specs(
    heads: int, ratios: Container[int], top_k: int, context_limit: int, window: int = 128
) -> list[SparseSpec]:
    """One of each kind, with index lists wide enough for the limit. The engine's may be wider."""
    c128_width = ceil_div(context_limit, 128 * INDEX_WIDTH_GRAIN) * INDEX_WIDTH_GRAIN
    capacities = {0: 0, 4: top_k, 128: c128_width}
    return [SparseSpec(heads, window, width, r) for r, width in capacities.items() if r in ratios]
