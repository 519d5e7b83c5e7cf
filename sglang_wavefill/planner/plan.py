"""What every operation's plan shares: the `Plan` protocol, limits, routes and tuned choices.

A balanced schedule divides a batch's keys into equal *partitions*, each run by one CTA per head
tile. A *segment* is the share of one request that lies in one partition or split. A request with
several segments leaves a partial result for each in scratch, and a merge combines them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

from sglang_wavefill.errors import BadInput

from .devices import SM90, Gpu
from .waves import Waves

MAX_CONTEXT = 1 << 24
MAX_TOKENS = 16  # A speculative verify has at most this many tokens for one request.
TYPICAL_CONTEXT = 8_192
# A key of the indexer stands for this many tokens of context.
DSA_RATIO, V4_INDEX_RATIO = 1, 4

STATISTICS_BYTES = 8  # Each partial result keeps a log-sum-exp and a scale, in float32.
SEGMENT_BYTES = 512 * 2 + STATISTICS_BYTES  # This holds one head of one sparse segment.
# Scratch takes about 32 MiB out of the engine's small reserve. With fewer segments, some stored
# tuned tables would no longer fit.
SCRATCH_BYTES = 32_640 * SEGMENT_BYTES
# With more, the merge of one long request costs more than its segments gain.
MAX_PARTITIONS = 256


def heads_per_rank(heads: int, tp: int) -> int:
    """Return each tensor-parallel rank's share of the heads. Raises `BadInput` if uneven."""
    if heads % tp:
        raise BadInput(f"--tp {tp} does not divide {heads} heads")
    return heads // tp


@dataclass(frozen=True)
class SchedulerConfig:
    """The settings of the balanced scheduler, all fixed before the lengths are known."""

    partitions: int
    """The batch's keys are divided into this many equal runs, each with a CTA per head tile."""
    min_keys: int = 1
    """A small batch leaves partitions empty, so that the others have about this many keys."""
    change_keys: int = 0
    """A CTA could read this many keys in the time that it takes to change to another request."""


class TunedChoice(NamedTuple):
    """An entry of a tuned table, with the name of the file that holds it."""

    entry: Any
    """Its type depends on the operation that was looked up."""
    file: str


class TunedLookup(Protocol):
    """The view of the tuned tables that plans use, so that operations need not import them."""

    @property
    def by_batch(self) -> Mapping[int, Sequence[TunedChoice]]: ...

    @property
    def awaits_race(self) -> bool: ...

    def find(self, spec: Any, batch: int) -> TunedChoice | None: ...


@dataclass(frozen=True)
class Route:
    """Whether our kernels or the engine's stock ones run a layer, and the reason to show."""

    ours: bool
    reason: str
    awaits_race: bool = False
    """Whether this is only a forecast of what the race will decide, as the server starts."""

    @property
    def name(self) -> Literal["ours", "stock"]:
        return "ours" if self.ours else "stock"


class Spec(Protocol):
    """The shape of one kind of layer, as one rank sees it."""

    @property
    def kind(self) -> str:
        """The name that `--layer` takes, such as `c4` or `window`."""


class Plan(Protocol):
    """The launch chosen for one spec and batch size. Every operation's plan has this form."""

    @property
    def spec(self) -> Spec: ...

    @property
    def label(self) -> str:
        """The name of the layers in a server's status and metrics."""

    @property
    def batch(self) -> int: ...

    @property
    def route(self) -> Route: ...

    @property
    def nsplit(self) -> int:
        """The number of ways that a request's keys are split, rounded up where it varies."""

    @property
    def target_ctas(self) -> int:
        """The TARGET_CTAS override if it is in force, or else the number of CTAs launched."""

    @property
    def waves(self) -> Waves: ...

    def summary(self) -> str:
        """Return the plan in one phrase, for the log and the status."""

    def explain(self) -> str:
        """Return the sentences that `wavefill plan --explain` prints."""

    def as_json(self) -> dict[str, object]:
        """Return the object that `wavefill plan --json` prints."""

    def as_row(self) -> dict[str, object]:
        """Return the cells of the plan's row in `wavefill plan`, by heading."""


FORCED = Route(True, "SGLANG_WAVEFILL_ROUTE=ours")
NOT_RACED = Route(False, "it has not been raced against stock on this GPU")
HOW_TO_FORCE = f"If `wavefill bench` shows a win, set {FORCED.reason}"


def is_measured(gpu: Gpu) -> bool:
    """Return whether the GPU is like the H100 on which the built-in rules were measured."""
    return gpu.architecture == SM90 and gpu.sms == 132


def decide_route(
    gpu: Gpu, spec: Spec, batch: int, on_an_h100: Route, force_ours: bool,
    tuned_tables: TunedLookup | None,
) -> Route:  # fmt: skip
    """Return the route of any operation. It is ours only where that was measured to be no slower.

    `on_an_h100` is what our own measurements give. They decide only for such a card, but for any
    other they are the best forecast of its race.
    """
    if force_ours:
        return FORCED
    if route := tuned_route(tuned_tables.find(spec, batch) if tuned_tables else None, batch):
        return route
    if tuned_tables and tuned_tables.awaits_race:
        reason = f"decided at start; expected {on_an_h100.name}: {on_an_h100.reason}"
        return replace(on_an_h100, reason=reason, awaits_race=True)
    return on_an_h100 if is_measured(gpu) else NOT_RACED


def tuned_route(choice: TunedChoice | None, batch: int) -> Route | None:
    """Return the route that tuning found, or `None` if it timed no stock kernel."""
    if not choice:
        return None
    entry = choice.entry
    when = "when raced" if entry.batch == batch else f"when raced at batch {entry.batch}"
    if entry.use_stock:
        how = "no faster" if entry.batch == batch else "not clearly faster"
        return Route(False, f"{how} than {entry.stock or 'stock'} {when}")
    return Route(True, f"faster than {entry.stock} {when}") if entry.stock else None
