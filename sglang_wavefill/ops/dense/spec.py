"""A kind of dense attention layer, as one rank sees it."""

from collections.abc import Iterable
from dataclasses import dataclass

from sglang_wavefill.planner.plan import MAX_TOKENS

MAX_HEADS = 256
MAX_ENTRIES = 1 << 30  # Keys in a batch. It keeps the kernels' 32-bit arithmetic exact.
DIM_GRAIN = 16
MAX_DIM, MAX_LATENT_DIM, MAX_ROPE_DIM = 256, 512, 64


@dataclass(frozen=True)
class DenseSpec:
    """Raises `ValueError` for a shape that the kernels do not take."""

    heads: int
    kv_heads: int
    dim: int
    """Of a query and a key. For MLA it is the latent and the RoPE columns together."""
    v_dim: int
    mla: bool = False
    fp8: bool = False
    window: int = 0
    """The most keys that a request attends to, or 0 for all."""
    tokens: int = 1
    """Of each request in a step. Speculation verifies a chain of several."""

    def __post_init__(self) -> None:
        if not 1 <= self.heads <= MAX_HEADS:
            raise ValueError(f"{self.heads} heads is outside 1 to {MAX_HEADS}")
        if not 1 <= self.tokens <= MAX_TOKENS:
            raise ValueError(f"{self.tokens} draft tokens is outside 1 to {MAX_TOKENS}")
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads do not divide among {self.kv_heads} KV heads")
        widths = {
            "key dim": (self.dim, DIM_GRAIN, MAX_DIM),
            "value dim": (self.v_dim, DIM_GRAIN, MAX_DIM),
        }
        if self.mla:
            widths = {
                "v_dim": (self.v_dim, DIM_GRAIN, MAX_LATENT_DIM),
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
        return self.heads // self.kv_heads

    @property
    def queries(self) -> int:
        """That share each key."""
        return self.group * self.tokens

    @property
    def masked_window(self) -> int:
        """One token's list is its window, so only drafts leave the kernel anything to mask."""
        return self.window if self.tokens > 1 else 0

    @property
    def row_dims(self) -> tuple[int, int]:
        """The two runs of a cache that a key has for each KV head: K and V, or latent and RoPE."""
        return (self.v_dim, self.dim - self.v_dim) if self.mla else (self.dim, self.v_dim)

    @property
    def key_bytes(self) -> int:
        """For one KV head."""
        return sum(self.row_dims) * (1 if self.fp8 else 2)

    @property
    def shape(self) -> str:
        """
        >>> DenseSpec(32, 8, 192, 128, fp8=True).shape, DenseSpec(16, 1, 576, 512, True).shape
        ('32/8x192-128 FP8', 'MLA 16')
        """
        dims = self.dim if self.dim == self.v_dim else f"{self.dim}-{self.v_dim}"
        heads = f"MLA {self.heads}" if self.mla else f"{self.heads}/{self.kv_heads}x{dims}"
        return heads + " FP8" * self.fp8 + f" verify {self.tokens}" * (self.tokens > 1)

    def keys_at(self, context: int) -> int:
        return min(context, self.window + self.tokens - 1) if self.window else context

    def __str__(self) -> str:
        return self.shape + (f" window {self.window}" if self.window else "")


def index_list_bytes(specs: Iterable[DenseSpec], requests: int, context: int) -> int:
    """What a server keeps for its graphs: an int32 slot for each key of each kind of layer."""
    return sum(4 * requests * spec.keys_at(context) for spec in specs)
