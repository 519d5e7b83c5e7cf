"""A tuned table, as it is stored. docs/tuning.md describes the format."""

import fcntl
import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from sglang_wavefill.errors import BadInput
from sglang_wavefill.json_files import read_record
from sglang_wavefill.ops.indexer.config import KernelConfig, candidate_configs
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.config import LaunchConfig, SplitConfig, configs_for
from sglang_wavefill.ops.sparse.spec import MAX_HEADS, SparseSpec
from sglang_wavefill.planner.devices import ARCHITECTURES, Architecture, Gpu
from sglang_wavefill.planner.plan import DSA_RATIO, MAX_CONTEXT

Width = Annotated[int, Field(ge=0, le=MAX_CONTEXT)]
MIN_REGISTERS = 64


class TuningResult(BaseModel, frozen=True, extra="forbid"):
    batch: PositiveInt
    use_stock: bool
    """Ours are then still the best of ours, for SGLANG_WAVEFILL_ROUTE=ours."""
    stock: str | None
    """The stock kernel that was raced, if one could be."""
    us: dict[str, PositiveFloat]
    stock_us: dict[str, PositiveFloat]


class SparseEntry(TuningResult, frozen=True):
    """Of an attention layer."""

    heads: Annotated[int, Field(ge=1, le=MAX_HEADS)]
    window: Width
    capacity: Width
    ratio: Literal[0, 1, 4, 128]
    layout: Literal["v4", "dsa", "dsa_bf16"] = "v4"
    variant: str
    cut: SplitConfig

    @property
    def spec(self) -> SparseSpec:
        return SparseSpec(self.heads, self.window, self.capacity, self.ratio, self.layout)

    @property
    def launch(self) -> str:
        return f"{self.variant} {self.cut.brief}"

    def serves(self, spec: SparseSpec | IndexerSpec) -> bool:
        """A C128 list's width is only the context limit, so an entry also serves lower limits."""
        if isinstance(spec, SparseSpec) and spec.kind == "c128" and spec.capacity < self.capacity:
            spec = replace(spec, capacity=self.capacity)
        return spec == self.spec

    def loses_within(self, spec: SparseSpec | IndexerSpec) -> bool:
        """Whether stock wins under a lower context limit, on the contexts that still fit."""
        if isinstance(spec, IndexerSpec) or spec.capacity >= self.capacity:
            return False
        lead = sum(
            weight * (math.log(self.stock_us[contexts.name]) - math.log(self.us[contexts.name]))
            for contexts, weight in spec.context_mix().items()
            if contexts.name in self.us.keys() & self.stock_us.keys()
            and spec.lengths_at(contexts) == self.spec.lengths_at(contexts)
        )
        return lead < 0

    def runs_on(self, sm: Architecture) -> bool:
        return (self.ratio == DSA_RATIO) == (self.layout != "v4") and any(
            config.name == self.variant
            and LaunchConfig(config, 1, self.spec, self.batch, self.cut).is_legal
            for config in configs_for(sm, self.heads, layout=self.layout)
        )


class IndexerTrial(BaseModel, frozen=True, extra="forbid"):
    tiling: KernelConfig
    us: dict[str, PositiveFloat]


class IndexerEntry(TuningResult, frozen=True):
    layer: IndexerSpec
    context_limit: PositiveInt
    """The contexts that it was timed on were cut to this."""
    tiling: KernelConfig
    trials: list[IndexerTrial] = []
    """Every tiling that was timed. A record for people: no plan reads it."""

    @property
    def spec(self) -> IndexerSpec:
        return self.layer

    @property
    def launch(self) -> str:
        return str(self.tiling)

    def serves(self, spec: SparseSpec | IndexerSpec) -> bool:
        return spec == self.spec

    def runs_on(self, sm: Architecture) -> bool:
        """Any residency that compiles is right, so a table outlives a change of footprint."""
        residency = self.tiling.ctas_per_sm
        fitting = (replace(t, ctas_per_sm=residency) for t in candidate_configs(self.spec, sm))
        fits = 1 <= residency <= sm.ctas and self.tiling in fitting
        return fits and self.tiling.max_registers(sm) >= MIN_REGISTERS


class TunedTable(BaseModel, extra="forbid"):
    format_version: Literal[1]
    architecture: str
    sms: PositiveInt
    triton: str
    gpu: str
    gigabytes_per_second: PositiveFloat
    entries: list[SparseEntry]
    indexer_entries: list[IndexerEntry] = []

    @property
    def all_entries(self) -> list[SparseEntry | IndexerEntry]:
        return [*self.entries, *self.indexer_entries]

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


def file_name(gpu: Gpu, triton: str, heads: int, of: str = "") -> str:
    """`of` is for all but V4's attention: another layout, or the indexer.

    >>> from sglang_wavefill.planner.devices import GPUS
    >>> file_name(GPUS["rtx-5090"], "3.6.0", 16)
    'rtx-5090-170-sms-triton-3.6.0-16-heads.json'
    """
    words = re.findall(r"[a-z0-9.]+", f"{gpu.name} {gpu.sms} sms triton {triton}".lower())
    return f"{'-'.join(words + of.split('_') * bool(of))}-{heads}-heads.json"


def read_table(path: Path) -> TunedTable:
    return read_record(path, TunedTable, "a tuned table")


class _Marks(BaseModel):
    entries: Any = None
    sms: Any = None


def is_other_json(path: Path) -> bool:
    """Such as a benchmark's result. What is not even a JSON object counts as a damaged table."""
    try:
        return not read_record(path, _Marks, "a JSON object").model_fields_set
    except (BadInput, OSError):
        return False


def add_entry(entry: SparseEntry | IndexerEntry, path: Path, blank: TunedTable) -> None:
    """Runs on several cards of one kind may share a file, so each reads it again under a lock."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        table = read_table(path) if path.exists() else blank
        field = "entries" if isinstance(entry, SparseEntry) else "indexer_entries"
        entries = {(each.spec, each.batch): each for each in getattr(table, field)}
        known = entries.get((entry.spec, entry.batch))
        if entry.stock or not (known and known.stock):  # A race without stock erases no verdict.
            entries[entry.spec, entry.batch] = entry
            write_table(table.model_copy(update={field: [*entries.values()]}), path)
    finally:
        os.close(folder)


def write_table(table: TunedTable, path: Path) -> None:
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
