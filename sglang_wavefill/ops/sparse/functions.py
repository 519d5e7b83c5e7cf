"""`sparse_decode`, which plans, prepares and runs in one call, and `pack_pages`."""

from collections.abc import Sequence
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
from sglang_wavefill.ops.common.selftest import gluon_unless
from sglang_wavefill.ops.common.validate import (
    FLOATS,
    expect_gpu,
    expect_int,
    expect_nsplit,
    expect_out,
    expect_tensor,
)
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.waves import ceil_div

from . import dsa_layout, v4_layout
from .arguments import MAX_PAGE_SIZE, expect_caches, expect_queries
from .cache import SparseCache, flatten_caches, spec_of, unflatten_caches
from .config import KernelConfig, LaunchConfig, SplitConfig
from .decoder import SparseDecoder
from .launch import KERNEL_NAMES, launch_sparse, partials_for, scratch_for
from .plan import SparsePlan, cheapest_launch
from .reference import SM_SCALE, ListShape, random_problem
from .selftest import KernelKey
from .spec import LATENT_DIM, ROPE_DIM, TOKEN_BYTES, SparseSpec


@attention_function
def sparse_decode(
    q: Tensor,
    caches: Sequence[SparseCache],
    *,
    sm_scale: float,
    sinks: Tensor | None = None,
    q_rope: Tensor | None = None,
    nsplit: int | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    """Attend each request's heads to its listed slots of one or two caches, under one softmax.

    Args:
        q: `[batch, heads, 512]`, or 576 for DSA, with 1 to 128 heads. Only bf16 is fast.
        caches: One or two caches of one layout. A row with no keys in either gives zeros.
        sm_scale: The factor on `q · k`.
        sinks: One natural-log logit per head, added once to the denominator.
        q_rope: DSA's last 64 columns of `q`, if they are apart. `q` then has 512.
        nsplit: The most segments to split a request into. `None` lets the planner choose.
        out: Where to put the result, `[batch, heads, 512]` in the dtype of `q`.
        return_lse: Whether to return `(out, lse)`, with the natural log of each softmax's
            denominator as float32 `[batch, heads]`.

    Raises:
        ValueError: An argument has the wrong shape, dtype or device. The message names it.
    """
    expect_queries(q)
    expect_caches(caches, q.shape[0], q.device)
    out, lse = allocate_results(q, (q.shape[0], q.shape[1], LATENT_DIM), out, None, return_lse)
    _decode(q, *flatten_caches(caches), sm_scale, sinks, q_rope, nsplit, out, lse)
    return out if lse is None else (out, lse)


def pack_pages(keys: Tensor, page_size: int, layout: str = "v4") -> Tensor:
    """Quantise keys into the uint8 pages of a `SparseCache`. Key `s` goes to slot `s`.

    Args:
        keys: `[slots, 512]` for V4, or `[slots, 576]` for DSA, with the RoPE columns last.
        page_size: Tokens per page. The last page is filled up with zeros.
        layout: `"v4"`, `"dsa"` for FP8 rows, or `"dsa_bf16"`. The cache's is `"dsa"` for either.
    """
    if layout not in [*TOKEN_BYTES]:
        raise InvalidArgument(f"layout must be one of {[*TOKEN_BYTES]}, not {layout!r}")
    is_v4 = layout == "v4"
    expect_tensor("keys", keys, FLOATS, ("slots", LATENT_DIM + ROPE_DIM * (not is_v4)), None)
    expect_int("page_size", page_size, 1, MAX_PAGE_SIZE)
    size = v4_layout.page_bytes(page_size) if is_v4 else page_size * TOKEN_BYTES[layout]
    pages = keys.new_zeros(ceil_div(keys.shape[0], page_size), size, dtype=torch.uint8)
    _pack(keys.detach(), page_size, is_v4, pages)
    return pages


@custom_op("pack_pages", mutates=("pages",))
def _pack(keys: Tensor, page_size: int, is_v4: bool, pages: Tensor) -> None:
    write_tokens = v4_layout.write_tokens if is_v4 else dsa_layout.write_tokens
    write_tokens(pages, page_size, torch.arange(len(keys), device=keys.device), keys.contiguous())


@custom_op("sparse_decode", mutates=("out", "lse"))
def _decode(
    q: Tensor, tensors: list[Tensor], page_sizes: list[int], layout: str, sm_scale: float,
    sinks: Tensor | None, q_rope: Tensor | None, nsplit: int | None,
    out: Tensor, lse: Tensor | None,
) -> None:  # fmt: skip
    caches = unflatten_caches(tensors, page_sizes, layout)
    overrides, gpu = Overrides(nsplit=expect_nsplit(nsplit)), expect_gpu("q", q.device)
    if len(q) == 0:
        expect_out(out, (0, q.shape[1], LATENT_DIM), q)
        return
    decoder = _SingleCall(q, spec_of(q, caches), gpu=gpu, overrides=overrides)
    meta = decoder.prepare(decoder.plan(len(q)), caches)
    decoder.run(meta, q, caches, sm_scale=sm_scale, sinks=sinks, q_rope=q_rope, out=out, lse=lse)


class _SingleCall(SparseDecoder):
    """A decoder with just the scratch for one `q`, which serves any dtype and alignment.

    Its scratch comes from the caller's stream or graph pool, so concurrent calls share nothing.
    """

    def __init__(self, q: Tensor, spec: SparseSpec, gpu: Gpu, overrides: Overrides) -> None:
        self._q = q
        super().__init__(spec, q.device, selftest=False, gpu=gpu, overrides=overrides)

    def _make_plan(self, spec: SparseSpec, batch: int) -> SparsePlan:
        """Plan for a call that bears its schedule's whole cost, and has no counters to merge by."""
        launch = cheapest_launch(self.gpu, spec, batch, self.overrides, self.configs, alone=True)
        return self.plan_with(launch)

    def _allocate_scratch(self) -> tuple[Tensor, None]:
        return partials_for(self._q, self.plan(len(self._q)).launch), None

    def _admit(self, key: KernelKey, config: KernelConfig, suits_gluon: bool) -> None:
        if self.use_gluon:
            unsuited = "takes only bf16 that is aligned to 16 bytes"
            obstacle = _compile_failure(self.device, config, key) if suits_gluon else unsuited
            self.use_gluon = gluon_unless(obstacle)


@cache
def _compile_failure(device: torch.device, config: KernelConfig, key: KernelKey) -> str | None:
    """Return why the Gluon kernel does not compile, if it does not.

    It compiles from CPU stand-ins and launches nothing, so it is safe while a graph is captured.
    """
    discard_damaged_entries(KERNEL_NAMES)
    small = random_problem(config.block_h, [ListShape(1, 1, [1])], "cpu", layout=config.layout)
    q, launch = small.q, LaunchConfig(config, 1, spec_of(small.q, small.caches), 1, SplitConfig())
    sinks = q.new_zeros(config.block_h, dtype=key.sinks_dtype) if key.sinks_dtype else None
    out, lse = allocate_results(q, (1, config.block_h, LATENT_DIM), None, None, key.lse)
    tensors = q, small.caches, sinks, out, scratch_for(q, launch)
    try:
        launch_sparse(*tensors, SM_SCALE, launch, use_gluon=True, lse=lse, compile_only=True)
    except Exception as error:  # Triton's failures share no narrower base.
        return f"does not compile for {device}: {one_line(error)}"
    return None
