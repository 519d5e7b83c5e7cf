"""What every operation's plan shares: its limits, its route, and the lookup of tuned choices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from sglang_wavefill.errors import BadInput

from .devices import SM90, Gpu
from .waves import Waves

MAX_CONTEXT = 1 << 24
MAX_TOKENS = 16  # Of one request, in a verify.
TYPICAL_CONTEXT = 8_192
DSA_RATIO, V4_INDEX_RATIO = 1, 4


def heads_per_rank(heads: int, tp: int) -> int:
    if heads % tp:
        raise BadInput(f"--tp {tp} does not divide {heads} heads")
    return heads // tp


STATISTICS_BYTES = 8  # A log-sum-exp and a factor, in float32.
SEGMENT_BYTES = 512 * 2 + STATISTICS_BYTES  # One head of one piece in scratch.
# About 32 MiB, out of the engine's small reserve. With fewer pieces, some stored tuned tables
# would no longer fit.
SCRATCH_BYTES = 32_640 * SEGMENT_BYTES
# With more, the merge of one long request costs more than its segments gain.
MAX_PARTS = 256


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
    entry: Any
    """The tuned table's entry, whose type is that of the operation that was looked up."""
    file: str


class TunedLookup(Protocol):
    """What a plan needs of the tuned tables, which import the operations and not the reverse."""

    @property
    def by_batch(self) -> Mapping[int, Sequence[TunedChoice]]: ...

    def find(self, spec: Any, batch: int) -> TunedChoice | None: ...


@dataclass(frozen=True)
class Route:
    ours: bool
    reason: str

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
HOW_TO_FORCE = f"If `wavefill bench` shows a win, set {FORCED.reason}"


def is_measured(gpu: Gpu) -> bool:
    return gpu.architecture == SM90 and gpu.sms == 132


def tuned_route(choice: TunedChoice | None, batch: int) -> Route | None:
    """`None` if no stock kernel was raced."""
    if not choice:
        return None
    entry = choice.entry
    when = "when tuned" if entry.batch == batch else f"when tuned at batch {entry.batch}"
    if entry.use_stock:
        return Route(False, f"{entry.stock or 'stock'} was faster {when}")
    return Route(True, f"faster than {entry.stock} {when}") if entry.stock else None


def unmeasured_warning(gpu: Gpu, tunable: bool) -> str:
    advice = "Measure it with `wavefill tune`" if tunable else "Compare by `wavefill bench`"
    return f"{gpu} is unmeasured, so plans are estimates. {advice}"
