"""A tuned table, as it is stored. docs/tuning.md describes the format."""

import fcntl
import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from ...errors import BadInput
from ...json_files import read_record
from ..devices import ARCHITECTURES, Gpu
from .entries import Entry, IndexerEntry


class Table(BaseModel, extra="forbid"):
    format_version: Literal[1]
    architecture: str
    sms: PositiveInt
    triton: str
    gpu: str
    gigabytes_per_second: PositiveFloat
    entries: list[Entry]
    indexer_entries: list[IndexerEntry] = []

    @property
    def all_entries(self) -> list[Entry | IndexerEntry]:
        return [*self.entries, *self.indexer_entries]

    @model_validator(mode="after")
    def _every_entry_can_run(self) -> "Table":
        if self.architecture not in ARCHITECTURES:
            raise ValueError(f"architecture is not one of {', '.join(ARCHITECTURES)}")
        for position, entry in enumerate(self.all_entries):
            if not entry.runs_on(ARCHITECTURES[self.architecture]):
                raise ValueError(f"entry {position} is no launch that {self.architecture} can run")
        return self

    def is_for(self, gpu: Gpu, triton: str) -> bool:
        return (self.architecture, self.sms, self.triton) == (
            gpu.architecture.name,
            gpu.sms,
            triton,
        )


def empty_table(gpu: Gpu, triton: str) -> Table:
    return Table(
        format_version=1, architecture=gpu.architecture.name, sms=gpu.sms, triton=triton,
        gpu=gpu.name, gigabytes_per_second=round(gpu.gigabytes_per_second), entries=[],
    )  # fmt: skip


def file_name(gpu: Gpu, triton: str, heads: int, of: str = "") -> str:
    """`of` is for all but V4's attention: another layout, or the indexer.

    >>> from ..devices import GPUS
    >>> file_name(GPUS["rtx-5090"], "3.6.0", 16)
    'rtx-5090-170-sms-triton-3.6.0-16-heads.json'
    """
    words = re.findall(r"[a-z0-9.]+", f"{gpu.name} {gpu.sms} sms triton {triton}".lower())
    return f"{'-'.join(words + of.split('_') * bool(of))}-{heads}-heads.json"


def read_table(path: Path) -> Table:
    return read_record(path, Table, "a tuned table")


class _Marks(BaseModel):
    entries: Any = None
    sms: Any = None


def is_other_json(path: Path) -> bool:
    """Such as a benchmark's result. What is not even a JSON object counts as a damaged table."""
    try:
        return not read_record(path, _Marks, "a JSON object").model_fields_set
    except (BadInput, OSError):
        return False


def add_entry(entry: Entry | IndexerEntry, path: Path, blank: Table) -> None:
    """Runs on several cards of one kind may share a file, so each reads it again under a lock."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        table = read_table(path) if path.exists() else blank
        field = "entries" if isinstance(entry, Entry) else "indexer_entries"
        entries = {(each.layer, each.batch): each for each in getattr(table, field)}
        known = entries.get((entry.layer, entry.batch))
        if entry.stock or not (known and known.stock):  # A race without stock erases no verdict.
            entries[entry.layer, entry.batch] = entry
            write_table(table.model_copy(update={field: [*entries.values()]}), path)
    finally:
        os.close(folder)


def write_table(table: Table, path: Path) -> None:
    """A reader, or a run that is cut short, finds the old table or the new one, whole."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(table.model_dump_json(exclude_defaults=True) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
