"""A tuned table's entries for V4's and DSA's attention."""

import math
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from sglang_wavefill.ops.sparse.config import LaunchConfig, SplitConfig, configs_for
from sglang_wavefill.ops.sparse.spec import MAX_HEADS, SparseSpec
from sglang_wavefill.planner.devices import Architecture
from sglang_wavefill.planner.plan import DSA_RATIO, MAX_CONTEXT

from .base import Entry

Width = Annotated[int, Field(ge=0, le=MAX_CONTEXT)]


class SparseEntry(Entry, frozen=True):
    """The tuned launch of a sparse attention layer. `variant` names its `KernelConfig`."""

    stored_in = "entries"

    heads: Annotated[int, Field(ge=1, le=MAX_HEADS)]
    window: Width
    capacity: Width
    ratio: Literal[0, 1, 4, 128]
    layout: Literal["v4", "dsa", "dsa_bf16"] = "v4"
    variant: str
    cut: SplitConfig

    @property
    def spec(self) -> SparseSpec:
        return SparseSpec(self.heads, self.window, self.capacity, self.ratio, self.layout)

    @property
    def launch(self) -> str:
        return f"{self.variant} {self.cut.brief}"

    def serves(self, spec: object) -> bool:
        """Return whether the entry applies to `spec`.

        A C128 list's width is only the context limit, so an entry also serves lower limits.
        """
        if not isinstance(spec, SparseSpec):
            return False
        if spec.kind == "c128" and spec.capacity < self.capacity:
            spec = replace(spec, capacity=self.capacity)
        return spec.as_measured == self.spec

    def loses_within(self, spec: SparseSpec) -> bool:
        """Return whether stock is faster on the contexts that fit `spec`'s lower context limit."""
        if spec.capacity >= self.capacity:
            return False
        lead = sum(
            weight * (math.log(self.stock_us[contexts.name]) - math.log(self.us[contexts.name]))
            for contexts, weight in spec.context_mix().items()
            if contexts.name in self.us.keys() & self.stock_us.keys()
            and spec.lengths_at(contexts) == self.spec.lengths_at(contexts)
        )
        return lead < 0

    def runs_on(self, sm: Architecture) -> bool:
        return (self.ratio == DSA_RATIO) == (self.layout != "v4") and any(
            config.name == self.variant
            and LaunchConfig(config, 1, self.spec, self.batch, self.cut).is_legal
            for config in configs_for(sm, self.heads, layout=self.layout)
        )
