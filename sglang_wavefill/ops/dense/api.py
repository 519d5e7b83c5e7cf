"""`DenseDecoder`, which engines hold, and the public `gqa_decode` and `mla_decode`."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import one_line
from sglang_wavefill.ops.common.compile_cache import discard_damaged_entries
from sglang_wavefill.ops.common.dispatch import CachingBinder, layout_of
from sglang_wavefill.ops.common.scheduler import launch_schedule, schedule_size
from sglang_wavefill.ops.common.selftest import gluon_or_portable, warn_of_plain_kernel
from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.ops.common.validate import expect_gpu, expect_nsplit, expect_out
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides

from .launch import KERNEL_NAMES, launch_dense, suits_gluon_kernel
from .params import DenseParams, KernelKey, gqa_params, kernel_key, mla_params, spec_of
from .plan import DensePlan, plan_dense, scratch_bound
from .reference import random_params
from .selftest import check_key
from .spec import DenseSpec


@dataclass(frozen=True)
class Schedule:
    """One step's division of the work, for all layers of one shape."""

    plan: DensePlan
    table: Tensor


class DenseDecoder:
    """Once built, it allocates only results. Use each on one stream.

    Raises `Unsupported` if the kernels fail the start-up check.
    """

    def __init__(
        self, gpu: Gpu, device: torch.device, keys: Collection[KernelKey], overrides: Overrides
    ) -> None:
        self.gpu, self.overrides = gpu, overrides
        self.specs = list(dict.fromkeys(key.spec for key in keys))
        self._check = partial(check_key, gpu=gpu, overrides=overrides, device=device)
        self.use_gluon, self._errors = gluon_or_portable(
            lambda use_gluon: {key: self._check(key, use_gluon=use_gluon) for key in keys},
            overrides,
        )
        size = max(scratch_bound(spec, overrides) for spec in self.specs)
        self.scratch = torch.empty(size, dtype=torch.uint8, device=device)
        # By window, because full and window layers alternate.
        self._binders: dict[int, CachingBinder] = defaultdict(CachingBinder)
        self._schedule_binder = CachingBinder()

    @property
    def checked_error(self) -> float:
        return max(self._errors.values())

    def plan(self, spec: DenseSpec, batch: int) -> DensePlan:
        return plan_dense(self.gpu, spec, batch, self.overrides)

    def schedule(self, plan: DensePlan, indptr: Tensor, entries: int, table: Tensor) -> Schedule:
        binder = self._schedule_binder.expect((indptr.dtype, table.data_ptr() % 16))
        launch_schedule(indptr, entries, table, plan, binder=binder)
        return Schedule(plan, table)

    def decode(self, schedule: Schedule, params: DenseParams, out: Tensor | None = None) -> Tensor:
        """Raises `Unsupported`, before any launch, for a call that it cannot vouch for."""
        plan = schedule.plan
        if params.window != plan.spec.masked_window:
            params = replace(params, window=plan.spec.masked_window)
        if out is None:
            out = params.q.new_empty(params.out_shape)
        binder = self._binders[plan.spec.window]
        if binder.layout != (layout := (plan, params.layout, layout_of(out, schedule.table))):
            self._require_servable(plan, params, out)
            binder.expect(layout)
        launch_dense(params, out, schedule.table, self.scratch, plan, self.use_gluon, binder=binder)
        return out

    def _require_servable(self, plan: DensePlan, params: DenseParams, out: Tensor) -> None:
        key, rows = kernel_key(params, plan.spec.window), plan.batch * plan.spec.tokens
        if (key.spec, len(params.q)) != (plan.spec, rows):
            raise Unsupported(
                f"it is {len(params.q)} rows of {key.spec}, not {rows} of {plan.spec}"
            )
        if key not in self._errors:  # Such as sinks that the model did not announce.
            self._errors[key] = self._check(key, use_gluon=self.use_gluon)
        if (out.shape, out.dtype, out.stride(2)) != (params.out_shape, params.q.dtype, 1):
            raise Unsupported(f"its result is not {params.out_shape} in {params.q.dtype}")
        if not suits_gluon_kernel(params, out):
            raise Unsupported("its queries or its cache are not aligned to 16 bytes")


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
    params = gqa_params(
        q, k_cache, v_cache, kv_indptr, kv_indices, sm_scale, logit_cap, sinks, k_scale, v_scale,
        draft_tokens, window,
    )  # fmt: skip
    return _decode(params, nsplit, out)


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
    params = mla_params(q, kv_cache, kv_indptr, kv_indices, sm_scale, v_dim, kv_scale, draft_tokens)
    return _decode(params, nsplit, out)


def _decode(params: DenseParams, nsplit: int | None, out: Tensor | None) -> Tensor:
    q, overrides = params.q, Overrides(nsplit=expect_nsplit(nsplit))
    gpu = expect_gpu(q)
    if out is None:
        out = q.new_empty(params.out_shape)
    expect_out(out, params.out_shape, q)
    if len(q) == 0 or len(params.indices) == 0 or len(params.k) == 0:
        return out.zero_()

    plan = plan_dense(gpu, spec_of(params), params.batch, overrides)
    # From the caller's stream or graph pool, so that concurrent calls share nothing.
    table = q.new_empty(schedule_size(params.batch), dtype=torch.int32)
    scratch = q.new_empty(plan.scratch_bytes, dtype=torch.uint8)
    with torch.cuda.device(q.device if q.is_cuda else -1):
        use_gluon = not INTERPRETED and _can_use_gluon(gpu, params, out)
        launch_schedule(params.indptr, len(params.indices), table, plan)
        launch_dense(params, out, table, scratch, plan, use_gluon)
    return out


def _can_use_gluon(gpu: Gpu, params: DenseParams, out: Tensor) -> bool:
    if not suits_gluon_kernel(params, out):
        obstacle: str | None = "takes only rows that are aligned to 16 bytes"
    else:
        obstacle = _compile_failure(gpu, kernel_key(params))
    if obstacle:
        warn_of_plain_kernel(f"the tuned one {obstacle}")
    return not obstacle


@cache
def _compile_failure(gpu: Gpu, key: KernelKey) -> str | None:
    """Only compiles, from CPU stand-ins, so it is safe while a graph is being captured."""
    discard_damaged_entries(KERNEL_NAMES)
    params = replace(random_params(key, [1], "cpu"), window=key.spec.window)
    plan = plan_dense(gpu, key.spec, 1)
    buffers = (
        params.q.new_empty(params.out_shape),
        params.indices,
        torch.empty(plan.scratch_bytes, dtype=torch.uint8),
    )
    try:
        launch_dense(params, *buffers, plan, use_gluon=True, compile_only=True)
    except Exception as error:  # Triton's failures share no narrower base.
        return f"does not compile for {gpu}: {one_line(error)}"
    return None
