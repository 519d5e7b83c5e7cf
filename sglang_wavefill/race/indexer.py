"""The race of the indexer."""

from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.planner.devices import SM90, Architecture

from .base import EngineName, Race, ladder

# With this kernel DeepGEMM reads a request's keys once for all of its verified tokens.
TOGETHER = "deepgemm_together"
RIVALS: dict[EngineName, tuple[str, ...]] = {
    "sglang": ("deepgemm", "tilelang"),
    "vllm": ("deepgemm", TOGETHER),
}


@dataclass(frozen=True, kw_only=True)
class IndexerRace(Race):
    """Its batches count requests of `spec.tokens` rows each."""

    spec: IndexerSpec
    context_limit: int
    """In tokens. It sets the width of the page table and of the logits."""

    def __str__(self) -> str:
        return f"the {self.spec} against {self.stock}"


def indexer_races(
    specs: Iterable[IndexerSpec], engine: EngineName, stock: str, rows: int, context_limit: int,
    together: Container[int] = (),
) -> list[IndexerRace]:  # fmt: skip
    """Return an indexer's races, for steps of up to `rows` rows.

    `together` has the numbers of tokens at which the engine scores a request's verify in one pass.
    """
    return [
        IndexerRace(
            spec=spec, engine=engine, stock=TOGETHER if spec.tokens in together else stock,
            batches=ladder(max(rows // spec.tokens, 1)),
            context_limit=context_limit,
        )
        for spec in specs
    ]  # fmt: skip


def scored_together(sm: Architecture) -> tuple[int, ...]:
    """Return the numbers of tokens at which vLLM has DeepGEMM score a verify in one pass."""
    with suppress(metadata.PackageNotFoundError):
        if metadata.version("vllm") == "0.26.0":
            return (2,)
    return (2, 4) if sm == SM90 else (2,)
