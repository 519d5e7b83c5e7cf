"""The route of each kind of dense layer at each batch size, for a server and for its check."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from sglang_wavefill.ops.dense.plan import plan_dense
from sglang_wavefill.ops.dense.sharing.plan import sharing_costs
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import HOW_TO_FORCE, Route, Spec, TunedChoice
from sglang_wavefill.race.base import MAX_RACED_BATCH
from sglang_wavefill.tables.lookup import TunedTables

NO_RACE = "a kernel whose call we lack"
"""Stands for the stock kernel of a spec that is not raced. No entry was timed against it."""


@dataclass(frozen=True)
class DenseRoutes:
    """A server's tuned tables, as the `TunedLookup` of its dense layers, and what they decide."""

    gpu: Gpu
    overrides: Overrides
    tuned_tables: TunedTables
    max_requests: int
    triton_specs: Collection[DenseSpec]
    """The specs whose stock kernel is the engine's Triton one."""

    @property
    def by_batch(self) -> Mapping[int, Sequence[TunedChoice]]:
        return self.tuned_tables.by_batch

    @property
    def awaits_race(self) -> bool:
        return self.tuned_tables.awaits_race

    def find(self, spec: Spec, batch: int) -> TunedChoice | None:
        """Look up a batch. One past the request limit, or too large to race, follows the last."""
        find = self.tuned_tables.find
        if not isinstance(spec, DenseSpec):
            return find(spec, batch)
        batch = min(batch, self.max_requests)
        return find(spec, batch) or find(spec, min(batch, MAX_RACED_BATCH))

    def at(self, spec: DenseSpec, batch: int) -> Route:
        is_triton = spec in self.triton_specs
        return plan_dense(self.gpu, spec, batch, self.overrides, self, is_triton).route

    def why_stock(self, spec: DenseSpec) -> str | None:
        """Return why no batch of the spec is ours, or `None` if one is, or may be once raced."""
        routes = self._every_route(spec)
        if any(route.ours or route.awaits_race for route in routes):
            return None
        return f"{routes[0].reason}. {HOW_TO_FORCE}"

    def all_ours(self, specs: Iterable[DenseSpec]) -> bool:
        return all(route.ours for spec in specs for route in self._every_route(spec))

    def overrides_for(self, specs: Iterable[DenseSpec]) -> Overrides:
        """Return the overrides, without sharing and its scratch if none of the specs will share."""
        full = (spec for spec in specs if not spec.window)
        shares = any(sharing_costs(self.gpu, spec, self.overrides, self) for spec in full)
        return self.overrides if shares else self.overrides.unshared

    def _every_route(self, spec: DenseSpec) -> list[Route]:
        """Return the routes at both ends and at the tuned sizes, one of which any batch follows."""
        tuned = (batch for batch in self.by_batch if batch < self.max_requests)
        return [self.at(spec, batch) for batch in sorted({1, *tuned, self.max_requests})]
