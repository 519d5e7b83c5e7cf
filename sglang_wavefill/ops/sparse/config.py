"""The sparse kernel's compile-time configurations, and the ways to split a batch among CTAs."""

from dataclasses import dataclass, replace

from sglang_wavefill.planner.devices import SM90, Architecture
from sglang_wavefill.planner.plan import MAX_PARTITIONS, SCRATCH_BYTES, SEGMENT_BYTES
from sglang_wavefill.planner.waves import ResourceUsage, ceil_div

from .spec import SparseSpec

COPY_WARPS = 4
# The balanced schedule charges this for each change of request: its queries, and its results.
CHANGE_TILES = 1

MAX_NSPLIT = 256
# The balanced schedule has a buffer of fixed size, and counts tiles in 32 bits.
MAX_BALANCED_BATCH = 4_096
MAX_BALANCED_TILES = 1 << 30


@dataclass(frozen=True)
class CtaCost:
    """The fitted times of one CTA that has an SM to itself, in microseconds."""

    start_us: float
    """The fixed cost: loading lengths, then slots, then the first rows, and the final stores."""
    tile_us: float
    change_us: float
    """The cost of moving on to another request."""
    contention: float = 1.0
    """The share of a second CTA's time that it adds. Unfitted where sm90 holds only one."""


@dataclass(frozen=True)
class KernelConfig:
    """The compile-time parameters of one binary of the kernel, with its resources and costs."""

    name: str
    """The name that tuned tables and results store, as `variant`."""
    block_h: int
    """Query heads per CTA."""
    warps: int
    """The warps that compute attention. `COPY_WARPS` more load their keys."""
    tile_keys: int
    stages: int
    max_registers: int
    resource_usage: ResourceUsage
    """The usage as compiled for sm90. A server replaces it with that of its loaded binary."""
    cta_cost: CtaCost
    layout: str = "v4"

    @property
    def wgmma(self) -> bool:
        return self.name.startswith("wgmma")

    def tiles(self, keys: int) -> int:
        """Return the number of tiles that cover `keys`. An empty request still takes one."""
        return max(ceil_div(keys, self.tile_keys), 1)


def _v4_config(name: str, block_h: int, warps: int, stages: int, shared_bytes: int) -> KernelConfig:
    tile_keys = 64 if name.startswith("wgmma") else 32
    # These fill an sm90 SM: with two CTAs of four attending warps, or one of eight.
    registers = 128 if warps == 4 else 168
    resource_usage = ResourceUsage(warps + COPY_WARPS, registers, shared_bytes)
    return KernelConfig(
        name, block_h, warps, tile_keys, stages, registers, resource_usage, _CTA_COSTS[name]
    )


_CTA_COSTS = {
    "mma8": CtaCost(start_us=1.88, tile_us=0.848, change_us=0.815, contention=0.432),
    "mma16": CtaCost(start_us=2.24, tile_us=0.957, change_us=0.983, contention=0.448),
    "mma32": CtaCost(start_us=2.67, tile_us=1.71, change_us=0.0),
    "wgmma16": CtaCost(start_us=2.76, tile_us=1.64, change_us=1.13),
    "wgmma32": CtaCost(start_us=3.32, tile_us=2.07, change_us=1.4),
    "wgmma64": CtaCost(start_us=4.75, tile_us=3.23, change_us=3.25),
}
V4_CONFIGS = {
    config.name: config
    for config in (
        _v4_config("mma8", block_h=8, warps=4, stages=2, shared_bytes=56_680),
        _v4_config("mma16", block_h=16, warps=4, stages=2, shared_bytes=69_512),
        _v4_config("mma32", block_h=32, warps=8, stages=2, shared_bytes=95_176),
        _v4_config("wgmma16", block_h=16, warps=8, stages=2, shared_bytes=177_800),
        _v4_config("wgmma32", block_h=32, warps=8, stages=2, shared_bytes=204_488),
        _v4_config("wgmma64", block_h=64, warps=8, stages=1, shared_bytes=216_136),
    )
}
BLOCK_HS = tuple(sorted({config.block_h for config in V4_CONFIGS.values()}))


def _for_dsa(name: str, shared_bytes: int, **fitted: float) -> KernelConfig:
    """Derive a config for DSA's FP8 rows from V4's, whose costs stand unless `fitted` anew."""
    like = V4_CONFIGS[name]
    resource_usage = replace(like.resource_usage, shared_bytes=shared_bytes)
    return replace(
        like, resource_usage=resource_usage, cta_cost=replace(like.cta_cost, **fitted), layout="dsa"
    )


def _for_bf16(name: str, shared_bytes: int, **fitted: float) -> KernelConfig:
    """Derive a config for DSA's bf16 rows. They are twice as long, so tiles have half the keys."""
    config = _for_dsa(name, shared_bytes, **fitted)
    return replace(config, tile_keys=16, stages=3, layout="dsa_bf16")


_DSA_CONFIGS = (
    _for_dsa("mma8", 59_752, start_us=2.28, tile_us=0.875, contention=0.598),
    _for_dsa("mma16", 75_144, start_us=2.54, tile_us=1.17, contention=0.6),
    _for_dsa("wgmma16", 180_872, start_us=3.8, tile_us=1.82),
    _for_dsa("wgmma32", 209_608, start_us=3.97, tile_us=2.12),
    _for_dsa("wgmma64", 224_840, start_us=4.85, tile_us=3.56),
    _for_bf16("mma8", 69_192, start_us=2.91, tile_us=0.421, contention=0.47),
    _for_bf16("mma16", 80_744, start_us=2.61, tile_us=0.589, contention=0.627),
)
ALL_CONFIGS = (*V4_CONFIGS.values(), *_DSA_CONFIGS)
_ON_SM90 = ("mma8", "mma16", "wgmma16", "wgmma32", "wgmma64")
_ELSEWHERE = ("mma8", "mma16", "mma32")


def configs_for(
    sm: Architecture, heads: int, block_h: int | None = None, layout: str = "v4"
) -> tuple[KernelConfig, ...]:
    """Return the configs that the planner may choose among, for an architecture and head count.

    With `block_h`, they are those nearest to it. Without, they are all but those whose head tile
    would be at least half empty.

    >>> from sglang_wavefill.planner.devices import SM120
    >>> [config.name for config in configs_for(SM90, heads=12)]
    ['mma8', 'mma16', 'wgmma16']
    >>> [config.name for config in configs_for(SM120, heads=64, block_h=64)]
    ['mma32']
    """
    names = _ON_SM90 if sm == SM90 else _ELSEWHERE
    offered = tuple(each for each in ALL_CONFIGS if each.name in names and each.layout == layout)
    if block_h is not None:
        return tuple(v for v in offered if v.block_h == min(block_h, offered[-1].block_h))
    return tuple(config for config in offered if config.block_h < 2 * heads) or offered[:1]


@dataclass(frozen=True)
class SplitConfig:
    """How a batch's key tiles are divided among CTAs. Tuned tables store its fields, as `cut`.

    A uniform split gives each request `nsplit` CTAs per head tile. A tail split does so for all but
    the first `whole` requests. A balanced split, which has `parts`, ignores the requests' bounds.
    """

    nsplit: int = 1
    tiles_per_split: int = 1
    """The fewest tiles that are worth a CTA. Short requests leave the other CTAs idle."""
    whole: int = 0
    """The number of leading requests that are not split. They fill whole waves."""
    parts: int = 0
    """The number of equal partitions of all the batch's tiles, or 0 if it is not balanced."""
    one_launch: bool = False
    """Whether the merge is fused: the last CTA to finish a request merges it."""

    @property
    def family(self) -> str:
        return "balanced" if self.parts else "tail" if self.whole else "uniform"

    @property
    def brief(self) -> str:
        """The short name that logs and tables show, in which `+join` marks a fused merge.

        >>> SplitConfig(nsplit=5, whole=132, one_launch=True).brief
        'tail+join'
        """
        return self.family + ("+join" if self.one_launch else "")

    def partial_rows(self, batch: int) -> int:
        """Return how many partial results, each of all heads, the launch may leave in scratch."""
        return 2 * self.parts or ((batch - self.whole) * self.nsplit if self.nsplit > 1 else 0)


@dataclass(frozen=True)
class LaunchConfig:
    """Everything about a launch that is settled before its tensors are known."""

    config: KernelConfig
    ctas_per_sm: int
    spec: SparseSpec
    batch: int
    split: SplitConfig
    merge_chunk: int | None = None
    """Splits that the merge loads at once. Any of `MERGE_CHUNKS` is right, and `None` fastest."""

    @property
    def head_tiles(self) -> int:
        return ceil_div(self.spec.heads, self.config.block_h)

    @property
    def nsplit(self) -> int:
        """The splits of each request, or if balanced the partitions per request, rounded up."""
        return ceil_div(self.split.parts, self.batch) or self.split.nsplit

    @property
    def ctas(self) -> int:
        return self.head_tiles * (self.split.parts or self.split.whole + self._splits)

    @property
    def scratch_bytes(self) -> int:
        return self.split.partial_rows(self.batch) * self.spec.heads * SEGMENT_BYTES

    @property
    def is_legal(self) -> bool:
        """Whether it fits the kernels' limits and a decoder's scratch. If so, it is correct."""
        split, tiles = self.split, self.config.tiles(self.spec.max_keys)
        if split.parts:
            fits = self.batch <= MAX_BALANCED_BATCH and self.batch * tiles <= MAX_BALANCED_TILES
            fits &= 0 < split.parts <= MAX_PARTITIONS and (split.nsplit, split.whole) == (1, 0)
        else:
            fits = 1 <= split.nsplit <= MAX_NSPLIT and 0 <= split.whole < self.batch
        fits &= 1 <= split.tiles_per_split <= tiles
        return fits and self.scratch_bytes <= SCRATCH_BYTES

    @property
    def _splits(self) -> int:
        return (self.batch - self.split.whole) * self.split.nsplit

    def __str__(self) -> str:
        return f"{self.config.name} {self.split.brief}"
