"""The entries of a tuned table: each is the winner of a race, for one shape and batch."""

import math
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from ..devices import Architecture
from ..grid import Cut, Grid
from ..indexer import Indexer, Tiling, candidate_tilings
from ..layers import DSA_RATIO, MAX_CONTEXT, MAX_HEADS, Layer
from ..variants import variants_for

Width = Annotated[int, Field(ge=0, le=MAX_CONTEXT)]
LEAST_REGISTERS = 64


class Race(BaseModel, frozen=True, extra="forbid"):
    batch: PositiveInt
    use_stock: bool
    """Ours are then still the best of ours, for SGLANG_WAVEFILL_ROUTE=ours."""
    stock: str | None
    """The stock kernel that was raced, if one could be."""
    us: dict[str, PositiveFloat]
    stock_us: dict[str, PositiveFloat]


class Entry(Race, frozen=True):
    """Of an attention layer."""

    heads: Annotated[int, Field(ge=1, le=MAX_HEADS)]
    window: Width
    capacity: Width
    ratio: Literal[0, 1, 4, 128]
    layout: Literal["v4", "dsa", "dsa_bf16"] = "v4"
    variant: str
    cut: Cut

    @property
    def layer(self) -> Layer:
        return Layer(self.heads, self.window, self.capacity, self.ratio, self.layout)

    @property
    def launch(self) -> str:
        return f"{self.variant} {self.cut.brief}"

    def serves(self, layer: Layer | Indexer) -> bool:
        """A C128 list's width is only the context limit, so an entry also serves lower limits."""
        if isinstance(layer, Layer) and layer.kind == "c128" and layer.capacity < self.capacity:
            layer = replace(layer, capacity=self.capacity)
        return layer == self.layer

    def loses_within(self, layer: Layer | Indexer) -> bool:
        """Whether stock wins under a lower context limit, on the contexts that still fit."""
        if isinstance(layer, Indexer) or layer.capacity >= self.capacity:
            return False
        lead = sum(
            weight * (math.log(self.stock_us[contexts.name]) - math.log(self.us[contexts.name]))
            for contexts, weight in layer.context_mix().items()
            if contexts.name in self.us.keys() & self.stock_us.keys()
            and layer.lengths_at(contexts) == self.layer.lengths_at(contexts)
        )
        return lead < 0

    def runs_on(self, sm: Architecture) -> bool:
        return (self.ratio == DSA_RATIO) == (self.layout != "v4") and any(
            variant.name == self.variant
            and Grid(variant, 1, self.layer, self.batch, self.cut).is_legal
            for variant in variants_for(sm, self.heads, layout=self.layout)
        )


class IndexerTrial(BaseModel, frozen=True, extra="forbid"):
    tiling: Tiling
    us: dict[str, PositiveFloat]


class IndexerEntry(Race, frozen=True):
    layer: Indexer
    context_limit: PositiveInt
    """The contexts that it was timed on were cut to this."""
    tiling: Tiling
    trials: list[IndexerTrial] = []
    """Every tiling that was timed. A record for people: no plan reads it."""

    @property
    def launch(self) -> str:
        return str(self.tiling)

    def serves(self, layer: Layer | Indexer) -> bool:
        return layer == self.layer

    def runs_on(self, sm: Architecture) -> bool:
        """Any residency that compiles is right, so a table outlives a change of footprint."""
        residency = self.tiling.ctas_per_sm
        fitting = (replace(t, ctas_per_sm=residency) for t in candidate_tilings(self.layer, sm))
        fits = 1 <= residency <= sm.ctas and self.tiling in fitting
        return fits and self.tiling.max_registers(sm) >= LEAST_REGISTERS
