"""The indexer's scorer, which engines hold, and `indexer_logits`, the public function."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import product, starmap

import torch
from torch import Tensor

from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.ops.common.compile_cache import discard_damaged_entries
from sglang_wavefill.ops.common.dispatch import CachingBinder, layout_of
from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.ops.common.validate import expect_gpu, expect_tensor
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import MAX_TOKENS, TunedLookup
from sglang_wavefill.planner.waves import ceil_div

from .config import KEY_BLOCKS, WARP_COUNTS
from .launch import KERNEL_NAMES, launch_indexer
from .params import DIM, PAGE_BYTES, IndexerParams
from .plan import IndexerPlan, plan_indexer
from .selftest import check_plan
from .spec import MAX_HEADS, IndexerSpec

# These keep the kernel's 32-bit arithmetic exact.
MAX_ROWS = 1 << 20
MAX_LISTED_PAGES = 1 << 24
MAX_SPAN = 2**31 - 1


def validate_indexer(params: IndexerParams) -> None:
    q, pages, page_table = params.q, params.pages, params.page_table
    expect_tensor("q", q, (torch.float8_e4m3fn,), ("rows", "heads", DIM.value), None)
    rows, heads, _ = q.shape
    if not 1 <= heads <= MAX_HEADS or rows > MAX_ROWS:
        raise ValueError(f"q must have 1 to {MAX_HEADS} heads, and at most {MAX_ROWS} rows")
    expect_tensor("pages", pages, (torch.uint8,), ("pages", PAGE_BYTES), q.device)
    expect_tensor("weights", params.weights, (torch.float32,), (rows, heads), q.device)
    expect_tensor("lengths", params.lengths, (torch.int32,), (rows,), q.device)
    expect_tensor("page_table", page_table, (torch.int32,), ("batch", "width"), q.device)
    if rows not in (len(page_table) * tokens for tokens in range(1, MAX_TOKENS + 1)):
        raise ValueError(
            f"page_table has {len(page_table)} rows, and q must have 1 to {MAX_TOKENS} for each, "
            f"not {rows} in all"
        )
    if page_table.numel() > MAX_LISTED_PAGES:
        raise ValueError(f"page_table has more than {MAX_LISTED_PAGES} entries")
    for name, span in (
        ("page_table", len(page_table) * page_table.stride(0)),
        ("pages", pages.stride(0)),
    ):
        if span > MAX_SPAN:
            raise ValueError(f"{name} has its rows too far apart")
    for name, tensor in (("q", q), ("pages", pages)):
        if any(n % 16 for n in (tensor.data_ptr(), *tensor.stride()[:-1])):
            raise ValueError(f"{name} must have its rows aligned to 16 bytes")


# As DeepGEMM pads its rows, which top-k kernels rely on for their wide loads.
ROW_GRAIN = 256


class IndexerScorer:
    """Once built, it compiles nothing and allocates only results. Any streams may share it.

    Raises `Unsupported` if the kernel fails the start-up check, or the pins do not fit.
    """

    def __init__(
        self, gpu: Gpu, device: torch.device, specs: Sequence[IndexerSpec], overrides: Overrides,
        tuned_tables: TunedLookup | None = None,
    ) -> None:  # fmt: skip
        self.gpu, self.overrides = gpu, overrides
        self._binder = CachingBinder()
        self.plan = cache(
            partial(plan_indexer, gpu, overrides=overrides, tuned_tables=tuned_tables)
        )
        try:
            plans = [plan_indexer(gpu, spec, 1, overrides) for spec in specs]
        except BadInput as error:
            raise Unsupported(str(error)) from None
        plans += starmap(self.plan, product(specs, tuned_tables.by_batch if tuned_tables else ()))
        binaries = {(plan.spec, plan.config): plan for plan in plans}
        self.checked_error = max(check_plan(plan, device) for plan in binaries.values())

    def logits(
        self, plan: IndexerPlan, q: Tensor, pages: Tensor, weights: Tensor, lengths: Tensor,
        page_table: Tensor, columns: int,
    ) -> Tensor:  # fmt: skip
        """Raises `Unsupported`, before any launch, for tensors that the check did not cover."""
        params = IndexerParams(q, pages, weights, lengths, page_table)
        layout = plan, columns, layout_of(q, pages, weights, lengths, page_table)
        if self._binder.layout != layout:
            _require_servable(plan, params)
            self._binder.expect(layout)
        out = weights.new_empty(len(q), ceil_div(columns, ROW_GRAIN) * ROW_GRAIN)[:, :columns]
        launch_indexer(params, out, plan, not INTERPRETED, binder=self._binder)
        return out


def _require_servable(plan: IndexerPlan, params: IndexerParams) -> None:
    try:
        validate_indexer(params)
    except ValueError as error:
        raise Unsupported(str(error)) from None
    q, spec = params.q, plan.spec
    planned = plan.batch, plan.batch * spec.tokens, spec.heads
    if (len(params.page_table), *q.shape[:2]) != planned:
        raise Unsupported(f"q is {list(q.shape)}, not {plan.batch} requests of a {spec}")


def indexer_logits(
    q: Tensor,
    pages: Tensor,
    weights: Tensor,
    lengths: Tensor,
    page_table: Tensor,
    *,
    key_block: int | None = None,
    warps: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """FP8 paged MQA logits: a key's scale times the sum over heads of `weight * relu(q · key)`.

    Args:
        q: e4m3 `[rows, heads, 128]`, with 1 to 64 heads.
        pages: uint8 `[pages, 8448]`. Each holds 64 keys of 128 e4m3 values, then 64 float32 scales.
        weights: float32 `[rows, heads]`.
        lengths: int32 `[rows]`, each row's count of keys.
        page_table: int32 `[batch, width]`. The keys of a page outside the pool, such as -1, score
            minus infinity. If `rows` is a multiple of `batch`, so many draft tokens in a row share
            each request's pages.
        key_block: Keys that a CTA takes at a time: 64, 128 or 256. `None` lets the planner choose.
        warps: Of a CTA: 4, 8 or 16, and at most one for 16 keys.
        out: Where to put the result, float32 `[rows, columns]`. It may have any number of columns.

    Returns:
        float32 `[rows, 64 * width]`. Columns past a row's length are not written.

    Raises:
        ValueError: An argument has the wrong shape, dtype or device. The message names it.
    """
    params = IndexerParams(q, pages, weights, lengths, page_table)
    validate_indexer(params)
    for name, value, allowed in (
        ("key_block", key_block, KEY_BLOCKS),
        ("warps", warps, WARP_COUNTS),
    ):
        if value is not None and not (isinstance(value, int) and value in allowed):
            raise ValueError(f"{name} must be None or one of {allowed}, not {value!r}")
    gpu = expect_gpu(q)
    if out is None:
        out = weights.new_empty(len(q), params.max_keys)
    expect_tensor("out", out, (torch.float32,), (len(q), "columns"), q.device)
    if out.numel() == 0 or page_table.numel() == 0:
        return out
    if len(out) > 1 and out.stride(0) < out.shape[1]:
        raise ValueError("out has rows that overlap")

    overrides = Overrides(key_block=key_block, indexer_warps=warps)
    plan = plan_indexer(gpu, IndexerSpec(q.shape[1], params.tokens), len(page_table), overrides)
    discard_damaged_entries(KERNEL_NAMES)
    with torch.cuda.device(q.device if q.is_cuda else -1):
        launch_indexer(params, out, plan, not INTERPRETED)
    return out
