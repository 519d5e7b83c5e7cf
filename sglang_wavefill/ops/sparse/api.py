"""`SparseDecoder`, which engines hold, and `sparse_decode`, the public function."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import one_line
from sglang_wavefill.ops.common.compile_cache import discard_damaged_entries
from sglang_wavefill.ops.common.dispatch import CachingBinder, layout_of
from sglang_wavefill.ops.common.selftest import gluon_or_portable, warn_of_plain_kernel
from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.ops.common.validate import (
    FLOATS,
    MAX_SLOTS,
    expect_gpu,
    expect_nsplit,
    expect_number,
    expect_out,
    expect_tensor,
)
from sglang_wavefill.ops.sparse.kernels.scheduler import schedule_size
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import DSA_RATIO, SCRATCH_BYTES, SEGMENT_BYTES, TunedLookup

from .cache import SparseCache, spec_of
from .config import MAX_BALANCED_BATCH, KernelConfig, LaunchConfig, SplitConfig, configs_for
from .launch import (
    KERNEL_NAMES,
    Scratch,
    launch_balance,
    launch_sparse,
    scratch_for,
    suits_gluon_kernel,
)
from .plan import SparsePlan, cheapest_launch, plan_sparse
from .reference import SM_SCALE, ListShape, random_problem
from .selftest import check_configs
from .spec import LAYER_KINDS, MAX_HEADS, TOKEN_BYTES, SparseSpec
from .v4_layout import DIM, ROPE_DIM

# These keep the kernels' 32-bit arithmetic exact.
MAX_WIDTH = 1 << 24
MAX_PAGE_SIZE = 1 << 20
MAX_HEAD_STRIDE = 1 << 23


def validate_sparse(
    q: Tensor, caches: Sequence[SparseCache], sinks: Tensor | None, out: Tensor | None,
    q_rope: Tensor | None = None,
) -> None:  # fmt: skip
    expect_tensor("q", q, FLOATS, ("batch", "heads", "dim"), None)
    batch, heads, _ = q.shape
    if not 1 <= heads <= MAX_HEADS:
        raise ValueError(f"q must have 1 to {MAX_HEADS} heads, not {heads}")
    if not isinstance(caches, Sequence) or len(caches) not in (1, 2):
        raise ValueError("caches must be a list of one or two SparseCaches")
    for position, cache in enumerate(caches):
        _validate_cache(f"caches[{position}]", cache, batch, q.device)
    if caches[0].stored_as != caches[-1].stored_as:
        raise ValueError("caches must have the same layout and the same kind of rows")
    ends_in_rope = caches[0].layout == "dsa" and q_rope is None
    expect_tensor(
        "q", q, FLOATS, ("batch", "heads", DIM.value + ROPE_DIM.value * ends_in_rope), None
    )
    if q_rope is not None:
        expect_tensor("q_rope", q_rope, (q.dtype,), (batch, heads, ROPE_DIM.value), q.device)
    if sinks is not None:
        expect_tensor("sinks", sinks, FLOATS, (heads,), q.device)
    if out is not None:
        expect_out(out, (batch, heads, DIM.value), q)
    for name, tensor in (("q", q), ("q_rope", q_rope), ("out", out)):
        if tensor is not None and tensor.stride(1) > MAX_HEAD_STRIDE:
            raise ValueError(f"{name} has heads more than {MAX_HEAD_STRIDE} elements apart")


def _validate_cache(name: str, cache: SparseCache, batch: int, device: torch.device) -> None:
    if not isinstance(cache, SparseCache):
        raise ValueError(f"caches must hold SparseCaches, but {name} is a {type(cache).__name__}")
    if cache.layout not in ("v4", "dsa"):
        raise ValueError(f"{name}.layout must be 'v4' or 'dsa', not {cache.layout!r}")
    if not isinstance(cache.page_size, int) or not 1 <= cache.page_size <= MAX_PAGE_SIZE:
        raise ValueError(
            f"{name}.page_size must be an int from 1 to {MAX_PAGE_SIZE}, not {cache.page_size!r}"
        )
    expect_tensor(f"{name}.pages", cache.pages, (torch.uint8,), ("pages", "page bytes"), device)
    expect_tensor(f"{name}.indices", cache.indices, (torch.int32,), (batch, "width"), device)
    expect_tensor(f"{name}.lengths", cache.lengths, (torch.int32,), (batch,), device)
    size, needed = cache.pages.shape[1], cache.page_size * TOKEN_BYTES[cache.stored_as]
    # Only its size tells a DSA page's kind of rows, so that must be exact.
    as_bf16 = cache.page_size * TOKEN_BYTES["dsa_bf16"]
    if size < needed or (cache.layout == "dsa" and size != needed):
        raise ValueError(
            f"{name}.pages has {size} bytes to a page, but page_size {cache.page_size} needs "
            f"{needed}{f' for FP8 rows or {as_bf16} for bf16' if cache.layout == 'dsa' else ''}"
        )
    if cache.stored_as == "dsa" and (cache.pages.data_ptr() % 4 or cache.pages.stride(0) % 4):
        raise ValueError(f"{name}.pages holds float32 scales, so pages must be aligned to 4 bytes")
    if cache.pages.data_ptr() % 2 or cache.pages.stride(0) % 2:
        raise ValueError(f"{name}.pages holds bf16 values, so each page must start on an even byte")
    if cache.slots > MAX_SLOTS:
        raise ValueError(f"{name}.pages has more slots than an int32 index can name")
    if cache.width > MAX_WIDTH:
        raise ValueError(f"{name}.indices is wider than {MAX_WIDTH}")


class SparseDecoder:
    """Once built, it compiles nothing and allocates only results. Use each on one stream.

    Raises `Unsupported` if the kernels fail the start-up check.
    """

    def __init__(
        self, gpu: Gpu, device: torch.device, heads: int, page_sizes: Sequence[int],
        overrides: Overrides, tuned_tables: TunedLookup | None = None,
        configs: Sequence[KernelConfig] = (), layout: str = "v4",
    ) -> None:  # fmt: skip
        self.gpu, self.overrides, self.tuned_tables = gpu, overrides, tuned_tables
        configs = configs or configs_for(gpu.architecture, heads, overrides.block_h, layout)
        check = partial(check_configs, configs, heads=heads, page_sizes=page_sizes, device=device)
        self.use_gluon, checked = gluon_or_portable(
            lambda use_gluon: check(use_gluon=use_gluon), overrides
        )
        self.configs, self.checked_error = checked

        self.scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device=device)
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        self.counters = zeros(SCRATCH_BYTES // SEGMENT_BYTES)
        # The kinds alternate within a step, so each keeps a schedule of its own.
        ratios = LAYER_KINDS if layout == "v4" else [DSA_RATIO]
        self._schedules = {ratio: zeros(schedule_size(MAX_BALANCED_BATCH)) for ratio in ratios}
        self._binders: dict[int, CachingBinder] = defaultdict(CachingBinder)
        self._scheduled: dict[int, LaunchConfig] = {}
        self._plans: dict[tuple[SparseSpec, int], SparsePlan] = {}

    def plan(self, spec: SparseSpec, batch: int) -> SparsePlan:
        if (plan := self._plans.get((spec, batch))) is None:
            use_gluon = self.tuned_tables.find(spec, batch) if self.tuned_tables else None
            plan = plan_sparse(self.gpu, spec, batch, self.overrides, self.configs, use_gluon)
            self._plans[spec, batch] = plan
        return plan

    def decode(
        self, launch: LaunchConfig, q: Tensor, caches: Sequence[SparseCache], sinks: Tensor | None,
        sm_scale: float, same_lengths: bool = False, q_rope: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Raises `Unsupported`, before any launch, for tensors that the check did not cover.

        `same_lengths` promises those of the last call on this layer kind, whose schedule is reused.
        """
        if out is None:
            out = q.new_empty(*q.shape[:2], DIM.value)
        ratio, binder = launch.spec.ratio, self._binders[launch.spec.ratio]
        layout = launch, layout_of(q, q_rope, sinks, out), *map(_layout_of_cache, caches)
        if binder.layout != layout:
            _require_servable(launch, q, caches, sinks, out, q_rope)
            binder.expect(layout)
        if not same_lengths or self._scheduled.get(ratio) is not launch:
            self.schedule(launch, caches)
        scratch = Scratch(self.scratch, self._schedules[ratio], self.counters)
        launch_sparse(
            q, caches, sinks, out, scratch, sm_scale, launch, self.use_gluon,
            q_rope=q_rope, binder=binder,
        )  # fmt: skip
        return out

    def schedule(self, launch: LaunchConfig, caches: Sequence[SparseCache]) -> None:
        """A uniform cut needs none."""
        self._scheduled[launch.spec.ratio] = launch
        if launch.split.parts:
            launch_balance(caches, self._schedules[launch.spec.ratio], launch)


def _layout_of_cache(cache: SparseCache) -> object:
    return cache.layout, cache.page_size, layout_of(cache.pages, cache.indices, cache.lengths)


def _require_servable(
    launch: LaunchConfig, q: Tensor, caches: Sequence[SparseCache], sinks: Tensor | None,
    out: Tensor, q_rope: Tensor | None,
) -> None:  # fmt: skip
    try:
        validate_sparse(q, caches, sinks, out, q_rope)
    except ValueError as error:
        raise Unsupported(str(error)) from None
    if (rows := caches[0].stored_as) != launch.config.layout:
        raise Unsupported(f"the cache's rows are {rows}, not {launch.config.layout}")
    usual_sinks = getattr(sinks, "dtype", None) == (torch.float32 if rows == "v4" else None)
    if not (usual_sinks and suits_gluon_kernel(q, caches, out, q_rope)):
        raise Unsupported("q must be bf16, sinks float32, and q and the pages 16-byte aligned")


def sparse_decode(
    q: Tensor,
    caches: Sequence[SparseCache],
    *,
    sm_scale: float,
    sinks: Tensor | None = None,
    nsplit: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Attend each request's heads to its listed slots of one or two caches, under one softmax.

    Args:
        q: `[batch, heads, 512]`, or 576 for DSA, with 1 to 128 heads. bf16 gets the tuned kernel.
        caches: One or two caches of one layout. A row with no keys in either gives zeros.
        sm_scale: The factor on `q · k`.
        sinks: One natural-log logit per head, added once to the denominator.
        nsplit: The most pieces to cut a request into. `None` lets the planner choose.
        out: Where to put the result, `[batch, heads, 512]` in the dtype of `q`.

    Raises:
        ValueError: An argument has the wrong shape, dtype or device. The message names it.
    """
    validate_sparse(q, caches, sinks, out)
    sm_scale, nsplit = expect_number("sm_scale", sm_scale), expect_nsplit(nsplit)
    gpu = expect_gpu(q)
    if out is None:
        out = q.new_empty(*q.shape[:2], DIM.value)
    if len(q) == 0:
        return out

    spec = spec_of(q, caches)
    configs = configs_for(gpu.architecture, spec.heads, layout=spec.layout)
    launch = cheapest_launch(gpu, spec, len(q), Overrides(nsplit=nsplit), configs, alone=True)
    with torch.cuda.device(q.device if q.is_cuda else -1):
        use_gluon = not INTERPRETED and _can_use_gluon(q, caches, out, launch.config)
        # From the caller's stream or graph pool, so that concurrent calls share nothing.
        scratch = scratch_for(q, launch)
        if scratch.schedule is not None:
            launch_balance(caches, scratch.schedule, launch)
        launch_sparse(q, caches, sinks, out, scratch, sm_scale, launch, use_gluon)
    return out


def _can_use_gluon(
    q: Tensor, caches: Sequence[SparseCache], out: Tensor, config: KernelConfig
) -> bool:
    if not suits_gluon_kernel(q, caches, out):
        obstacle: str | None = "takes only bf16 that is aligned to 16 bytes"
    else:
        obstacle = _compile_failure(q.device, config)
    if obstacle:
        warn_of_plain_kernel(f"the tuned one {obstacle}")
    return not obstacle


@functools.cache
def _compile_failure(device: torch.device, config: KernelConfig) -> str | None:
    """Only compiles, from CPU stand-ins, so it is safe while a graph is being captured."""
    discard_damaged_entries(KERNEL_NAMES)
    small = random_problem(config.block_h, [ListShape(1, 1, [1])], "cpu", layout=config.layout)
    launch = LaunchConfig(config, 1, spec_of(small.q, small.caches), 1, SplitConfig())
    tensors = (small.q, small.caches, small.sinks, small.new_out(), scratch_for(small.q, launch))
    try:
        launch_sparse(*tensors, SM_SCALE, launch, use_gluon=True, compile_only=True)
    except Exception as error:  # Triton's failures share no narrower base.
        return f"does not compile for {device}: {one_line(error)}"
    return None
