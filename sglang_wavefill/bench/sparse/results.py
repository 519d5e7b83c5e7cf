"""A sparse benchmark's results, as they are stored."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from sglang_wavefill.bench.results import Provenance, Stored, Timed, join_parts, read_parts
from sglang_wavefill.errors import BadInput
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.spec import LAYER_KINDS, Contexts, SparseSpec
from sglang_wavefill.planner.plan import DSA_RATIO


class Launched(Stored):
    """A sparse launch. Files from before the balanced schedule lack the optional fields."""

    block_h: int
    nsplit: int
    tiles_per_split: int | None = None
    variant: str | None = None
    whole: int | None = None
    parts: int | None = None
    one_launch: bool | None = None
    ctas_per_sm: int | None = None

    @property
    def split(self) -> SplitConfig:
        nsplit, min_tiles = 1 if self.parts else self.nsplit, self.tiles_per_split or 1
        return SplitConfig(
            nsplit, min_tiles, self.whole or 0, self.parts or 0, bool(self.one_launch)
        )


class Trial(Launched):
    """One launch of a sweep."""

    tiles_per_split: int
    us: PositiveFloat


class SparseRow(Launched, Timed):
    layer: str
    heads: int
    batch: int
    window: int
    capacity: int
    context: int
    longest_context: int
    route: Literal["ours", "stock"]
    """What a server would then have run. Our kernel is timed either way."""
    sweep: list[Trial] = Field(default_factory=list)
    sms: int | None = None
    tuned: bool | None = None
    schedule_us: float | None = None
    layout: Literal["dsa", "dsa_bf16"] | None = None
    """V4 has none."""
    tokens: PositiveInt | None = None
    """Of each request in a verify, whose launch is that of `batch * tokens` requests."""

    @property
    def form(self) -> str:
        """What sets it apart from V4's plain decode, to follow a name."""
        rows = {None: "", "dsa": ", FP8", "dsa_bf16": ", bf16"}[self.layout]
        return rows + (f", verify {self.tokens}" if self.tokens else "")

    @property
    def contexts(self) -> Contexts:
        return Contexts(self.context, self.longest_context)

    def as_spec(self) -> SparseSpec:
        """What the planner was given."""
        ratios = {kind: ratio for ratio, kind in LAYER_KINDS.items()} | {"dsa": DSA_RATIO}
        layout = self.layout or "v4"
        return SparseSpec(self.heads, self.window, self.capacity, ratios[self.layer], layout)


class SparseResults(Provenance):
    rows: list[SparseRow]

    @property
    def contexts(self) -> set[Contexts]:
        return {row.contexts for row in self.rows}


def load_sparse_results(*paths: Path) -> SparseResults:
    """Several files are joined, if they have the same GPU, versions and contexts."""
    parts = read_parts(paths, SparseResults)
    for path, part in zip(paths, parts, strict=True):
        if part.contexts != parts[0].contexts:
            raise BadInput(f"{path} has other contexts than {paths[0]}: load it alone")
    return join_parts(
        paths, parts, lambda r: (r.layer, r.form, r.heads, r.batch), "a layer, heads and batch"
    )
