"""One call's tensors in the form that GQA and MLA share, their checks, and their kernel's key."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sglang_wavefill.ops.common.dispatch import layout_of
from sglang_wavefill.ops.common.validate import FLOATS, MAX_SLOTS, expect_number, expect_tensor
from sglang_wavefill.planner.plan import MAX_TOKENS

from .spec import MAX_ENTRIES, DenseSpec


@dataclass(frozen=True)
class DenseParams:
    """Request `r` attends to the slots `indices[indptr[r] : indptr[r + 1]]`.

    It has `tokens` rows of `q`, whose own keys end its list. Each sees the list up to its own.
    """

    q: Tensor
    q_rope: Tensor | None
    """MLA's alone. It meets `v_or_rope`, and `k` is then the values as well."""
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
    """More factors on keys and values, read as the kernel runs. A graph freezes the others."""
    tokens: int = 1
    window: int = 0
    """Each token sees only the last so many of its keys, or with 0 all."""

    @property
    def batch(self) -> int:
        return len(self.indptr) - 1

    @property
    def values(self) -> Tensor:
        return self.v_or_rope if self.q_rope is None else self.k

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return self.q.shape[0], self.q.shape[1], self.values.shape[2]

    @property
    def layout(self) -> tuple[object, ...]:
        """Calls that have the same pass the same checks, and run the same binaries.

        It leaves out the length of `indices`, which outside graphs grows at every step.
        """
        tensors = self.q, self.q_rope, self.k, self.v_or_rope, self.indptr
        layouts = layout_of(*tensors, self.sinks, *self.live_scales or ())
        return layouts, self.indices.dtype, self.cap, self.tokens, self.window

    def requests(self, start: int, stop: int) -> "DenseParams":
        rows = slice(start * self.tokens, stop * self.tokens)
        q_rope = None if self.q_rope is None else self.q_rope[rows]
        return replace(self, q=self.q[rows], q_rope=q_rope, indptr=self.indptr[start : stop + 1])


def latent_and_rope(rows: Tensor, v_dim: int) -> tuple[Tensor, Tensor]:
    return rows[..., :v_dim], rows[..., v_dim:]


# Turns arguments into a `DenseParams`, refusing by name any that the kernels would misread.
# Reads no device memory.

HALVES = (torch.bfloat16, torch.float16)
FP8S = (torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.int32, torch.int64)
MAX_BATCH = 1 << 20  # It keeps the kernels' 32-bit arithmetic exact.
# The kernels' tanh is off by about 1e-7, which the cap multiplies. Models use 30 to 50.
MAX_LOGIT_CAP = 1_000


def gqa_params(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, kv_indptr: Tensor, kv_indices: Tensor,
    sm_scale: float, logit_cap: float, sinks: Tensor | None, k_scale: float, v_scale: float,
    tokens: int = 1, window: int = 0,
) -> DenseParams:  # fmt: skip
    _expect_queries_and_keys(q, "k_cache", k_cache, "kv heads")
    expect_tensor("v_cache", v_cache, (k_cache.dtype,), (*k_cache.shape[:2], "dim"), q.device)
    _expect_lists(kv_indptr, kv_indices, q, tokens)
    if not isinstance(window, int) or not 0 <= window <= MAX_ENTRIES:
        raise ValueError(
            f"window must be an int from 0, for none, to {MAX_ENTRIES}, not {window!r}"
        )
    if sinks is not None:
        expect_tensor("sinks", sinks, FLOATS, (q.shape[1],), q.device)
    if not 0 <= (cap := expect_number("logit_cap", logit_cap)) <= MAX_LOGIT_CAP:
        raise ValueError(f"logit_cap must be from 0, for none, to {MAX_LOGIT_CAP}, not {cap}")
    scale = expect_number("sm_scale", sm_scale) * expect_number("k_scale", k_scale)
    v_scale = expect_number("v_scale", v_scale)
    params = DenseParams(
        q, None, k_cache, v_cache, kv_indptr, kv_indices, scale, v_scale, cap or None, sinks,
        tokens=tokens, window=window,
    )  # fmt: skip
    return _if_served(params, "q, k_cache and v_cache")


def mla_params(
    q: Tensor, kv_cache: Tensor, kv_indptr: Tensor, kv_indices: Tensor,
    sm_scale: float, v_dim: int, kv_scale: float, tokens: int = 1,
) -> DenseParams:  # fmt: skip
    _expect_queries_and_keys(q, "kv_cache", kv_cache, 1)
    _expect_lists(kv_indptr, kv_indices, q, tokens)
    if not isinstance(v_dim, int) or not 1 <= v_dim <= q.shape[2]:
        raise ValueError(f"v_dim must be an int from 1 to q's {q.shape[2]}, not {v_dim!r}")
    kv_scale = expect_number("kv_scale", kv_scale)
    scale = expect_number("sm_scale", sm_scale) * kv_scale
    columns = (*latent_and_rope(q, v_dim), *latent_and_rope(kv_cache, v_dim))
    params = DenseParams(*columns, kv_indptr, kv_indices, scale, kv_scale, tokens=tokens)
    return _if_served(params, "q and kv_cache")


def spec_of(params: DenseParams, window: int = 0) -> DenseSpec:
    mla = params.q_rope is not None
    dim = params.k.shape[2] + mla * params.v_or_rope.shape[2]
    _, heads, v_dim = params.out_shape
    kv_heads, fp8 = params.k.shape[1], params.k.dtype in FP8S
    return DenseSpec(heads, kv_heads, dim, v_dim, mla, fp8, params.window or window, params.tokens)


def _expect_queries_and_keys(q: Tensor, name: str, cache: Tensor, kv_heads: int | str) -> None:
    expect_tensor("q", q, HALVES, ("batch", "heads", "dim"), None)
    expect_tensor(name, cache, (q.dtype, *FP8S), ("slots", kv_heads, q.shape[2]), q.device)
    if len(q) > MAX_BATCH:
        raise ValueError(f"q has more than {MAX_BATCH} requests")
    if len(cache) > MAX_SLOTS:
        raise ValueError(f"{name} has more than {MAX_SLOTS} slots")


def _expect_lists(kv_indptr: Tensor, kv_indices: Tensor, q: Tensor, tokens: int) -> None:
    if not isinstance(tokens, int) or not 1 <= tokens <= MAX_TOKENS:
        raise ValueError(f"draft_tokens must be an int from 1 to {MAX_TOKENS}, not {tokens!r}")
    if len(q) % tokens:
        raise ValueError(f"q has {len(q)} rows, which draft_tokens={tokens} does not divide")
    expect_tensor("kv_indptr", kv_indptr, INTEGERS, (len(q) // tokens + 1,), q.device)
    expect_tensor("kv_indices", kv_indices, INTEGERS, ("entries",), q.device)
    if len(kv_indices) > MAX_ENTRIES:
        raise ValueError(f"kv_indices has more than {MAX_ENTRIES} entries")


def _if_served(params: DenseParams, names: str) -> DenseParams:
    try:
        spec_of(params)
    except ValueError as error:
        raise ValueError(f"{names} have a shape that is not served: {error}") from None
    return params


@dataclass(frozen=True)
class KernelKey:
    spec: DenseSpec
    dtype: torch.dtype
    cache_dtype: torch.dtype
    capped: bool = False
    sinks_dtype: torch.dtype | None = None
    live_scales: bool = False


def kernel_key(params: DenseParams, window: int = 0) -> KernelKey:
    return KernelKey(
        spec_of(params, window),
        dtype=params.q.dtype,
        cache_dtype=params.k.dtype,
        capped=params.cap is not None,
        sinks_dtype=None if params.sinks is None else params.sinks.dtype,
        live_scales=params.live_scales is not None,
    )
