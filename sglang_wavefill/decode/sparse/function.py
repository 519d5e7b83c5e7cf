"""`sparse_decode`, the public function."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from ...kernels.primitives import INTERPRETED
from ...kernels.sparse.cache import SparseCache
from ...kernels.sparse.launch import launch_balance, launch_sparse, scratch_for, suits_tuned_kernel
from ...kernels.sparse.v4_layout import DIM
from ...log import one_line
from ...planner.grid import Cut
from ...planner.layers import DSA_RATIO, Layer
from ...planner.pins import Pins
from ...planner.plan import cheapest_grid
from ...planner.variants import Variant, variants_for
from ..compile_cache import discard_damaged_entries
from ..expect import expect_gpu, expect_nsplit, expect_number
from ..verdict import warn_of_plain_kernel
from .arguments import validate_sparse
from .launches import launch_of
from .synthetic import SM_SCALE, ListShape, random_problem

# A list no wider than this is taken for a top-k, which is usually full. A wider one is taken to
# be sized by the context limit, as a C128 list is.
WIDEST_TOP_K = 2_048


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

    layer = _layer_of(q, caches)
    variants = variants_for(gpu.architecture, layer.heads, layout=layer.layout)
    grid = cheapest_grid(gpu, layer, len(q), Pins(nsplit=nsplit), variants, alone=True)
    with torch.cuda.device(q.device if q.is_cuda else -1):
        tuned = not INTERPRETED and _can_use_tuned(q, caches, out, grid.variant)
        launch = launch_of(tuned, grid.variant, grid.cut)
        # From the caller's stream or graph pool, so that concurrent calls share nothing.
        scratch = scratch_for(q, launch)
        if scratch.table is not None:
            launch_balance(caches, scratch.table, launch)
        launch_sparse(q, caches, sinks, out, scratch, sm_scale, launch)
    return out


def _can_use_tuned(q: Tensor, caches: Sequence[SparseCache], out: Tensor, variant: Variant) -> bool:
    if not suits_tuned_kernel(q, caches, out):
        obstacle: str | None = "takes only bf16 that is aligned to 16 bytes"
    else:
        obstacle = _compile_failure(q.device, variant)
    if obstacle:
        warn_of_plain_kernel(f"the tuned one {obstacle}")
    return not obstacle


@cache
def _compile_failure(device: torch.device, variant: Variant) -> str | None:
    """Only compiles, from CPU stand-ins, so it is safe while a graph is being captured."""
    discard_damaged_entries()
    small = random_problem(variant.block_h, [ListShape(1, 1, [1])], "cpu", layout=variant.layout)
    launch = launch_of(True, variant, Cut())
    tensors = (small.q, small.caches, small.sinks, small.new_out(), scratch_for(small.q, launch))
    try:
        launch_sparse(*tensors, SM_SCALE, launch, compile_only=True)
    except Exception as error:  # Triton's failures share no narrower base.
        return f"does not compile for {device}: {one_line(error)}"
    return None


def _layer_of(q: Tensor, caches: Sequence[SparseCache]) -> Layer:
    *narrower, widest = sorted(cache.width for cache in caches)
    layout = caches[0].stored_as
    ratio = DSA_RATIO if layout != "v4" else 4 if widest <= WIDEST_TOP_K else 128
    return Layer(q.shape[1], sum(narrower), widest, ratio, layout)
