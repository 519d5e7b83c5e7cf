"""Plans the indexer's launch: its key block, its warps and its one full wave of CTAs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, ClassVar, cast

from ..errors import BadInput
from .dense.layers import MAX_TOKENS
from .devices import Architecture, Gpu
from .layers import DSA_RATIO, V4_INDEX_RATIO
from .occupancy import REGISTER_GRAIN, WARP_THREADS, Footprint, Waves, ceil_div, waves
from .pins import NO_PINS, Pins
from .routing import FORCED, Route, is_measured, tuned_route

if TYPE_CHECKING:
    from .tables.entries import IndexerEntry
    from .tables.shelf import Shelf

MAX_HEADS = 64
KEY_BYTES = 132
KEY_BLOCKS, WARP_COUNTS = (64, 128, 256), (4, 8, 16)
WARP_KEYS = 16  # The rows of one MMA.
STAGES = 2  # With four CTAs, an SM then has the 64 KB in flight that saturate an H100's memory.


@dataclass(frozen=True)
class Indexer:
    """Raises `ValueError` for a shape that the kernel does not take."""

    heads: int
    tokens: int = 1
    """Of each request in a step. They share its keys."""
    ratio: int = V4_INDEX_RATIO
    """Tokens of context to a key: 4 for V4, and 1 for DSA."""
    kind: ClassVar[str] = "indexer"

    def __post_init__(self) -> None:
        for name, most in (("heads", MAX_HEADS), ("tokens", MAX_TOKENS)):
            if not 1 <= (count := getattr(self, name)) <= most:
                raise ValueError(f"an indexer with {count} {name} is outside 1 to {most}")
        if self.ratio not in (DSA_RATIO, V4_INDEX_RATIO):
            raise ValueError(f"an indexer's ratio is 1 or 4, not {self.ratio}")

    @property
    def block_h(self) -> int:
        return max(1 << (self.heads - 1).bit_length(), 16)

    @property
    def tokens_at_once(self) -> int:
        """More would leave an SM too few CTAs. Those with the other tokens find the keys in L2."""
        return 3 if self.tokens == 3 else min(self.tokens, 2)

    def __str__(self) -> str:
        return f"{self.heads}-head indexer" + f" verify {self.tokens}" * (self.tokens > 1)


@dataclass(frozen=True)
class Tiling:
    key_block: int
    warps: int
    ctas_per_sm: int

    def max_registers(self, sm: Architecture) -> int:
        """The compiler is held to these, so that the CTAs do fit."""
        threads = self.ctas_per_sm * self.warps * WARP_THREADS
        return min(sm.registers // threads // REGISTER_GRAIN * REGISTER_GRAIN, 255)

    def __str__(self) -> str:
        return f"{self.key_block} keys x {self.warps} warps x {self.ctas_per_sm}"


def footprint(indexer: Indexer, key_block: int, warps: int) -> Footprint:
    """The twin of the kernel's allocations, and the registers that it needs."""
    ring = STAGES * key_block * (KEY_BYTES + 8)
    tokens = 2 * indexer.tokens_at_once * (indexer.block_h * KEY_BYTES + 4)
    return Footprint(warps, 128 if key_block == warps * WARP_KEYS else 255, ring + tokens)


def candidate_tilings(indexer: Indexer, sm: Architecture) -> Iterator[Tiling]:
    """Each pair that fits, with as many CTAs as an SM holds, and the smallest blocks first.

    >>> from .devices import SM90
    >>> [str(tiling) for tiling in candidate_tilings(Indexer(64), SM90)][:3]
    ['64 keys x 4 warps x 4', '128 keys x 8 warps x 2', '128 keys x 4 warps x 2']
    """
    for key_block, warps in product(KEY_BLOCKS, reversed(WARP_COUNTS)):
        resident = footprint(indexer, key_block, warps).ctas_per_sm(sm)
        if resident and warps * WARP_KEYS <= key_block:
            yield Tiling(key_block, warps, resident)


def default_tiling(indexer: Indexer, sm: Architecture, pins: Pins) -> Tiling:
    """Small CTAs hide one another's waits. Raises `BadInput` if the pins leave none."""
    for tiling in candidate_tilings(indexer, sm):
        pairs = (pins.key_block, tiling.key_block), (pins.indexer_warps, tiling.warps)
        if all(pin in (None, value) for pin, value in pairs):
            return tiling
    raise BadInput(
        f"{pins.of_indexer} does not fit the {indexer} on {sm.name}: key_block and warps may be "
        + ", ".join(f"({t.key_block}, {t.warps})" for t in candidate_tilings(indexer, sm))
    )


@dataclass(frozen=True)
class IndexerPlan:
    gpu: Gpu
    indexer: Indexer
    batch: int
    tiling: Tiling
    route: Route
    table: str | None = None
    """The tuned table that the tiling came from."""

    @property
    def parts(self) -> int:
        return max(self.gpu.sms * self.tiling.ctas_per_sm // self._token_groups, 1)

    @property
    def ctas(self) -> int:
        return self.parts * self._token_groups

    @property
    def target_ctas(self) -> int:
        return self.ctas

    @property
    def nsplit(self) -> int:
        """Parts for each request, rounded up. A long one takes them from the short ones."""
        return ceil_div(self.parts, self.batch)

    @property
    def waves(self) -> Waves:
        return waves(self.ctas, self.gpu.sms, self.tiling.ctas_per_sm)

    @property
    def _token_groups(self) -> int:
        return ceil_div(self.indexer.tokens, self.indexer.tokens_at_once)

    def summary(self) -> str:
        if not self.route.ours:
            return f"indexer stock ({self.route.reason})"
        return (
            f"indexer NSPLIT={self.nsplit} TARGET_CTAS={self.ctas} waves={self.waves.count} "
            f"({self.waves.utilization:.0%} full) "
            f"[{self.tiling}, {'tuned' if self.table else 'not tuned'}]"
        )

    def explain(self) -> str:
        tiling = self.tiling
        return (
            f"The keys of {self.batch} requests are cut into {self.parts} equal parts at replay, "
            f"in blocks of {tiling.key_block}. That is {self.ctas} CTAs of {tiling.warps} warps, "
            f"one wave of {self.gpu.sms} SMs x {tiling.ctas_per_sm}. "
            f"Chosen by {self.table or 'the default rule'}. "
            f"Runs on {'our kernel' if self.route.ours else 'stock'}: {self.route.reason}."
        )


def choose_indexer_route(
    gpu: Gpu, indexer: Indexer, batch: int, force_ours: bool = False, shelf: "Shelf | None" = None
) -> Route:
    if force_ours:
        return FORCED
    if route := tuned_route(shelf.find(indexer, batch) if shelf else None, batch):
        return route
    if is_measured(gpu):
        return Route(True, "on average faster than DeepGEMM on an H100")
    return Route(True, "unmeasured GPU, and on average faster than stock on an H100")


def plan_indexer(
    gpu: Gpu, indexer: Indexer, batch: int, pins: Pins = NO_PINS, shelf: "Shelf | None" = None
) -> IndexerPlan:
    """Never reads lengths. Under a pin, or at another batch, a tuned entry gives only the route."""
    if batch < 1:
        raise ValueError(f"batch must be at least 1, not {batch}")
    route = choose_indexer_route(gpu, indexer, batch, pins.force_ours, shelf)
    tuned = shelf.find(indexer, batch) if shelf else None
    if tuned and tuned.entry.batch == batch and not (pins.key_block or pins.indexer_warps):
        return IndexerPlan(
            gpu, indexer, batch, cast("IndexerEntry", tuned.entry).tiling, route, tuned.file
        )
    return IndexerPlan(gpu, indexer, batch, default_tiling(indexer, gpu.architecture, pins), route)
