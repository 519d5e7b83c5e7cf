"""The shape of a dense attention layer: GQA, MHA or MLA."""

from collections.abc import Iterable
from dataclasses import dataclass

from sglang_wavefill.planner.plan import MAX_TOKENS, STATISTICS_BYTES

MAX_HEADS = 256
# This limit on a batch's keys keeps the kernels' 32-bit arithmetic exact.
MAX_ENTRIES = 1 << 30
DIM_GRAIN = 16
MAX_DIM, MAX_ROPE_DIM = 512, 64
WIDE_DIM = 256  # Past this, keys and values must be equally wide.


@dataclass(frozen=True)
class DenseSpec:
    """The shape of one kind of dense attention layer, as one rank sees it.

    Raises `ValueError` for a shape that the kernels do not take.
    """

    heads: int
    kv_heads: int
    dim: int
    """The width of a query and a key. For MLA it is the latent and RoPE columns together."""
    v_dim: int
    mla: bool = False
    fp8: bool = False
    window: int = 0
    """The most keys that a request attends to, or 0 for all."""
    tokens: int = 1
    """The query tokens of each request in a step. Speculation verifies a chain of several."""

    def __post_init__(self) -> None:
        if not 1 <= self.heads <= MAX_HEADS:
            raise ValueError(f"{self.heads} heads is outside 1 to {MAX_HEADS}")
        if not 1 <= self.tokens <= MAX_TOKENS:
            raise ValueError(f"{self.tokens} draft tokens is outside 1 to {MAX_TOKENS}")
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads do not divide among {self.kv_heads} KV heads")
        widest = MAX_DIM if self.dim == self.v_dim else WIDE_DIM
        widths = {
            "key dim": (self.dim, DIM_GRAIN, widest),
            "value dim": (self.v_dim, DIM_GRAIN, widest),
        }
        if self.mla:
            widths = {
                "v_dim": (self.v_dim, DIM_GRAIN, MAX_DIM),
                "RoPE dim": (self.dim - self.v_dim, 0, MAX_ROPE_DIM),
            }
        for name, (width, minimum, maximum) in widths.items():
            if width % DIM_GRAIN or not minimum <= width <= maximum:
                raise ValueError(
                    f"{name} {width} is not a multiple of {DIM_GRAIN} from {minimum} to {maximum}"
                )

    @property
    def kind(self) -> str:
        return "window" if self.window else "full"

    @property
    def group(self) -> int:
        """The number of query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def queries(self) -> int:
        """The number of query rows that read each key: the group's heads, for each token."""
        return self.group * self.tokens

    @property
    def masked_window(self) -> int:
        """The window that the kernel must mask, or 0. A lone token's list is already its window."""
        return self.window if self.tokens > 1 else 0

    @property
    def row_dims(self) -> tuple[int, int]:
        """The widths of a token's two cache rows for one KV head: K and V, or latent and RoPE."""
        return (self.v_dim, self.dim - self.v_dim) if self.mla else (self.dim, self.v_dim)

    @property
    def key_bytes(self) -> int:
        """The cache bytes of one token for one KV head."""
        return sum(self.row_dims) * (1 if self.fp8 else 2)

    @property
    def partial_bytes(self) -> int:
        """The scratch of one request's partial result: a 16-bit row and statistics per head."""
        return self.tokens * self.heads * (2 * self.v_dim + STATISTICS_BYTES)

    @property
    def shape(self) -> str:
        """The heads and widths in the short form that logs and tables show.

        >>> DenseSpec(32, 8, 192, 128, fp8=True).shape, DenseSpec(16, 1, 576, 512, True).shape
        ('32/8x192-128 FP8', 'MLA 16')
        """
        dims = self.dim if self.dim == self.v_dim else f"{self.dim}-{self.v_dim}"
        heads = f"MLA {self.heads}" if self.mla else f"{self.heads}/{self.kv_heads}x{dims}"
        return heads + " FP8" * self.fp8 + f" verify {self.tokens}" * (self.tokens > 1)

    def keys_at(self, context: int) -> int:
        """Return the length of a request's index list at `context` tokens."""
        return min(context, self.window + self.tokens - 1) if self.window else context

    def __str__(self) -> str:
        return self.shape + (f" window {self.window}" if self.window else "")


def index_list_bytes(specs: Iterable[DenseSpec], requests: int, context: int) -> int:
    """Return the bytes of a server's index lists for graphs: an int32 per key and layer kind."""
    return sum(4 * requests * spec.keys_at(context) for spec in specs)


@dataclass(frozen=True)
class SharingSpec:
    """Names a layer's sharing of prefixes, which is raced apart from its attention."""

    layer: DenseSpec
    kind = "sharing"
