"""`DenseDecoder`: plan, prepare and run for GQA, MHA and MLA."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_wavefill.errors import InvalidArgument, Unsupported
from sglang_wavefill.ops.common.dispatch import CachingBinder, layout_of
from sglang_wavefill.ops.common.interface import (
    Result,
    allocate_results,
    attention_method,
    custom_op,
)
from sglang_wavefill.ops.common.kv_indices import launch_page_packing
from sglang_wavefill.ops.common.operation import Operation, recall
from sglang_wavefill.ops.common.scheduler import launch_schedule
from sglang_wavefill.ops.common.validate import (
    expect_instance,
    expect_lse,
    expect_out,
    expect_tensor,
)
from sglang_wavefill.planner.overrides import NO_OVERRIDES
from sglang_wavefill.planner.plan import TunedLookup

from .arguments import (
    LAYER_TENSORS,
    LayerArguments,
    Scale,
    cache_axes,
    expect_block_table,
    expect_layer,
    expect_lists,
    is_paged,
    paging_of,
    params_of,
    split_scales,
)
from .launch import launch_dense, merge_config, suits_gluon_kernel
from .params import FP8S, HALVES, DenseParams, KernelKey, kernel_key
from .plan import DensePlan, plan_dense, scratch_bound
from .selftest import check_key
from .sharing.launch import launch_search
from .sharing.table import table_size
from .spec import MAX_ENTRIES, DenseSpec


class MetadataBuffers(NamedTuple):
    """The device memory that describes one step."""

    kv_indptr: Tensor
    kv_indices: Tensor
    schedule: Tensor

    def for_batch(self, batch: int) -> "MetadataBuffers":
        """Return the same memory, for a step of fewer requests."""
        return MetadataBuffers(self.kv_indptr[: batch + 1], self.kv_indices, self.schedule)


def allocate_buffers(
    spec: DenseSpec, batch: int, context: int, device: torch.device, max_keys: int | None = None
) -> MetadataBuffers:
    """Allocate for requests of up to `context` tokens each, and `max_keys` in all if known."""
    entries = batch * spec.keys_at(context)
    entries = min(entries, max_keys or entries)
    if entries > MAX_ENTRIES:
        raise Unsupported(f"{batch} requests could have more than {MAX_ENTRIES} keys in all")
    sizes = batch + 1, entries, table_size(batch)
    return MetadataBuffers(*[torch.empty(size, dtype=torch.int32, device=device) for size in sizes])


class DenseMetadata(NamedTuple):
    """One step's index lists and schedule, for all layers of one spec."""

    plan: DensePlan
    buffers: MetadataBuffers
    cache: Tensor | None
    """The paged cache for whose strides the lists were made."""
    window: int
    """The window that the kernel must still mask, or 0."""


class DenseDecoder(Operation[DenseSpec, KernelKey]):
    """Decodes GQA, MHA or MLA layers in one workspace. Use each on one stream.

    Args:
        spec: The layers' shape, or a list of a model's shapes.
        device: The GPU.
        selftest: Whether to check each kernel against float64 before its first use.
        share_prefixes: Whether `prepare` looks for requests whose keys begin alike, so that `run`
            reads those once.
        tuned_tables: A server's tables, from which plans take routes, partitions and costs.
        triton_specs: The specs for which a server's stock kernel is the Triton one.
    """

    spec_type = DenseSpec

    def __init__(
        self, spec: DenseSpec | Sequence[DenseSpec], device: torch.device | str, *,
        selftest: bool = True, share_prefixes: bool = True,
        tuned_tables: TunedLookup | None = None, triton_specs: Collection[DenseSpec] = (),
        **options: Any,
    ) -> None:  # fmt: skip
        if not share_prefixes:
            options["overrides"] = options.get("overrides", NO_OVERRIDES).unshared
        super().__init__(spec, device, selftest=selftest, **options)
        self._tuned_tables, self._triton_specs = tuned_tables, triton_specs
        self._tuned_plans: dict[tuple[int, DenseSpec], DensePlan] = {}
        self.scratch = self._empty(self._scratch_bytes(), torch.uint8)
        # One of each for each spec, because a model's kinds of layer alternate.
        self._binders = {spec: CachingBinder() for spec in self.specs}
        self._packing_binders = {spec: CachingBinder() for spec in self.specs}
        self._schedule_binder, self._search_binder = CachingBinder(), CachingBinder()
        self.key_counts = torch.zeros(2, dtype=torch.int64, device=self.device)
        """The keys listed by the steps that could share, and the reads of them that were saved."""

    def plan(self, batch: int, spec: DenseSpec | None = None) -> DensePlan:
        """Choose the launch for so many requests. With several specs, say which."""
        spec = self._choose_spec(batch, spec)
        if self._tuned_tables is None:
            return plan_dense(self.gpu, spec, batch, self.overrides)
        if (plan := self._tuned_plans.get((batch, spec))) is None:
            plan = self._tuned_plans[batch, spec] = plan_dense(
                self.gpu, spec, batch, self.overrides, self._tuned_tables,
                spec in self._triton_specs,
            )  # fmt: skip
        return plan

    def prepare(
        self, plan: DensePlan, kv_indptr: Tensor | None = None, kv_indices: Tensor | None = None,
        *, block_table: Tensor | None = None, seq_lens: Tensor | None = None,
        cache: Tensor | None = None, buffers: MetadataBuffers | None = None,
    ) -> DenseMetadata:  # fmt: skip
        """Divide a step's keys among the CTAs. This only launches kernels, so a graph may hold it.

        The keys are given as to `gqa_decode`. With `block_table`, `cache` is any one layer's
        `k_cache`, of which only the page size and the strides are read.

        `buffers` is for engines, whose graphs need fixed addresses. With it the lengths are
        trusted to fit the table, and the lists to hold no key that every token's window excludes.
        """
        expect_instance("plan", plan, DensePlan)
        spec, trusted = plan.spec, buffers is not None
        if is_paged(kv_indptr, kv_indices, block_table, seq_lens):
            block_table, seq_lens = expect_block_table(
                block_table, seq_lens, plan.batch, self.device
            )
            axes = cache_axes(cache, True, spec.kv_heads, spec.mla)
            cache = expect_tensor("cache", cache, HALVES + FP8S, (*axes, "dim"), self.device)
            if buffers is None:
                longest = block_table.shape[1] * cache.shape[1]
                if plan.batch * spec.keys_at(longest) > MAX_ENTRIES:
                    raise InvalidArgument(f"block_table could list over {MAX_ENTRIES} keys")
                buffers = allocate_buffers(spec, plan.batch, longest, self.device)
                seq_lens = seq_lens.clamp(0, longest)
            window = spec.masked_window
        else:
            lists = expect_lists(kv_indptr, kv_indices, plan.batch, self.device)
            size = table_size(plan.batch)
            schedule = self._empty(size, torch.int32) if buffers is None else buffers.schedule
            buffers, cache = MetadataBuffers(*lists, schedule), None
            window = spec.masked_window if trusted else spec.window

        if torch.compiler.is_dynamo_compiling() and cache is not None:
            _prepare_pages(self._identify(plan), *buffers, block_table, seq_lens, cache)
        elif torch.compiler.is_dynamo_compiling():
            _prepare_lists(self._identify(plan), *buffers)
        else:
            self._prepare(plan, buffers, block_table, seq_lens, cache)
        return DenseMetadata(plan, buffers, cache, window)

    @attention_method
    def run(
        self, meta: DenseMetadata, q: Tensor, k_cache: Tensor, v_cache: Tensor | None = None, *,
        q_rope: Tensor | None = None, rope_cache: Tensor | None = None,
        sm_scale: float | None = None, logit_cap: float = 0.0, sinks: Tensor | None = None,
        k_scale: Scale = 1.0, v_scale: Scale | None = None,
        out: Tensor | None = None, lse: Tensor | None = None, return_lse: bool = False,
    ) -> Result:  # fmt: skip
        """Attend one layer's queries to the step's keys.

        The arguments are those of `gqa_decode`. For MLA they are those of `mla_decode`, with its
        `kv_cache` as `k_cache` and its `kv_scale` as `k_scale`. A bad one raises `ValueError`
        before any launch.
        """
        if not (isinstance(meta, DenseMetadata) and isinstance(q, Tensor)):
            expect_instance("meta", meta, DenseMetadata)
            expect_instance("q", q, Tensor)
        plan, spec = meta.plan, meta.plan.spec
        if v_scale is None:
            v_scale = k_scale if spec.mla else 1.0
        given = LayerArguments(
            q, k_cache, v_cache, q_rope, rope_cache, sinks, *split_scales(k_scale, v_scale),
            sm_scale, logit_cap,
        )  # fmt: skip
        shape, given_out = (plan.batch * spec.tokens, spec.heads, spec.v_dim), out
        out, lse = allocate_results(q, shape, out, lse, return_lse)
        if torch.compiler.is_dynamo_compiling():
            step = self._identify(plan), *meta.buffers, meta.cache, meta.window
            _run(*(*step, *given, out, lse))
        else:
            self._run(meta, given, out, lse, out_is_ours=given_out is None)
        return (out, lse) if return_lse and lse is not None else out

    def _expect_spec(self, spec: Any) -> DenseSpec:
        checked = super()._expect_spec(spec)
        if checked.mla and checked.kv_heads != 1:
            raise InvalidArgument(f"spec.kv_heads must be 1 for MLA, not {checked.kv_heads}")
        return checked

    def _scratch_bytes(self) -> int:
        return max(scratch_bound(spec, self.overrides) for spec in self.specs)

    def _measure_error(self, key: KernelKey, use_gluon: bool) -> float:
        return check_key(key, self.gpu, self.overrides, self.device, use_gluon=use_gluon)

    def _prepare(
        self, plan: DensePlan, buffers: MetadataBuffers, block_table: Tensor | None = None,
        seq_lens: Tensor | None = None, cache: Tensor | None = None,
    ) -> None:  # fmt: skip
        if plan.spec not in self._binders:
            raise InvalidArgument(f"plan is for {plan.spec}, which is not one of this decoder's")
        if plan.sharing and not self.overrides.share_prefixes:
            raise InvalidArgument("plan shares prefixes, which this decoder does not")
        kv_indptr, kv_indices, schedule = buffers
        if kv_indices.shape[0] == 0:
            return
        with self._on_device:
            if block_table is not None and seq_lens is not None and cache is not None:
                binder = self._packing_binders[plan.spec]
                binder.expect((cache.shape[1], layout_of(block_table, seq_lens)))
                window = plan.spec.window and plan.spec.keys_at(MAX_ENTRIES)
                lists = kv_indptr, kv_indices
                launch_page_packing(
                    block_table, seq_lens, window, paging_of(cache), *lists, binder=binder
                )
            binder = self._schedule_binder.expect((kv_indptr.dtype, schedule.data_ptr() % 16))
            launch_schedule(kv_indptr, kv_indices.shape[0], schedule, plan, binder=binder)
            if plan.sharing:
                binder = self._search_binder.expect((binder.layout, plan, kv_indices.dtype))
                launch_search(
                    *buffers, self.key_counts, plan.sharing, plan.spec.tokens,
                    merge_config(plan).radix, binder=binder,
                )  # fmt: skip

    def _run(
        self, meta: DenseMetadata, given: LayerArguments, out: Tensor, lse: Tensor | None,
        out_is_ours: bool = False,
    ) -> None:  # fmt: skip
        """Launch the layer. Its tensors are checked only if they are unlike the last layer's."""
        plan, (kv_indptr, kv_indices, schedule), example, window = meta
        binder = self._binders.get(plan.spec)
        if binder is None:
            raise InvalidArgument(f"meta is for {plan.spec}, which is not one of this decoder's")
        # `prepare` has checked the lists, so only what selects a binary is taken from them.
        step = plan, window, kv_indptr.dtype, kv_indices.dtype, schedule.data_ptr() % 16
        tensors = layout_of(*given[:LAYER_TENSORS], None if out_is_ours else out, lse, example)
        layout = step, tensors, given.logit_cap == 0
        is_new = binder.layout != layout
        if is_new:
            expect_layer(given, plan.spec, plan.batch * plan.spec.tokens, example, self.device)
            expect_out(out, (*given.q.shape[:2], plan.spec.v_dim), given.q)
            expect_lse(lse, given.q)
        params = params_of(given, plan.spec, kv_indptr, kv_indices, example is not None, window)
        if kv_indices.shape[0] == 0 or params.k.shape[0] == 0:
            _attend_to_nothing(params, out, lse)
            return
        with self._on_device:
            if is_new:
                self._admit(kernel_key(plan.spec, params, lse is not None), params, out)
                binder.expect(layout)
            launch_dense(
                params, out, schedule, self.scratch, plan, self.use_gluon, lse=lse, binder=binder
            )

    def _admit(self, key: KernelKey, params: DenseParams, out: Tensor) -> None:
        """Raise unless the chosen kernel is right for calls like this one."""
        if not suits_gluon_kernel(params, out):
            names = "q, q_rope, k_cache, rope_cache" if key.spec.mla else "q, k_cache, v_cache"
            raise InvalidArgument(f"{names} and out must have their rows aligned to 16 bytes")
        self._check_once(key)


def _attend_to_nothing(params: DenseParams, out: Tensor, lse: Tensor | None) -> None:
    """Fill in the results without a launch, since an empty tensor has no address."""
    out.zero_()
    if lse is not None:
        lse[:] = -torch.inf if params.sinks is None else params.sinks.detach()


@custom_op("dense_prepare_lists", mutates=("schedule",))
def _prepare_lists(
    identity: list[int],
    kv_indptr: Tensor,
    kv_indices: Tensor,
    schedule: Tensor,
) -> None:
    decoder, plan = recall(identity)
    decoder._prepare(plan, MetadataBuffers(kv_indptr, kv_indices, schedule))


@custom_op("dense_prepare_pages", mutates=MetadataBuffers._fields)
def _prepare_pages(
    identity: list[int], kv_indptr: Tensor, kv_indices: Tensor,
    schedule: Tensor, block_table: Tensor | None, seq_lens: Tensor | None, cache: Tensor,
) -> None:  # fmt: skip
    decoder, plan = recall(identity)
    buffers = MetadataBuffers(kv_indptr, kv_indices, schedule)
    decoder._prepare(plan, buffers, block_table, seq_lens, cache)


@custom_op("dense_run", mutates=("out", "lse"))
def _run(
    identity: list[int],
    kv_indptr: Tensor, kv_indices: Tensor, schedule: Tensor, cache: Tensor | None, window: int,
    q: Tensor, k_cache: Tensor, v_cache: Tensor | None,
    q_rope: Tensor | None, rope_cache: Tensor | None, sinks: Tensor | None,
    k_scale_tensor: Tensor | None, v_scale_tensor: Tensor | None, k_scale: float, v_scale: float,
    sm_scale: float | None, logit_cap: float, out: Tensor, lse: Tensor | None,
) -> None:  # fmt: skip
    decoder, plan = recall(identity)
    meta = DenseMetadata(plan, MetadataBuffers(kv_indptr, kv_indices, schedule), cache, window)
    given = LayerArguments(
        q, k_cache, v_cache, q_rope, rope_cache, sinks, k_scale_tensor, v_scale_tensor,
        k_scale, v_scale, sm_scale, logit_cap,
    )  # fmt: skip
    decoder._run(meta, given, out, lse)
