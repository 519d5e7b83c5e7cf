"""`SparseDecoder`: plan, prepare and run for V4's and DSA's attention."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_wavefill.errors import InvalidArgument
from sglang_wavefill.ops.common.dispatch import CachingBinder, layout_of
from sglang_wavefill.ops.common.interface import (
    Result,
    allocate_results,
    attention_method,
    custom_op,
)
from sglang_wavefill.ops.common.operation import MAX_BATCH, Operation, recall
from sglang_wavefill.ops.common.validate import expect_instance, expect_int, expect_number
from sglang_wavefill.ops.sparse.kernels.scheduler import schedule_size
from sglang_wavefill.planner.plan import (
    DSA_RATIO,
    FORCED,
    SCRATCH_BYTES,
    SEGMENT_BYTES,
    TunedLookup,
)

from .arguments import MAX_WIDTH, expect_caches, expect_layer
from .cache import SparseCache, flatten_caches, unflatten_caches
from .config import KernelConfig, LaunchConfig, configs_for
from .launch import Scratch, launch_balance, launch_sparse, suits_gluon_kernel
from .plan import SparsePlan, plan_sparse
from .selftest import KernelKey, check_configs
from .spec import LATENT_DIM, LAYER_KINDS, MAX_HEADS, TOKEN_BYTES, SparseSpec


class SparseMetadata(NamedTuple):
    """One step's schedule, for all layers of one spec."""

    plan: SparsePlan
    schedule: Tensor | None
    """`None` for a uniform split, where each CTA finds its own work."""
    widths: list[int]
    """Of the index lists that the schedule was made for."""


class SparseDecoder(Operation[SparseSpec, KernelKey]):
    """Decodes V4 or DSA layers in one workspace. Use each on one stream.

    Args:
        spec: The layers' shape, or a list of a model's shapes, with the same heads and layout.
        device: The GPU.
        selftest: Whether to check each kernel against float64 before its first use.
        page_sizes: For the self-test: the window's, then each extra cache's. All share binaries.
        tuned_tables: Measured choices, which take the place of the cost model's.
        configs: The kernel configurations to choose among, if not all that suit the GPU.
    """

    spec_type = SparseSpec

    def __init__(
        self, spec: SparseSpec | Sequence[SparseSpec], device: torch.device | str, *,
        selftest: bool = True, page_sizes: Sequence[int] = (64, 2),
        tuned_tables: TunedLookup | None = None, configs: Sequence[KernelConfig] = (),
        **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(spec, device, selftest=selftest, **options)
        self._heads, self._layout = self.specs[0].heads, self.specs[0].layout
        if any((each.heads, each.layout) != (self._heads, self._layout) for each in self.specs):
            raise InvalidArgument("spec must list layers of the same heads and layout")
        self.configs = tuple(configs) or configs_for(
            self.gpu.architecture, self._heads, self.overrides.block_h, self._layout
        )
        self.tuned_tables, self._page_sizes = tuned_tables, page_sizes
        # One for each compress ratio, because a model's kinds of layer alternate.
        self._binders: dict[int, CachingBinder] = defaultdict(CachingBinder)
        self._plans: dict[tuple[SparseSpec, int], SparsePlan] = {}
        self.scratch, self.counters = self._allocate_scratch()

    @property
    def usual_key(self) -> KernelKey:
        """The binaries that a server launches: V4's models have float32 sinks, and DSA's none."""
        return KernelKey(torch.float32 if self._layout == "v4" else None)

    def plan(self, batch: int, spec: SparseSpec | None = None) -> SparsePlan:
        """Choose the launch for so many rows of `q`. With several specs, say which.

        The workspace suits any spec of this layout, as an engine needs: only a layer's first call
        shows its lists' widths.
        """
        expect_int("batch", batch, 1, MAX_BATCH)
        spec = self._choose_spec(batch, None) if spec is None else spec
        expect_instance("spec", spec, SparseSpec)
        if (plan := self._plans.get((spec, batch))) is None:
            if self._expect_spec(spec).layout != self._layout:
                raise InvalidArgument(f"spec.layout must be the decoder's, {self._layout!r}")
            plan = self._plans[spec, batch] = self._make_plan(spec, batch)
        return plan

    def plan_with(self, launch: LaunchConfig) -> SparsePlan:
        """Return a plan that forces this launch, for the tuner and the benchmarks."""
        return SparsePlan(self.gpu, launch, self.overrides, FORCED)

    def prepare(
        self, plan: SparsePlan, caches: Sequence[SparseCache], *, buffer: Tensor | None = None
    ) -> SparseMetadata:
        """Divide a step's keys among the CTAs. This only launches a kernel, so a graph may hold it.

        `caches` are any one layer's, of which only the lengths and the lists' widths are read.
        `buffer` is for engines, whose graphs need the schedule at a fixed address.
        """
        expect_instance("plan", plan, SparsePlan)
        expect_caches(caches, plan.batch, self.device)
        # One compiled graph may serve many batch sizes, so it cannot know the split.
        compiling = torch.compiler.is_dynamo_compiling()
        if compiling or plan.launch.split.parts:
            if buffer is None:
                buffer = self._empty(schedule_size(plan.batch), torch.int32)
            if compiling:
                _prepare(self._identify(plan), *flatten_caches(caches), buffer)
            else:
                with self._on_device:
                    launch_balance(caches, buffer, plan.launch)
        return SparseMetadata(plan, buffer, [cache.width for cache in caches])

    @attention_method
    def run(
        self, meta: SparseMetadata, q: Tensor, caches: Sequence[SparseCache], *, sm_scale: float,
        sinks: Tensor | None = None, q_rope: Tensor | None = None,
        out: Tensor | None = None, lse: Tensor | None = None, return_lse: bool = False,
    ) -> Result:  # fmt: skip
        """Attend one layer's queries to its caches, whose lengths must be those prepared.

        The arguments are those of `sparse_decode`. A bad one raises `ValueError` before any launch.
        """
        expect_instance("meta", meta, SparseMetadata)
        expect_instance("q", q, Tensor)
        plan = meta.plan
        shape = plan.batch, plan.spec.heads, LATENT_DIM
        out, lse = allocate_results(q, shape, out, lse, return_lse)
        if torch.compiler.is_dynamo_compiling():
            expect_caches(caches, plan.batch, self.device)
            _run(
                self._identify(plan), meta.schedule, meta.widths, q, *flatten_caches(caches),
                sm_scale, sinks, q_rope, out, lse,
            )  # fmt: skip
        else:
            self._run(meta, q, caches, expect_number("sm_scale", sm_scale), sinks, q_rope, out, lse)
        return (out, lse) if return_lse and lse is not None else out

    def _expect_spec(self, spec: Any) -> SparseSpec:
        checked = super()._expect_spec(spec)
        expect_int("spec.heads", checked.heads, 1, MAX_HEADS)
        expect_int("spec.window", checked.window, 0, MAX_WIDTH)
        expect_int("spec.capacity", checked.capacity, 0, MAX_WIDTH)
        if checked.layout not in [*TOKEN_BYTES]:
            raise InvalidArgument(f"spec.layout must be one of {[*TOKEN_BYTES]}")
        ratios = [*LAYER_KINDS] if checked.layout == "v4" else [DSA_RATIO]
        if checked.ratio not in ratios:
            raise InvalidArgument(f"spec.ratio must be one of {ratios}, not {checked.ratio}")
        return checked

    def _make_plan(self, spec: SparseSpec, batch: int) -> SparsePlan:
        return plan_sparse(self.gpu, spec, batch, self.overrides, self.configs, self.tuned_tables)

    def _allocate_scratch(self) -> tuple[Tensor, Tensor | None]:
        """Return scratch for any plan's partial results, and the counters of its fused merge."""
        counters = self._empty(SCRATCH_BYTES // SEGMENT_BYTES, torch.int32).zero_()
        return self._empty(SCRATCH_BYTES, torch.uint8), counters

    def _measure_error(self, key: KernelKey, use_gluon: bool) -> float:
        configs, error = check_configs(
            self.configs, key, use_gluon=use_gluon, heads=self._heads, page_sizes=self._page_sizes,
            device=self.device,
        )  # fmt: skip
        if not self._plans:  # Plans then use the registers and memory of the compiled binaries.
            self.configs = configs
        return error

    def _run(
        self, meta: SparseMetadata, q: Tensor, caches: Sequence[SparseCache], sm_scale: float,
        sinks: Tensor | None, q_rope: Tensor | None, out: Tensor, lse: Tensor | None,
    ) -> None:  # fmt: skip
        """Launch the layer. Its tensors are checked only if they are unlike the last layer's."""
        plan, schedule, widths = meta
        launch, binder = plan.launch, self._binders[plan.spec.ratio]
        layout = launch, widths, layout_of(q, q_rope, sinks, out, lse), _layout_of_caches(caches)
        with self._on_device:
            if binder.layout != layout:
                if plan.spec.layout != self._layout:  # Its kernels would escape the self-test.
                    raise InvalidArgument(f"meta is not for this decoder's {self._layout} rows")
                expect_layer(
                    q, q_rope, caches, sinks, out, lse, plan.batch, plan.spec.heads, self.device
                )
                _expect_as_prepared(caches, meta)
                key = KernelKey(None if sinks is None else sinks.dtype, lse is not None)
                self._admit(key, launch.config, suits_gluon_kernel(q, caches, out, q_rope))
                binder.expect(layout)
            launch_sparse(
                q, caches, sinks, out, Scratch(self.scratch, schedule, self.counters), sm_scale,
                launch, self.use_gluon, q_rope=q_rope, lse=lse, binder=binder,
            )  # fmt: skip

    def _admit(self, key: KernelKey, config: KernelConfig, suits_gluon: bool) -> None:
        """Raise unless the chosen kernel is right for calls like this one."""
        if not suits_gluon:
            raise InvalidArgument("q must be bf16, and q, out and the pages aligned to 16 bytes")
        self._check_once(key)


def _layout_of_caches(caches: Sequence[SparseCache]) -> list[object] | None:
    """Return `None` for anything but a list of caches. No binder has that layout."""
    try:
        return [(c.layout, c.page_size, layout_of(c.pages, c.indices, c.lengths)) for c in caches]
    except (AttributeError, TypeError):
        return None


def _expect_as_prepared(caches: Sequence[SparseCache], meta: SparseMetadata) -> None:
    if (rows := caches[0].stored_as) != meta.plan.spec.layout:
        raise InvalidArgument(f"caches hold {rows} rows, not the spec's {meta.plan.spec.layout}")
    if (widths := [cache.width for cache in caches]) != meta.widths:
        raise InvalidArgument(f"caches have lists {widths} wide, not the prepared {meta.widths}")


@custom_op("sparse_prepare", mutates=("schedule",))
def _prepare(
    identity: list[int], tensors: list[Tensor], page_sizes: list[int],
    layout: str, schedule: Tensor,
) -> None:  # fmt: skip
    decoder, plan = recall(identity)
    decoder.prepare(plan, unflatten_caches(tensors, page_sizes, layout), buffer=schedule)


@custom_op("sparse_run", mutates=("out", "lse"))
def _run(
    identity: list[int], schedule: Tensor | None, widths: list[int],
    q: Tensor, tensors: list[Tensor], page_sizes: list[int], layout: str, sm_scale: float,
    sinks: Tensor | None, q_rope: Tensor | None, out: Tensor, lse: Tensor | None,
) -> None:  # fmt: skip
    decoder, plan = recall(identity)
    meta, caches = (
        SparseMetadata(plan, schedule, widths),
        unflatten_caches(tensors, page_sizes, layout),
    )
    decoder.run(meta, q, caches, sm_scale=sm_scale, sinks=sinks, q_rope=q_rope, out=out, lse=lse)
