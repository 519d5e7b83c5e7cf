"""The shapes of the fused block's pieces. A *piece* replaces one sequence of stock launches."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Literal

HEAD_DIM, INDEX_DIM = 512, 128
SCALE_BLOCK = 128  # FP8 weights have one scale for each square of this side.
PROJECTION_WARPS, STEP = 8, 64  # A warp multiplies this many inputs at a time.
STREAMS, MIXES = 4, 24
WARP_COLUMNS = 16  # A warp of the hyper-connection takes the depth of one MMA.
MMA_OUTPUTS = 16


@dataclass(frozen=True)
class ProjectionSpec:
    """The shape of a linear layer without bias, as one rank sees it.

    Raises `ValueError` for a shape that the kernel does not take.
    """

    kind: str
    outputs: int
    inputs: int
    fp8: bool
    """Whether the weights are block-scaled FP8. Otherwise they are bf16."""
    prologue: Literal["norm", "inverse_rope"] | None = None
    groups: int = 1
    """Each group has an equal share of the outputs, and `inputs` columns of its own."""
    float32: bool = False
    """Whether the result is float32. Otherwise it is bf16."""

    def __post_init__(self) -> None:
        grain = PROJECTION_WARPS * (HEAD_DIM if self.prologue == "inverse_rope" else STEP)
        if self.inputs < 1 or self.inputs % grain:
            raise ValueError(f"{self.kind} has {self.inputs} inputs, not a multiple of {grain}")
        grain = self.groups * (SCALE_BLOCK if self.fp8 else MMA_OUTPUTS)
        if self.outputs < 1 or self.outputs % grain:
            raise ValueError(f"{self.kind} has {self.outputs} outputs, not a multiple of {grain}")

    @property
    def weight_bytes(self) -> int:
        return self.outputs * self.inputs * (1 if self.fp8 else 2)


@dataclass(frozen=True)
class HyperConnectionSpec:
    """The shape of the step between two sublayers: the first's post, the second's pre and norm."""

    hidden: int
    kind: ClassVar[str] = "hyper_connection"

    def __post_init__(self) -> None:
        if self.hidden < 1 or self.hidden % (grain := 8 * WARP_COLUMNS):
            raise ValueError(f"the hidden size is {self.hidden}, not a multiple of {grain}")

    @property
    def weight_bytes(self) -> int:
        return MIXES * STREAMS * self.hidden * 4


PieceSpec = ProjectionSpec | HyperConnectionSpec


def v4_pieces(
    *, hidden: int, heads: int, groups: int, q_rank: int, o_rank: int, index_heads: int,
    ratios: Collection[int],
) -> list[PieceSpec]:  # fmt: skip
    """Return the pieces of a V4 rank that holds `heads` heads in `groups` output groups.

    `ratios` are its layers' compress ratios. Raises `ValueError` for a shape that we do not take.
    """
    if groups < 1 or heads % groups:
        raise ValueError(f"{heads} heads do not form {groups} output groups")
    per_group = heads // groups * HEAD_DIM
    pieces: list[PieceSpec] = [
        HyperConnectionSpec(hidden),
        ProjectionSpec("wqkv_a", q_rank + HEAD_DIM, hidden, True),
        ProjectionSpec("wq_b", heads * HEAD_DIM, q_rank, True, "norm"),
        ProjectionSpec("wo_a", groups * o_rank, per_group, False, "inverse_rope", groups),
        ProjectionSpec("wo_b", hidden, groups * o_rank, True),
    ]
    # A compressor projects to a value and a gate. At ratio 4 its windows overlap, so it has two.
    if 128 in ratios:
        pieces += [ProjectionSpec("c128_compressor", 2 * HEAD_DIM, hidden, False, float32=True)]
    if 4 in ratios:
        pieces += [
            ProjectionSpec("c4_compressor", 4 * HEAD_DIM, hidden, False, float32=True),
            ProjectionSpec("indexer_compressor", 4 * INDEX_DIM, hidden, False, float32=True),
            ProjectionSpec("indexer_weights", index_heads, hidden, False),
            ProjectionSpec("indexer_wq_b", index_heads * INDEX_DIM, q_rank, True, "norm"),
        ]
    return pieces
