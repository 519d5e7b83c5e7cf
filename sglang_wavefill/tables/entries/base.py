"""What every entry of a tuned table holds, and the rule by which ours wins a race."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, PositiveFloat, PositiveInt

from sglang_wavefill.planner.devices import Architecture

# A lead of less than this is a tie, which goes to stock.
TIE = 0.01
Times = dict[str, PositiveFloat]
"""Microseconds for one layer, by the name of the contexts that were timed."""


class Entry(BaseModel, frozen=True, extra="forbid"):
    """The times of our best launch and of the stock kernel, at one batch size."""

    stored_in: ClassVar[str]
    """The field of `TunedTable` that lists such entries."""

    batch: PositiveInt
    use_stock: bool
    """Whether stock won. Our best launch is kept anyway, for SGLANG_WAVEFILL_ROUTE=ours."""
    stock: str | None
    """The name of the stock kernel that was timed, or `None` if it could not run."""
    us: Times
    stock_us: Times

    @property
    @abstractmethod
    def spec(self) -> Any:
        """The shape that was timed."""

    @property
    @abstractmethod
    def launch(self) -> str:
        """Our best launch, in a few words."""

    @abstractmethod
    def runs_on(self, sm: Architecture) -> bool:
        """Return whether the stored launch is legal on the architecture."""

    def serves(self, spec: object) -> bool:
        return bool(spec == self.spec)

    def loses_within(self, spec: Any) -> bool:
        """Return whether stock is faster on those of the timed contexts that `spec` can meet."""
        return False

    @property
    def speedup(self) -> float | None:
        """Stock's time over ours on the typical contexts, which are listed first."""
        name = next(iter(self.stock_us), None)
        return self.stock_us[name] / self.us[name] if name in self.us else None


def mean_us(weights: Mapping[str, float], us: Times, extra_us: float = 0.0) -> float:
    """Return the weighted geometric mean over the contexts that were timed, each with `extra_us`.

    >>> round(mean_us({"typical": 2, "long": 1, "short": 5}, {"typical": 9, "long": 79}, 1), 9)
    20.0
    """
    total = sum(weights[name] * math.log(time + extra_us) for name, time in us.items())
    return math.exp(total / sum(weights[name] for name in us))


def stock_wins(
    weights: Mapping[str, float], us: Times, stock_us: Times, extra_us: float = 0.0
) -> bool:
    """Return whether a batch goes to stock, given the contexts' weights with the typical first.

    We must lead on the weighted geometric mean, and may not trail on the typical contexts. Each of
    our times is charged `extra_us`, for its share of the work that is done once a step.

    >>> weights, stock = {"typical": 0.8, "long": 0.2}, {"typical": 10, "long": 100}
    >>> [stock_wins(weights, {"typical": us, "long": 90}, stock) for us in (9, 10, 10.2)]
    [False, False, True]
    >>> stock_wins(weights, stock, stock)
    True
    """
    speedups = {name: stock_us[name] / (us[name] + extra_us) for name in weights}
    typical, *_ = speedups.values()
    return math.log(mean_us(weights, speedups)) < TIE or math.log(typical) < -TIE
