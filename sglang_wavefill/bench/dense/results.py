"""A dense benchmark's results, as they are stored."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, field_serializer

from sglang_wavefill.bench.results import OURS, Provenance, Timed, join_parts, read_parts
from sglang_wavefill.ops.dense.spec import DenseSpec


class DenseRow(Timed):
    layer: DenseSpec
    page_size: int
    mix: str
    batch: int
    keys: int
    block_h: int
    parts: int
    ctas: int
    scratch_bytes: int
    route: Literal["ours", "stock"]
    """What a server would then have run. Our kernel is timed either way."""
    schedule_us: PositiveFloat
    """Once a step for all layers, and not in `us`. So is `packing_us`."""
    packing_us: PositiveFloat
    one_token_us: PositiveFloat | None = None
    """For a verify: our decode of one token, on the same keys."""

    @field_serializer("layer")
    def _with_tokens_only_in_a_verify(self, layer: DenseSpec) -> dict[str, Any]:
        return {name: n for name, n in asdict(layer).items() if (name, n) != ("tokens", 1)}

    @property
    def verify_cost(self) -> float | None:
        """In steps of one token."""
        return self.us[OURS] / self.one_token_us if self.one_token_us else None

    @property
    def case(self) -> str:
        pages = f", pages of {self.page_size}" if self.page_size > 1 else ""
        return f"{self.layer}{pages}"


class DenseResults(Provenance):
    family: Literal["dense"] = "dense"
    rows: list[DenseRow]


def load_dense_results(*paths: Path) -> DenseResults:
    """Several files are joined, if they have the same GPU and versions."""
    parts = read_parts(paths, DenseResults)
    return join_parts(paths, parts, lambda row: (row.case, row.mix), "a shape and mix")
