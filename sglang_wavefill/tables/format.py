"""Reads and writes tuned tables, whose fields are the stored keys. docs/tuning.md has them."""

import fcntl
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from sglang_wavefill.errors import BadInput
from sglang_wavefill.json_files import read_record
from sglang_wavefill.planner.devices import ARCHITECTURES, Gpu

from .entries.base import Entry
from .entries.block import PieceEntry
from .entries.dense import DenseEntry, SharingEntry
from .entries.indexer import IndexerEntry
from .entries.sparse import SparseEntry


class TunedTable(BaseModel, extra="forbid"):
    """One file of tuned entries, for one architecture, SM count and Triton version."""

    format_version: Literal[1]
    architecture: str
    sms: PositiveInt
    triton: str
    gpu: str
    gigabytes_per_second: PositiveFloat
    entries: list[SparseEntry]
    indexer_entries: list[IndexerEntry] = []
    dense_entries: list[DenseEntry] = []
    sharing_entries: list[SharingEntry] = []
    block_entries: list[PieceEntry] = []

    @property
    def all_entries(self) -> list[Entry]:
        return [entry for _, value in self if isinstance(value, list) for entry in value]

    def with_entries(self, entries: Iterable[Entry]) -> "TunedTable":
        """Return a copy in which these replace any entry of the same shape and batch."""
        latest = {(each.spec, each.batch): each for each in (*self.all_entries, *entries)}
        lists: dict[str, list[Entry]] = {}
        for entry in latest.values():
            lists.setdefault(entry.stored_in, []).append(entry)
        return self.model_copy(update=lists)

    @model_validator(mode="after")
    def _every_entry_can_run(self) -> "TunedTable":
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


def empty_table(gpu: Gpu, triton: str) -> TunedTable:
    return TunedTable(
        format_version=1, architecture=gpu.architecture.name, sms=gpu.sms, triton=triton,
        gpu=gpu.name, gigabytes_per_second=round(gpu.gigabytes_per_second), entries=[],
    )  # fmt: skip


def file_name(gpu: Gpu, triton: str, subject: str) -> str:
    """Return the name of the file that holds a subject's entries.

    >>> from sglang_wavefill.planner.devices import GPUS
    >>> file_name(GPUS["rtx-5090"], "3.6.0", "dsa_bf16 16 heads")
    'rtx-5090-170-sms-triton-3.6.0-dsa-bf16-16-heads.json'
    """
    words = re.findall(r"[a-z0-9.]+", f"{gpu.name} {gpu.sms} sms triton {triton} {subject}".lower())
    return f"{'-'.join(words)}.json"


def read_table(path: Path) -> TunedTable:
    return read_record(path, TunedTable, "a tuned table")


class _TableKeys(BaseModel):
    entries: Any = None
    sms: Any = None


def is_other_json(path: Path) -> bool:
    """Return whether the file is a JSON object of another sort, such as a benchmark's result.

    What is not even a JSON object counts as a damaged table.
    """
    try:
        return not read_record(path, _TableKeys, "a JSON object").model_fields_set
    except (BadInput, OSError):
        return False


def add_entry(entry: Entry, path: Path, blank: TunedTable) -> None:
    """Add or replace an entry in the table at `path`, which starts as `blank` if it is missing.

    Runs on several cards of one kind may share a file, so each reads it again under a lock.
    """
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        table = read_table(path) if path.exists() else blank
        write_table(table.with_entries([entry]), path)
    finally:
        os.close(folder)


def write_table(table: TunedTable, path: Path) -> None:
    """Replace the file atomically, so that a reader or an interrupted run finds a whole table."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(table.model_dump_json(exclude_defaults=True) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
