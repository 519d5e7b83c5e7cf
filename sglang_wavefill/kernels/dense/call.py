"""One layer's inputs, in the form that GQA and MLA share."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class DenseCall:
    """Request `r` attends to the slots `indices[indptr[r] : indptr[r + 1]]`."""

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

    @property
    def values(self) -> Tensor:
        return self.second if self.q_rope is None else self.first

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return self.q.shape[0], self.q.shape[1], self.values.shape[2]


def latent_and_rope(rows: Tensor, v_dim: int) -> tuple[Tensor, Tensor]:
    return rows[..., :v_dim], rows[..., v_dim:]
