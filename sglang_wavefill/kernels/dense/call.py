"""One layer's inputs, in the form that GQA and MLA share."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..dispatch import layout_of


@dataclass(frozen=True)
class DenseCall:
    """Request `r` attends to the slots `indices[indptr[r] : indptr[r + 1]]`.

    It has `tokens` rows of `q`, whose own keys end its list. Each sees the list up to its own.
    """

    q: Tensor
    q_rope: Tensor | None
    """MLA's alone. It meets `second`, and `first` is then the values as well."""
    first: Tensor
    """K, or MLA's latent columns: `[slots, kv heads, dim]`."""
    second: Tensor
    """V, or MLA's RoPE columns."""
    indptr: Tensor
    indices: Tensor
    scale: float
    """The whole factor on `q · k`, the cache's scale included."""
    v_scale: float = 1.0
    cap: float | None = None
    sinks: Tensor | None = None
    live_scales: tuple[Tensor, Tensor] | None = None
    """More factors on keys and values, read as the kernel runs. A graph freezes the others."""
    tokens: int = 1
    window: int = 0
    """Each token sees only the last so many of its keys, or with 0 all."""

    @property
    def batch(self) -> int:
        return len(self.indptr) - 1

    @property
    def values(self) -> Tensor:
        return self.second if self.q_rope is None else self.first

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return self.q.shape[0], self.q.shape[1], self.values.shape[2]

    @property
    def layout(self) -> tuple[object, ...]:
        """Calls that have the same pass the same checks, and run the same binaries.

        It leaves out the length of `indices`, which outside graphs grows at every step.
        """
        tensors = self.q, self.q_rope, self.first, self.second, self.indptr
        layouts = layout_of(*tensors, self.sinks, *self.live_scales or ())
        return layouts, self.indices.dtype, self.cap, self.tokens, self.window

    def requests(self, start: int, stop: int) -> "DenseCall":
        rows = slice(start * self.tokens, stop * self.tokens)
        q_rope = None if self.q_rope is None else self.q_rope[rows]
        return replace(self, q=self.q[rows], q_rope=q_rope, indptr=self.indptr[start : stop + 1])


def latent_and_rope(rows: Tensor, v_dim: int) -> tuple[Tensor, Tensor]:
    return rows[..., :v_dim], rows[..., v_dim:]
