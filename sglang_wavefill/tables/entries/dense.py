"""A tuned table's entries for dense attention, and for its sharing of prefixes."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from sglang_wavefill.ops.dense.plan import max_partitions
from sglang_wavefill.ops.dense.spec import DenseSpec, SharingSpec
from sglang_wavefill.planner.devices import Architecture
from sglang_wavefill.planner.overrides import NO_OVERRIDES

from .base import Entry


class DenseEntry(Entry, frozen=True):
    """The tuned launch of a dense attention layer."""

    stored_in = "dense_entries"

    layer: DenseSpec
    parts: PositiveInt

    @property
    def spec(self) -> DenseSpec:
        return self.layer

    @property
    def launch(self) -> str:
        return f"{self.parts} parts"

    def runs_on(self, sm: Architecture) -> bool:
        return self.parts <= max_partitions(self.layer, NO_OVERRIDES)


class SharingEntry(Entry, frozen=True):
    """The costs by which a step decides to share. Its stock kernel is ours, without sharing."""

    stored_in = "sharing_entries"

    layer: DenseSpec
    tall_cost: PositiveFloat
    reread_cost: NonNegativeFloat
    fixed_cost: NonNegativeFloat

    @property
    def spec(self) -> SharingSpec:
        return SharingSpec(self.layer)

    @property
    def launch(self) -> str:
        return f"a shared key costs {self.tall_cost:.2f} reads"

    def runs_on(self, sm: Architecture) -> bool:
        return True
