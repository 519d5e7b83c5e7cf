"""The shapes of the fused block's pieces. A *piece* replaces one sequence of stock launches."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

HEAD_DIM, INDEX_DIM = 512, 128
SCALE_BLOCK = 128  # FP8 weights have one scale for each square of this side.
PROJECTION_WARPS, STEP = 8, 64  # A warp multiplies this many inputs at a time.
STREAMS, MIXES = 4, 24
WARP_COLUMNS = 16  # A warp of the hyper-connection takes the depth of one MMA.
MMA_OUTPUTS = 16


@dataclass(frozen=True)
class Linear:
    """A linear layer without bias, as one rank sees it."""

    name: str
    outputs: int
    fp8: bool = False
    """Whether the weights are block-scaled FP8. Otherwise they are bf16."""
    float32: bool = False
    """Whether the result is float32. Otherwise it is bf16."""


@dataclass(frozen=True)
class ProjectionSpec:
    """The linear layers that read one input, and so share a launch. Those in FP8 come first.

    Raises `ValueError` for a shape that the kernel does not take.
    """

    kind: str
    inputs: int
    linears: tuple[Linear, ...]
    prologue: Literal["norm", "inverse_rope"] | None = None
    groups: int = 1
    """Each group has an equal share of the outputs, and `inputs` columns of its own."""

    def __post_init__(self) -> None:
        grain = PROJECTION_WARPS * (HEAD_DIM if self.prologue == "inverse_rope" else STEP)
        if self.inputs < 1 or self.inputs % grain:
            raise ValueError(f"{self.kind} has {self.inputs} inputs, not a multiple of {grain}")
        for each in self.linears:
            grain = self.groups * (SCALE_BLOCK if each.fp8 else MMA_OUTPUTS)
            if each.outputs < 1 or each.outputs % grain:
                name, outputs = each.name, each.outputs
                raise ValueError(f"{name} has {outputs} outputs, not a multiple of {grain}")

    @property
    def outputs(self) -> int:
        return sum(each.outputs for each in self.linears)

    @property
    def weight_bytes(self) -> int:
        return self.inputs * sum(each.outputs * (1 if each.fp8 else 2) for each in self.linears)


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
    wqkv_a, wq_b = Linear("wqkv_a", q_rank + HEAD_DIM, True), Linear("wq_b", heads * HEAD_DIM, True)
    # A compressor projects to a value and a gate. At ratio 4 its windows overlap, so it has two.
    beside_wqkv_a = {
        0: [],
        4: [
            Linear("indexer_weights", index_heads),
            Linear("indexer_compressor", 4 * INDEX_DIM, float32=True),
            Linear("compressor", 4 * HEAD_DIM, float32=True),
        ],
        128: [Linear("compressor", 2 * HEAD_DIM, float32=True)],
    }
    pieces: list[PieceSpec] = [HyperConnectionSpec(hidden)]
    for ratio, linears in beside_wqkv_a.items():
        if ratio in ratios:
            pieces += [ProjectionSpec(input_kind(ratio), hidden, (wqkv_a, *linears))]
    if set(ratios) - {4}:
        pieces += [ProjectionSpec(query_kind(0), q_rank, (wq_b,), "norm")]
    if 4 in ratios:
        indexer_wq_b = Linear("indexer_wq_b", index_heads * INDEX_DIM, True)
        pieces += [ProjectionSpec(query_kind(4), q_rank, (wq_b, indexer_wq_b), "norm")]
    wo_a, per_group = Linear("wo_a", groups * o_rank), heads // groups * HEAD_DIM
    return [
        *pieces,
        ProjectionSpec("wo_a", per_group, (wo_a,), "inverse_rope", groups),
        ProjectionSpec("wo_b", wo_a.outputs, (Linear("wo_b", hidden, True),)),
    ]


def as_in_vllm(pieces: Iterable[PieceSpec]) -> list[PieceSpec]:
    """Return the pieces that do the same work in vLLM, which keeps `wo_a` in FP8.

    Its norm of q shares a launch with that of KV, so it stays, and its readers are launched apart.
    """
    specs: list[PieceSpec] = []
    for spec in pieces:
        if isinstance(spec, HyperConnectionSpec) or spec.prologue is None:
            specs += [spec]
        elif spec.prologue == "norm":
            specs += [ProjectionSpec(each.name, spec.inputs, (each,)) for each in spec.linears]
        else:
            specs += [replace(spec, linears=(replace(spec.linears[0], fp8=True),))]
    return [*dict.fromkeys(specs)]


def input_kind(ratio: int) -> str:
    """Return the piece that reads the input of a layer with this compress ratio."""
    return f"c{ratio}_wqkv_a" if ratio else "wqkv_a"


def query_kind(ratio: int) -> str:
    """Return the piece that reads the low-rank query of a layer with this compress ratio."""
    return "c4_wq_b" if ratio == 4 else "wq_b"
