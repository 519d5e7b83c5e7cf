"""What every race states, and the batch sizes at which it is run."""

from dataclasses import dataclass
from typing import Literal

from sglang_wavefill.planner.plan import Spec

EngineName = Literal["sglang", "vllm"]
LADDER = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1_024, 2_048, 4_096)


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


def ladder(largest: int, step: int = 1) -> tuple[int, ...]:
    """Return the sizes to race, which are multiples of `step`. Those between follow the worse.

    >>> ladder(40), ladder(24, step=3)
    ((1, 2, 4, 8, 16, 32, 40), (3, 6, 9, 18, 24))
    """
    sizes = (min(size, largest) for size in (*LADDER, LADDER[-1]))
    return tuple(sorted({size + -size % step for size in sizes}))
