"""An indexer benchmark's results, as they are stored."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeFloat, PositiveFloat

from sglang_wavefill.bench.results import Provenance, Timed, join_parts, read_parts
from sglang_wavefill.ops.indexer.config import KernelConfig
from sglang_wavefill.ops.indexer.spec import IndexerSpec

# FP8 tensor cores keep about 13 bits of a sum, so logits this near, in their row's RMS, are a tie.
TIE = 2e-3


class ConfigTrial(BaseModel):
    tiling: KernelConfig
    us: PositiveFloat


class IndexerRow(Timed):
    layer: IndexerSpec
    batch: int
    context: int
    longest_context: int
    uneven: bool
    context_limit: int
    keys: int
    tiling: KernelConfig
    ctas: int
    tuned: bool
    route: Literal["ours", "stock"]
    """What a server would then have run. Our kernel is timed either way."""
    top_k: int
    top_k_gap: dict[str, NonNegativeFloat]
    """By kernel. Up to `TIE`, its top-k is the reference's, ties aside."""
    sweep: list[ConfigTrial]

    @property
    def lengths(self) -> str:
        longest = f"{self.longest_context}+" * (self.longest_context != self.context)
        return f"{longest}{self.context} tokens"

    @property
    def form(self) -> str:
        model = "DSA" if self.layer.ratio == 1 else "V4"
        return f"{'uneven' if self.uneven else 'even'}, {model} {self.layer}"

    @property
    def case(self) -> str:
        return f"{self.lengths}, {self.form}"


class IndexerResults(Provenance):
    family: Literal["indexer"] = "indexer"
    rows: list[IndexerRow]


def load_indexer_results(*paths: Path) -> IndexerResults:
    """Several files are joined, if they have the same GPU and versions."""
    parts = read_parts(paths, IndexerResults)
    return join_parts(paths, parts, lambda row: (row.case, row.batch), "a context and batch")
