"""A benchmark's results, as they are stored."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from ..errors import BadInput
from ..json_files import read_record
from ..planner.grid import Cut
from ..planner.layers import DSA_RATIO, LAYER_KINDS, Contexts, Layer

OURS = "wavefill"
READ_FLOOR = "read_floor"
DESCRIPTION = "a benchmark result"


class Stored(BaseModel):
    """What is absent is not written, so a file from before a field was added is saved unchanged."""

    @model_serializer(mode="wrap")
    def _without_what_is_absent(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if value is not None}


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
    def cut(self) -> Cut:
        nsplit, least = 1 if self.parts else self.nsplit, self.tiles_per_split or 1
        return Cut(nsplit, least, self.whole or 0, self.parts or 0, bool(self.one_launch))


class Trial(Launched):
    """One launch of a sweep."""

    tiles_per_split: int
    us: PositiveFloat


class Timed(Stored):
    """What every family's rows have."""

    us: dict[str, PositiveFloat]
    relative_error: dict[str, float]
    fixed_target_us: dict[int, PositiveFloat] = {}
    skipped: dict[str, str] | None = None
    """Kernels that could not be timed on this row, and why."""

    @property
    def stock_us(self) -> dict[str, float]:
        return {name: us for name, us in self.us.items() if name not in (OURS, READ_FLOOR)}

    @property
    def speed_up(self) -> float | None:
        """Over the fastest stock kernel."""
        return min(self.stock_us.values()) / self.us[OURS] if self.stock_us else None


class Row(Launched, Timed):
    layer: str
    heads: int
    batch: int
    window: int
    capacity: int
    context: int
    longest_context: int
    route: Literal["ours", "stock"]
    """What a server would then have run. Our kernel is timed either way."""
    sweep: list[Trial] = []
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

    def as_layer(self) -> Layer:
        """What the planner was given."""
        ratios = {kind: ratio for ratio, kind in LAYER_KINDS.items()} | {"dsa": DSA_RATIO}
        layout = self.layout or "v4"
        return Layer(self.heads, self.window, self.capacity, ratios[self.layer], layout)


class Provenance(BaseModel):
    format_version: Literal[1] = 1
    command: str
    gpu: str
    versions: dict[str, str]
    skipped: dict[str, str]
    """Stock kernels that could not be timed, and why."""
    rows: list[Any]


class Results(Provenance):
    """Of sparse decode."""

    rows: list[Row]

    @property
    def contexts(self) -> set[Contexts]:
        return {row.contexts for row in self.rows}


Part = TypeVar("Part", bound=Provenance)


class _Header(BaseModel):
    family: Literal["sparse", "dense", "indexer"] = "sparse"


def family_of(*paths: Path) -> str:
    families = [read_record(path, _Header, DESCRIPTION).family for path in paths]
    for path, family in zip(paths, families, strict=True):
        if family != families[0]:
            raise BadInput(f"{path} is of {family} decode, unlike {paths[0]}: load it alone")
    return families[0]


def load_results(*paths: Path) -> Results:
    """Several files are joined, if they have the same GPU, versions and contexts."""
    parts = read_parts(paths, Results)
    for path, part in zip(paths, parts, strict=True):
        if part.contexts != parts[0].contexts:
            raise BadInput(f"{path} has other contexts than {paths[0]}: load it alone")
    return join_parts(
        paths, parts, lambda r: (r.layer, r.form, r.heads, r.batch), "a layer, heads and batch"
    )


def read_parts(paths: Sequence[Path], kind: type[Part]) -> list[Part]:
    parts = [read_record(path, kind, DESCRIPTION) for path in paths]
    for path, part in zip(paths, parts, strict=True):
        if not part.rows or any(OURS not in row.us for row in part.rows):
            raise BadInput(f"{path} lacks timings of {OURS}")
        if (part.gpu, part.versions) != (parts[0].gpu, parts[0].versions):
            raise BadInput(f"{path} is from another GPU or other versions than {paths[0]}")
    return parts


def join_parts(
    paths: Sequence[Path], parts: Sequence[Part], case_of: Callable[[Any], Hashable], case: str
) -> Part:
    timed: set[Hashable] = set()
    for path, part in zip(paths, parts, strict=True):
        cases = set(map(case_of, part.rows))
        if cases & timed:  # Neither the table nor the chart could tell them apart.
            raise BadInput(f"{path} repeats {case} of another file: load it alone")
        timed |= cases
    joined = {
        "command": "; ".join(part.command for part in parts),
        "skipped": {name: why for part in parts for name, why in part.skipped.items()},
        "rows": [row for part in parts for row in part.rows],
    }
    return parts[0].model_copy(update=joined)


def summarise(ratios: Iterable[float]) -> str:
    """
    >>> summarise([1.0, 4.0])
    '2.000x (1.00 to 4.00)'
    """
    values = list(ratios)
    return f"{statistics.geometric_mean(values):.3f}x ({min(values):.2f} to {max(values):.2f})"
