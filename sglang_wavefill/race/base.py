"""What every race states, and the batch sizes at which it is run."""

from dataclasses import dataclass
from typing import Literal

from sglang_wavefill.planner.plan import Spec

EngineName = Literal["sglang", "vllm"]
LADDER = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1_024, 2_048, 4_096)
# SGLang captures graphs for these batch sizes by default. The first list holds vLLM's too.
GRAPH_BATCHES = (1, 2, 4, 8, 12, *range(16, 257, 8), *range(272, 513, 16))
SPECULATIVE_BATCHES = (
    *(*range(1, 9), *range(10, 33, 2), *range(40, 65, 4)),
    *(*range(72, 257, 8), *range(272, 513, 16)),
)
MAX_RACED_BATCH = GRAPH_BATCHES[-1]  # Neither engine captures graphs for more requests by default.


@dataclass(frozen=True, kw_only=True)
class Race:
    """Our kernel for one kind of layer, against the call that an engine would make for it.

    An operation's subclass adds whatever else changes either time. Results are cached under the
    `repr`, so every field must print alike in every process.
    """

    spec: Spec
    engine: EngineName
    stock: str
    """The stock kernel's name, as `wavefill bench --stock` takes it."""
    batches: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.spec.kind} against {self.stock}"


def graph_batches(requests: int, tokens: int = 1) -> tuple[int, ...]:
    """Return the sizes at which attention is raced, since its best launch changes with each.

    >>> graph_batches(30), graph_batches(7, tokens=4)
    ((1, 2, 4, 8, 12, 16, 24, 30), (1, 2, 3, 4, 5, 6, 7))
    """
    usual = SPECULATIVE_BATCHES if tokens > 1 else GRAPH_BATCHES
    return tuple(sorted({min(size, requests) for size in usual}))


def ladder(largest: int) -> tuple[int, ...]:
    """Return a few sizes that span the range. They suit the indexer, which has few launches.

    >>> ladder(40)
    (1, 2, 4, 8, 16, 32, 40)
    """
    return tuple(sorted({min(size, largest) for size in LADDER}))
