"""`gqa_decode` and `mla_decode`, which plan, prepare and run in one call."""

from functools import cache

import torch
from torch import Tensor

from sglang_wavefill.errors import InvalidArgument
from sglang_wavefill.log import one_line
from sglang_wavefill.ops.common.compile_cache import discard_damaged_entries
from sglang_wavefill.ops.common.interface import (
    Result,
    allocate_results,
    attention_function,
    custom_op,
)
from sglang_wavefill.ops.common.operation import MAX_BATCH
from sglang_wavefill.ops.common.selftest import gluon_unless
from sglang_wavefill.ops.common.validate import (
    expect_gpu,
    expect_int,
    expect_nsplit,
    expect_out,
    expect_tensor,
)
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import MAX_TOKENS

from .arguments import Scale, cache_axes, expect_scale, is_paged, split_scales
from .decoder import DenseDecoder
from .launch import KERNEL_NAMES, launch_dense, suits_gluon_kernel
from .params import FP8S, HALVES, DenseParams, KernelKey
from .plan import plan_dense
from .reference import random_params
from .spec import MAX_ENTRIES, DenseSpec

DEEPSEEK_V_DIM = 512


@attention_function
def gqa_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indptr: Tensor | None = None,
    kv_indices: Tensor | None = None,
    *,
    block_table: Tensor | None = None,
    seq_lens: Tensor | None = None,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    draft_tokens: int = 1,
    window: int = 0,
    nsplit: int | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    """Attend each request's query heads to its keys, which groups of heads share.

    Give the keys either as lists of slots, or as a block table of pages.

    Args:
        q: `[batch, heads, dim]`, bf16 or fp16.
        k_cache: `[slots, kv heads, dim]`, or with a block table `[pages, page size, kv heads,
            dim]`. It is in the dtype of `q` or in FP8.
        v_cache: Like `k_cache`, with the value dim last.
        kv_indptr: `[batch + 1]`, never falling.
        kv_indices: Request `r` has the slots `kv_indices[kv_indptr[r] : kv_indptr[r + 1]]`. One
            outside the cache, such as -1, is no key.
        block_table: `[batch, width]`, each request's pages in order.
        seq_lens: `[batch]`, each request's count of keys.
        sm_scale: The factor on `q · k`. The default is `dim ** -0.5`.
        logit_cap: If positive, a logit `s` becomes `logit_cap * tanh(s / logit_cap)`.
        sinks: One natural-log logit per head, added once to the denominator.
        k_scale: A key is what `k_cache` holds, times this number or one-element float32 tensor.
        v_scale: A value is what `v_cache` holds, times this.
        draft_tokens: The rows of `q` and of the result that each request has, to verify a chain.
            Their own keys are the request's last, and each sees the keys up to its own.
        window: If positive, a token sees only the last so many of its keys.
        nsplit: The segments to split a request into, on average. `None` lets the planner choose.
        out: Where to put the result, `[batch, heads, value dim]` in the dtype of `q`.
        return_lse: Whether to return `(out, lse)`, with the natural log of each softmax's
            denominator as float32 `[batch, heads]`.

    Raises:
        ValueError: An argument has the wrong shape, dtype or device. The message names it.
    """
    paged = is_paged(kv_indptr, kv_indices, block_table, seq_lens)
    expect_tensor("q", q, HALVES, ("batch", "heads", "dim"), None)
    axes, dtypes = cache_axes(k_cache, paged, "kv heads", mla=False), (q.dtype, *FP8S)
    expect_tensor("k_cache", k_cache, dtypes, (*axes, q.shape[2]), q.device)
    expect_tensor("v_cache", v_cache, (k_cache.dtype,), (*k_cache.shape[:-1], "dim"), q.device)
    v_dim = v_cache.shape[-1]
    out, lse = allocate_results(q, (q.shape[0], q.shape[1], v_dim), out, None, return_lse)
    _decode(
        q, k_cache, v_cache, None, None, kv_indptr, kv_indices, block_table, seq_lens, sinks,
        *split_scales(k_scale, v_scale), sm_scale, logit_cap, v_dim, draft_tokens, window, nsplit,
        out, lse,
    )  # fmt: skip
    return out if lse is None else (out, lse)


@attention_function
def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    kv_indptr: Tensor | None = None,
    kv_indices: Tensor | None = None,
    *,
    block_table: Tensor | None = None,
    seq_lens: Tensor | None = None,
    sm_scale: float,
    q_rope: Tensor | None = None,
    rope_cache: Tensor | None = None,
    v_dim: int | None = None,
    kv_scale: Scale = 1.0,
    draft_tokens: int = 1,
    nsplit: int | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    """Attend each request's heads to one latent cache that they all share.

    A key is its latent columns and then its RoPE columns. The latent columns are also the value.
    Arguments that are not listed here are as for `gqa_decode`.

    Args:
        q: `[batch, heads, dim]`, or only the latent columns if `q_rope` is given.
        kv_cache: `[slots, 1, dim]`, or with a block table `[pages, page size, 1, dim]` or `[pages,
            page size, dim]`. It has only the latent columns if `rope_cache` is given.
        q_rope: The queries' RoPE columns, if they are apart.
        rope_cache: The keys' RoPE columns, if they are apart.
        v_dim: The count of latent columns. The default is that of a part given apart, or else 512.
        kv_scale: A key is what the caches hold, times this number or one-element float32 tensor.
    """
    paged = is_paged(kv_indptr, kv_indices, block_table, seq_lens)
    latent = expect_tensor("q", q, HALVES, ("batch", "heads", "dim"), None).shape[2]
    dim = latent + (0 if q_rope is None else _rope_dim("q_rope", q_rope, q))
    axes, dtypes = cache_axes(kv_cache, paged, 1, mla=True), (q.dtype, *FP8S)
    expect_tensor(
        "kv_cache", kv_cache, dtypes, (*axes, dim if rope_cache is None else "dim"), q.device
    )
    if v_dim is None:
        v_dim = DEEPSEEK_V_DIM if rope_cache is None else kv_cache.shape[-1]
        v_dim = v_dim if q_rope is None else latent
    expect_int("v_dim", v_dim, 1, dim)
    if q_rope is not None and v_dim != latent:
        raise InvalidArgument(f"v_dim must be the {latent} columns of q, not {v_dim}")
    if rope_cache is not None and v_dim != kv_cache.shape[-1]:
        raise InvalidArgument(f"kv_cache has {kv_cache.shape[-1]} columns, but v_dim is {v_dim}")
    out, lse = allocate_results(q, (q.shape[0], q.shape[1], v_dim), out, None, return_lse)
    _decode(
        q, kv_cache, None, q_rope, rope_cache, kv_indptr, kv_indices, block_table, seq_lens, None,
        *split_scales(kv_scale, kv_scale), sm_scale, 0.0, v_dim, draft_tokens, 0, nsplit, out, lse,
    )  # fmt: skip
    return out if lse is None else (out, lse)


def _rope_dim(name: str, rope: Tensor, latent: Tensor) -> int:
    shape = (*latent.shape[:-1], "RoPE dim")
    return expect_tensor(name, rope, (latent.dtype,), shape, latent.device).shape[-1]


@custom_op("dense_decode", mutates=("out", "lse"))
def _decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor | None,
    q_rope: Tensor | None, rope_cache: Tensor | None,
    kv_indptr: Tensor | None, kv_indices: Tensor | None,
    block_table: Tensor | None, seq_lens: Tensor | None, sinks: Tensor | None,
    k_scale_tensor: Tensor | None, v_scale_tensor: Tensor | None, k_scale: float, v_scale: float,
    sm_scale: float | None, logit_cap: float, v_dim: int, draft_tokens: int, window: int,
    nsplit: int | None, out: Tensor, lse: Tensor | None,
) -> None:  # fmt: skip
    """Run either function on a decoder of its own. It is MLA if there is no `v_cache`."""
    # A search for shared prefixes pays only if many layers use its result.
    mla, overrides = v_cache is None, Overrides(expect_nsplit(nsplit), share_prefixes=False)
    expect_scale("kv_scale" if mla else "k_scale", k_scale_tensor, k_scale, q.device)
    expect_scale("v_scale", v_scale_tensor, v_scale, q.device)
    expect_int("draft_tokens", draft_tokens, 1, MAX_TOKENS)
    expect_int("window", window, 0, MAX_ENTRIES)
    batch, spare = divmod(len(q), draft_tokens)
    if spare:
        raise InvalidArgument(f"q has {len(q)} rows, which {draft_tokens=} does not divide")
    if len(q) > MAX_BATCH:
        raise InvalidArgument(f"q has more than {MAX_BATCH} rows")
    dim = q.shape[2] + (0 if q_rope is None else q_rope.shape[2])
    kv_heads, fp8 = 1 if mla else k_cache.shape[-2], k_cache.dtype in FP8S
    try:
        spec = DenseSpec(q.shape[1], kv_heads, dim, v_dim, mla, fp8, window, draft_tokens)
    except ValueError as error:
        names = "q and kv_cache" if mla else "q, k_cache and v_cache"
        raise InvalidArgument(f"{names} have a shape that is not served: {error}") from None
    gpu = expect_gpu("q", q.device)
    if batch == 0:
        expect_out(out, (0, spec.heads, v_dim), q)
        return

    decoder = _SingleCall(spec, q.device, batch, gpu, overrides)
    meta = decoder.prepare(
        decoder.plan(batch), kv_indptr, kv_indices,
        block_table=block_table, seq_lens=seq_lens, cache=k_cache,
    )  # fmt: skip
    decoder.run(
        meta, q, k_cache, v_cache, q_rope=q_rope, rope_cache=rope_cache,
        sm_scale=sm_scale, logit_cap=logit_cap, sinks=sinks, out=out, lse=lse,
        k_scale=k_scale if k_scale_tensor is None else k_scale_tensor,
        v_scale=v_scale if v_scale_tensor is None else v_scale_tensor,
    )  # fmt: skip


class _SingleCall(DenseDecoder):
    """A decoder with just the scratch for one batch, which serves any alignment.

    Its scratch comes from the caller's stream or graph pool, so concurrent calls share nothing.
    """

    def __init__(
        self, spec: DenseSpec, device: torch.device, batch: int, gpu: Gpu, overrides: Overrides
    ) -> None:
        self._batch = batch
        super().__init__(spec, device, selftest=False, gpu=gpu, overrides=overrides)

    def _scratch_bytes(self) -> int:
        return self.plan(self._batch).scratch_bytes

    def _admit(self, key: KernelKey, params: DenseParams, out: Tensor) -> None:
        if self.use_gluon:
            unaligned = "takes only rows that are aligned to 16 bytes"
            aligned = suits_gluon_kernel(params, out)
            self.use_gluon = gluon_unless(_compile_failure(self.gpu, key) if aligned else unaligned)


@cache
def _compile_failure(gpu: Gpu, key: KernelKey) -> str | None:
    """Return why the Gluon kernel does not compile, if it does not.

    It compiles from CPU stand-ins and launches nothing, so it is safe while a graph is captured.
    """
    discard_damaged_entries(KERNEL_NAMES)
    params, plan = random_params(key, [1], "cpu"), plan_dense(gpu, key.spec, 1)
    out, lse = allocate_results(params.q, params.out_shape, None, None, key.lse)
    scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8, device="cpu")
    try:
        launch_dense(params, out, params.indices, scratch, plan, True, lse=lse, compile_only=True)
    except Exception as error:  # Triton's failures share no narrower base.
        return f"does not compile for {gpu}: {one_line(error)}"
    return None
