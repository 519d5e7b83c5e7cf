"""What every family's stored results share, and how their files are read and joined."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, PositiveFloat, SerializerFunctionWrapHandler, model_serializer

from sglang_wavefill.errors import BadInput
from sglang_wavefill.json_files import read_record

OURS = "wavefill"
READ_FLOOR = "read_floor"
DESCRIPTION = "a benchmark result"


class Stored(BaseModel):
    """What is absent is not written, so a file from before a field was added is saved unchanged."""

    @model_serializer(mode="wrap")
    def _without_what_is_absent(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if value is not None}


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


class Provenance(BaseModel):
    format_version: Literal[1] = 1
    command: str
    gpu: str
    versions: dict[str, str]
    skipped: dict[str, str]
    """Stock kernels that could not be timed, and why."""
    rows: list[Any]


Part = TypeVar("Part", bound=Provenance)


class _Header(BaseModel):
    family: Literal["sparse", "dense", "indexer"] = "sparse"


def family_of(*paths: Path) -> str:
    families = [read_record(path, _Header, DESCRIPTION).family for path in paths]
    for path, family in zip(paths, families, strict=True):
        if family != families[0]:
            raise BadInput(f"{path} is of {family} decode, unlike {paths[0]}: load it alone")
    return families[0]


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
