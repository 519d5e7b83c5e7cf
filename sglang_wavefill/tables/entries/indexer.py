"""A tuned table's entries for the indexer."""

from dataclasses import replace

from pydantic import BaseModel, PositiveInt

from sglang_wavefill.ops.indexer.config import KernelConfig, candidate_configs
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.planner.devices import Architecture

from .base import Entry, Times

MIN_REGISTERS = 64


class IndexerTrial(BaseModel, frozen=True, extra="forbid"):
    """The microseconds of one indexer config, by the name of the contexts."""

    tiling: KernelConfig
    us: Times


class IndexerEntry(Entry, frozen=True):
    """The tuned config of an indexer."""

    stored_in = "indexer_entries"

    layer: IndexerSpec
    context_limit: PositiveInt
    """The limit, in tokens, to which the timed contexts were shortened."""
    tiling: KernelConfig
    trials: tuple[IndexerTrial, ...] = ()
    """Every config that was timed. It is a record for people, and no plan reads it."""

    @property
    def spec(self) -> IndexerSpec:
        return self.layer

    @property
    def launch(self) -> str:
        return str(self.tiling)

    def runs_on(self, sm: Architecture) -> bool:
        """Return whether the stored config is legal on the architecture.

        Any residency that compiles is correct, so a table outlives a change in resource usage.
        """
        residency = self.tiling.ctas_per_sm
        fitting = (replace(t, ctas_per_sm=residency) for t in candidate_configs(self.spec, sm))
        fits = 1 <= residency <= sm.ctas and self.tiling in fitting
        return fits and self.tiling.max_registers(sm) >= MIN_REGISTERS
