"""Reads and writes tuned tables, whose fields are the stored keys. docs/tuning.md has them."""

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
    """The times of our best launch and of the stock kernel, at one batch size."""

    batch: PositiveInt
    use_stock: bool
    """Whether stock was faster. Our best launch is kept anyway, for SGLANG_WAVEFILL_ROUTE=ours."""
    stock: str | None
    """The name of the stock kernel that was timed, or `None` if it could not run."""
    us: dict[str, PositiveFloat]
    """Our microseconds per layer, by the name of the contexts."""
    stock_us: dict[str, PositiveFloat]


class SparseEntry(TuningResult, frozen=True):
    """The tuned launch of a sparse attention layer. `variant` names its `KernelConfig`."""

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
        """Return whether the entry applies to `spec`.

        A C128 list's width is only the context limit, so an entry also serves lower limits.
        """
        if isinstance(spec, IndexerSpec):
            return False
        if spec.kind == "c128" and spec.capacity < self.capacity:
            spec = replace(spec, capacity=self.capacity)
        return spec.as_measured == self.spec

    def loses_within(self, spec: SparseSpec | IndexerSpec) -> bool:
        """Return whether stock is faster on the contexts that fit `spec`'s lower context limit."""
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
        """Return whether the stored launch is legal on the architecture."""
        return (self.ratio == DSA_RATIO) == (self.layout != "v4") and any(
            config.name == self.variant
            and LaunchConfig(config, 1, self.spec, self.batch, self.cut).is_legal
            for config in configs_for(sm, self.heads, layout=self.layout)
        )


class IndexerTrial(BaseModel, frozen=True, extra="forbid"):
    """The microseconds of one indexer config, by the name of the contexts."""

    tiling: KernelConfig
    us: dict[str, PositiveFloat]


class IndexerEntry(TuningResult, frozen=True):
    """The tuned config of an indexer."""

    layer: IndexerSpec
    context_limit: PositiveInt
    """The limit, in tokens, to which the timed contexts were shortened."""
    tiling: KernelConfig
    trials: list[IndexerTrial] = []
    """Every config that was timed. It is a record for people, and no plan reads it."""

    @property
    def spec(self) -> IndexerSpec:
        return self.layer

    @property
    def launch(self) -> str:
        return str(self.tiling)

    def serves(self, spec: SparseSpec | IndexerSpec) -> bool:
        return spec == self.spec

    def runs_on(self, sm: Architecture) -> bool:
        """Return whether the stored config is legal on the architecture.

        Any residency that compiles is correct, so a table outlives a change in resource usage.
        """
        residency = self.tiling.ctas_per_sm
        fitting = (replace(t, ctas_per_sm=residency) for t in candidate_configs(self.spec, sm))
        fits = 1 <= residency <= sm.ctas and self.tiling in fitting
        return fits and self.tiling.max_registers(sm) >= MIN_REGISTERS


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
    """Return the name of a table's file. `of` is a layout or `indexer`, and empty for V4.

    >>> from sglang_wavefill.planner.devices import GPUS
    >>> file_name(GPUS["rtx-5090"], "3.6.0", 16)
    'rtx-5090-170-sms-triton-3.6.0-16-heads.json'
    """
    words = re.findall(r"[a-z0-9.]+", f"{gpu.name} {gpu.sms} sms triton {triton}".lower())
    return f"{'-'.join(words + of.split('_') * bool(of))}-{heads}-heads.json"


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


def add_entry(entry: SparseEntry | IndexerEntry, path: Path, blank: TunedTable) -> None:
    """Add or replace an entry in the table at `path`, which starts as `blank` if it is missing.

    Runs on several cards of one kind may share a file, so each reads it again under a lock.
    """
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        table = read_table(path) if path.exists() else blank
        field = "entries" if isinstance(entry, SparseEntry) else "indexer_entries"
        entries = {(each.spec, each.batch): each for each in getattr(table, field)}
        known = entries.get((entry.spec, entry.batch))
        # A run that could not time stock must not erase a comparison with it.
        if entry.stock or not (known and known.stock):
            entries[entry.spec, entry.batch] = entry
            write_table(table.model_copy(update={field: [*entries.values()]}), path)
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
