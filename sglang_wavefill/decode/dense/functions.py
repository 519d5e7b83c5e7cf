"""`gqa_decode` and `mla_decode`, the public functions."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ...kernels.balanced.schedule import launch_schedule, table_size
from ...kernels.dense.call import DenseCall
from ...kernels.dense.launch import launch_dense, suits_tuned_kernel
from ...kernels.primitives import INTERPRETED
from ...log import one_line
from ...planner.dense.plan import plan_dense
from ...planner.devices import Gpu
from ...planner.pins import Pins
from ..compile_cache import discard_damaged_entries
from ..expect import expect_gpu, expect_nsplit, expect_out
from ..verdict import warn_of_plain_kernel
from .arguments import gqa_call, layer_of, mla_call
from .kind import Kind, cutting_of, kind_of, launch_of
from .synthetic import random_call


def gqa_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    *,
    sm_scale: float,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    draft_tokens: int = 1,
    window: int = 0,
    nsplit: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Attend request `r`'s heads to the slots `kv_indices[kv_indptr[r] : kv_indptr[r + 1]]`.

    Args:
        q: `[batch, heads, dim]`, bf16 or fp16.
        k_cache: `[slots, kv heads, dim]`, in the dtype of `q` or in FP8.
        v_cache: `[slots, kv heads, value dim]`, in the dtype of `k_cache`.
        kv_indptr: `[batch + 1]`, never falling. A row with no keys gives zeros.
        kv_indices: Slots. One outside the cache, such as -1, is no key.
        sm_scale: The factor on `q · k`.
        logit_cap: If positive, a logit `s` becomes `logit_cap * tanh(s / logit_cap)`.
        sinks: One natural-log logit per head, added once to the denominator.
        k_scale: A key is what `k_cache` holds, times this.
        v_scale: The same for a value.
        draft_tokens: Verifies a chain. Each request has so many rows of `q` and of the result.
            Their own keys end its list, and each sees the list up to its own.
        window: If positive, a token sees only the last so many of its keys.
        nsplit: The pieces to cut a request into, on average. `None` lets the planner choose.
        out: Where to put the result, `[batch, heads, value dim]` in the dtype of `q`.

    Raises:
        ValueError: An argument has the wrong shape, dtype or device. The message names it.
    """
    call = gqa_call(
        q, k_cache, v_cache, kv_indptr, kv_indices, sm_scale, logit_cap, sinks, k_scale, v_scale,
        draft_tokens, window,
    )  # fmt: skip
    return _decode(call, nsplit, out)


def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    *,
    sm_scale: float,
    v_dim: int = 512,
    kv_scale: float = 1.0,
    draft_tokens: int = 1,
    nsplit: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `gqa_decode`, on one latent cache that all heads share.

    `kv_cache` is `[slots, 1, dim]`. A row times `kv_scale` is a key, and its first `v_dim` columns
    are the value. `q` is `[batch, heads, dim]`, with the RoPE columns last.
    """
    call = mla_call(q, kv_cache, kv_indptr, kv_indices, sm_scale, v_dim, kv_scale, draft_tokens)
    return _decode(call, nsplit, out)


def _decode(call: DenseCall, nsplit: int | None, out: Tensor | None) -> Tensor:
    q, pins = call.q, Pins(nsplit=expect_nsplit(nsplit))
    gpu = expect_gpu(q)
    if out is None:
        out = q.new_empty(call.out_shape)
    expect_out(out, call.out_shape, q)
    if len(q) == 0 or len(call.indices) == 0 or len(call.first) == 0:
        return out.zero_()

    plan = plan_dense(gpu, layer_of(call), call.batch, pins)
    # From the caller's stream or graph pool, so that concurrent calls share nothing.
    table = q.new_empty(table_size(call.batch), dtype=torch.int32)
    scratch = q.new_empty(plan.scratch_bytes, dtype=torch.uint8)
    with torch.cuda.device(q.device if q.is_cuda else -1):
        tuned = not INTERPRETED and _can_use_tuned(gpu, call, out)
        launch_schedule(call.indptr, len(call.indices), table, cutting_of(plan))
        launch_dense(call, out, table, scratch, launch_of(plan, tuned))
    return out


def _can_use_tuned(gpu: Gpu, call: DenseCall, out: Tensor) -> bool:
    if not suits_tuned_kernel(call, out):
        obstacle: str | None = "takes only rows that are aligned to 16 bytes"
    else:
        obstacle = _compile_failure(gpu, kind_of(call))
    if obstacle:
        warn_of_plain_kernel(f"the tuned one {obstacle}")
    return not obstacle


@cache
def _compile_failure(gpu: Gpu, kind: Kind) -> str | None:
    """Only compiles, from CPU stand-ins, so it is safe while a graph is being captured."""
    discard_damaged_entries()
    call = replace(random_call(kind, [1], "cpu"), window=kind.layer.window)
    plan = plan_dense(gpu, kind.layer, 1)
    buffers = (
        call.q.new_empty(call.out_shape),
        call.indices,
        torch.empty(plan.scratch_bytes, dtype=torch.uint8),
    )
    try:
        launch_dense(call, *buffers, launch_of(plan, tuned=True), compile_only=True)
    except Exception as error:  # Triton's failures share no narrower base.
        return f"does not compile for {gpu}: {one_line(error)}"
    return None
