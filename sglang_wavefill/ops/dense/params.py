"""A dense launch's parameters, in the form that GQA and MLA share, and the key of its binaries."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .spec import DenseSpec

HALVES = (torch.bfloat16, torch.float16)
FP8S = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass  # Not frozen, which would slow the host at every layer.
class DenseParams:
    """The inputs of one dense layer's launch.

    Request `r` attends to the slots `indices[indptr[r] : indptr[r + 1]]`. It has `tokens` rows of
    `q`, whose own keys end its list. Each row sees the list up to its own key.
    """

    q: Tensor
    """`[batch * tokens, heads, dim]`."""
    q_rope: Tensor | None
    """MLA's RoPE columns of q, which multiply `v_or_rope`. With them, `k` is also the values."""
    k: Tensor
    """K, or MLA's latent columns: `[slots, kv heads, dim]`."""
    v_or_rope: Tensor
    """V, or MLA's RoPE columns."""
    indptr: Tensor
    indices: Tensor
    scale: float
    """The whole factor on `q · k`, the cache's scale included."""
    v_scale: float = 1.0
    cap: float | None = None
    sinks: Tensor | None = None
    live_scales: tuple[Tensor, Tensor] | None = None
    """Further factors on keys and values, read on the device. A CUDA graph freezes the floats."""
    tokens: int = 1
    window: int = 0
    """The number of newest keys that each token sees, or 0 for all."""

    @property
    def batch(self) -> int:
        return len(self.indptr) - 1

    @property
    def values(self) -> Tensor:
        return self.v_or_rope if self.q_rope is None else self.k

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return self.q.shape[0], self.q.shape[1], self.values.shape[2]

    def requests(self, start: int, stop: int) -> "DenseParams":
        """Return the parameters of the requests from `start` up to `stop`, as views."""
        rows = slice(start * self.tokens, stop * self.tokens)
        q_rope = None if self.q_rope is None else self.q_rope[rows]
        return replace(self, q=self.q[rows], q_rope=q_rope, indptr=self.indptr[start : stop + 1])


def latent_and_rope(rows: Tensor, v_dim: int) -> tuple[Tensor, Tensor]:
    """Split MLA rows into views of their first `v_dim` columns and of the rest."""
    return rows[..., :v_dim], rows[..., v_dim:]


def spec_of(params: DenseParams) -> DenseSpec:
    """Infer the layer's spec from a call's tensors."""
    mla = params.q_rope is not None
    dim = params.k.shape[2] + mla * params.v_or_rope.shape[2]
    _, heads, v_dim = params.out_shape
    kv_heads, fp8 = params.k.shape[1], params.k.dtype in FP8S
    return DenseSpec(heads, kv_heads, dim, v_dim, mla, fp8, params.window, params.tokens)


@dataclass(frozen=True)
class KernelKey:
    """Everything that selects a dense layer's binaries, and that the self-test must vary."""

    spec: DenseSpec
    dtype: torch.dtype
    cache_dtype: torch.dtype
    capped: bool = False
    sinks_dtype: torch.dtype | None = None
    live_scales: bool = False
    masked: bool = False
    """Whether a lone token's list may reach past its window. An engine's lists never do."""
    lse: bool = False


def kernel_key(spec: DenseSpec, params: DenseParams, lse: bool) -> KernelKey:
    return KernelKey(
        spec,
        dtype=params.q.dtype,
        cache_dtype=params.k.dtype,
        capped=params.cap is not None,
        sinks_dtype=None if params.sinks is None else params.sinks.dtype,
        live_scales=params.live_scales is not None,
        masked=params.window != spec.masked_window,
        lse=lse,
    )
