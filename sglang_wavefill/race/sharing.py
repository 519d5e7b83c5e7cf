"""The race that prices a dense layer's sharing of prefixes, against our own unshared step."""

from collections.abc import Iterable
from dataclasses import dataclass

from sglang_wavefill.ops.dense.sharing.plan import RACED_BATCH, plan_sharing
from sglang_wavefill.ops.dense.spec import SharingSpec
from sglang_wavefill.planner.devices import Gpu

from .base import Race
from .dense import DenseRace, Serving

UNSHARED = "unshared"


@dataclass(frozen=True, kw_only=True)
class SharingRace(Race):
    spec: SharingSpec
    serving: Serving

    def __str__(self) -> str:
        return f"shared prefixes for {self.spec.layer}"


def with_sharing(races: Iterable[DenseRace], gpu: Gpu) -> list[Race]:
    """Return the distinct races, followed by a sharing race for each layer that can share."""
    distinct = [*dict.fromkeys(races)]
    sharing = {
        race.spec: SharingRace(
            spec=SharingSpec(race.spec), engine=race.engine, stock=UNSHARED,
            batches=(RACED_BATCH,), serving=race.serving,
        )
        for race in distinct
        if race.shares and plan_sharing(gpu, race.spec, RACED_BATCH)
    }  # fmt: skip
    return [*distinct, *sharing.values()]
