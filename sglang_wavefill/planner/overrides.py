"""An operator's overrides of the planner, which messages and docs call pins."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .devices import Gpu
from .waves import ceil_div

SAMPLE_BATCHES = (1, 8, 16, 32, 48, 64, 80, 96, 128, 192, 256)


@dataclass(frozen=True)
class Overrides:
    """Launch parameters that an operator has fixed. `None` leaves one to the planner."""

    nsplit: int | None = None
    target_ctas: int | None = None
    block_h: int | None = None
    ctas_per_sm: int | None = None
    force_ours: bool = False
    share_prefixes: bool = True
    key_block: int | None = None
    indexer_warps: int | None = None
    """This and `key_block` apply only to the indexer, which ignores the other parameters."""

    @property
    def override_tables(self) -> bool:
        """Whether an attention parameter is fixed, so that tuned launches no longer apply."""
        return any((self.nsplit, self.target_ctas, self.block_h, self.ctas_per_sm))

    @cached_property
    def unshared(self) -> "Overrides":
        return replace(self, share_prefixes=False)

    @property
    def of_indexer(self) -> str:
        """The indexer's overrides as `NAME=value` words, or empty if there are none."""
        return _listed(INDEXER_BLOCK=self.key_block, INDEXER_WARPS=self.indexer_warps)

    def __str__(self) -> str:
        """List the overrides of the attention cost model, by the names that operators know."""
        overrides = _listed(NSPLIT=self.nsplit, TARGET_CTAS=self.target_ctas, BLOCK_H=self.block_h)
        return overrides + (" (NSPLIT wins)" if self.nsplit and self.target_ctas else "")

    def target_or(self, ctas: int) -> int:
        """Return the TARGET_CTAS to report: the override if it is in force, or else `ctas`."""
        return self.target_ctas if self.target_ctas and not self.nsplit else ctas

    def nsplit_for(self, ctas_per_split: int) -> int | None:
        """Return the NSPLIT that the overrides ask for, or `None` if the planner may choose."""
        return self.nsplit or ceil_div(self.target_ctas or 0, ctas_per_split) or None


NO_OVERRIDES = Overrides()


def _listed(**overrides: int | None) -> str:
    return " ".join(f"{name}={value}" for name, value in overrides.items() if value)


def indexer_overrides_warning(overrides: Overrides) -> str:
    return f"pinned {overrides.of_indexer} overrides the indexer's plan"


def overrides_warning(
    overrides: Overrides,
    gpu: Gpu,
    specs: Iterable[Any],
    cost: Callable[[Gpu, Any, int, Overrides], float],
) -> str:
    """Return a warning that says how much the overrides are predicted to slow attention.

    `cost` is the `cost_of_overrides` of the operation that the specs belong to.
    """
    ratios = {
        (spec.kind, batch): cost(gpu, spec, batch, overrides)
        for spec in specs
        for batch in SAMPLE_BATCHES
    }
    mean = statistics.geometric_mean(ratios.values())
    (kind, batch), worst = max(ratios.items(), key=lambda item: item[1])
    return (
        f"pinned {overrides} overrides the planner; predicted attention time is "
        f"{mean - 1:+.0%} on average, and {worst - 1:+.0%} at worst ({kind}, batch {batch})"
    )
