"""What every operation's plan shares: its limits, its route, and the lookup of tuned choices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from sglang_wavefill.errors import BadInput

from .devices import SM90, Gpu

MAX_CONTEXT = 1 << 24
MAX_TOKENS = 16  # Of one request, in a verify.
TYPICAL_CONTEXT = 8_192
DSA_RATIO, V4_INDEX_RATIO = 1, 4


def heads_per_rank(heads: int, tp: int) -> int:
    if heads % tp:
        raise BadInput(f"--tp {tp} does not divide {heads} heads")
    return heads // tp


STATISTICS_BYTES = 8  # A log-sum-exp and a factor, in float32.
PIECE_BYTES = 512 * 2 + STATISTICS_BYTES  # One head of one piece in scratch.
# About 32 MiB, out of the engine's small reserve. With fewer pieces, some stored tuned tables
# would no longer fit.
SCRATCH_BYTES = 32_640 * PIECE_BYTES
MAX_PARTS = 256


class TunedChoice(NamedTuple):
    entry: Any
    """The tuned table's entry, whose type is that of the operation that was looked up."""
    file: str


class TunedLookup(Protocol):
    """What a plan needs of the tuned tables, which import the operations and not the reverse."""

    @property
    def by_batch(self) -> Mapping[int, Sequence[TunedChoice]]: ...

    def find(self, layer: Any, batch: int) -> TunedChoice | None: ...


@dataclass(frozen=True)
class Route:
    ours: bool
    reason: str

    @property
    def name(self) -> Literal["ours", "stock"]:
        return "ours" if self.ours else "stock"


FORCED = Route(True, "SGLANG_WAVEFILL_ROUTE=ours")
HOW_TO_FORCE = f"If `wavefill bench` shows a win, set {FORCED.reason}"


def is_measured(gpu: Gpu) -> bool:
    return gpu.architecture == SM90 and gpu.sms == 132


def tuned_route(tuned: TunedChoice | None, batch: int) -> Route | None:
    """`None` if no stock kernel was raced."""
    if not tuned:
        return None
    entry = tuned.entry
    when = "when tuned" if entry.batch == batch else f"when tuned at batch {entry.batch}"
    if entry.use_stock:
        return Route(False, f"{entry.stock or 'stock'} was faster {when}")
    return Route(True, f"faster than {entry.stock} {when}") if entry.stock else None


def unmeasured_warning(gpu: Gpu, tunable: bool) -> str:
    advice = "Measure it with `wavefill tune`" if tunable else "Compare by `wavefill bench`"
    return f"{gpu} is unmeasured, so plans are estimates. {advice}"
