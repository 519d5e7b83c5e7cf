"""The stored fields that all operations' results share, and how their files are read and joined."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    PositiveFloat,
    SerializerFunctionWrapHandler,
    create_model,
    model_serializer,
)

from sglang_wavefill.errors import BadInput
from sglang_wavefill.json_files import read_record

OURS = "wavefill"
READ_FLOOR = "read_floor"
DESCRIPTION = "a benchmark result"


class Stored(BaseModel):
    """A record that omits absent fields, so a file from before one was added is saved unchanged."""

    @model_serializer(mode="wrap")
    def _without_what_is_absent(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if value is not None}


class Timed(Stored):
    """One case's times in microseconds per layer, and relative errors, by the kernel's name."""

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
        """The fastest stock kernel's time over ours, or `None` if none was timed."""
        return min(self.stock_us.values()) / self.us[OURS] if self.stock_us else None


class Provenance(BaseModel):
    """A file of results: its rows, and the command, GPU and versions that gave them."""

    format_version: Literal[1] = 1
    command: str
    gpu: str
    versions: dict[str, str]
    skipped: dict[str, str]
    """Stock kernels that could not be timed, and why."""
    rows: list[Any]

    def report(self) -> str:
        """Return the tables and summaries that `wavefill bench` prints."""
        raise NotImplementedError

    def draw(self, path: Path) -> None:
        """Save a chart of the rows."""
        raise NotImplementedError


Results = TypeVar("Results", bound=Provenance)


def family_of(paths: Sequence[Path], known: tuple[str, ...]) -> str:
    """Return which of the `known` operations the files are of. All must be of the same one."""
    # Sparse results came first, and name no family.
    one_of_them: Any = Literal[known]
    header: Any = create_model("Header", family=(one_of_them, "sparse"))
    families: list[str] = [read_record(path, header, DESCRIPTION).family for path in paths]
    for path, family in zip(paths, families, strict=True):
        if family != families[0]:
            raise BadInput(f"{path} is of {family} decode, unlike {paths[0]}: load it alone")
    return families[0]


def read_results(paths: Sequence[Path], results_type: type[Results]) -> list[Results]:
    """Read each file, and require that all time our kernel on the same GPU and versions."""
    files = [read_record(path, results_type, DESCRIPTION) for path in paths]
    for path, results in zip(paths, files, strict=True):
        if not results.rows or any(OURS not in row.us for row in results.rows):
            raise BadInput(f"{path} lacks timings of {OURS}")
        if (results.gpu, results.versions) != (files[0].gpu, files[0].versions):
            raise BadInput(f"{path} is from another GPU or other versions than {paths[0]}")
    return files


def join_results(
    paths: Sequence[Path], files: Sequence[Results], case_of: Callable[[Any], Hashable], case: str
) -> Results:
    """Concatenate the files' rows. Raises `BadInput` if two files have the same `case_of` a row."""
    timed: set[Hashable] = set()
    for path, results in zip(paths, files, strict=True):
        cases = set(map(case_of, results.rows))
        if cases & timed:  # Neither the table nor the chart could tell them apart.
            raise BadInput(f"{path} repeats {case} of another file: load it alone")
        timed |= cases
    joined = {
        "command": "; ".join(results.command for results in files),
        "skipped": {name: why for results in files for name, why in results.skipped.items()},
        "rows": [row for results in files for row in results.rows],
    }
    return files[0].model_copy(update=joined)
