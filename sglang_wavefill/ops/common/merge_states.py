"""Merges two attention results over disjoint keys into the result over all of them.

A state is an output `[rows, heads, dim]` and its natural log-sum-exp `[rows, heads]`. A log-sum-exp
of minus infinity marks a state without keys, whose output is never read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from .compile_cache import discard_damaged_entries
from .device import on_device
from .interface import custom_op
from .triton_utils import launch_options, round_to, row_starts, strided, wait_for_previous_kernel
from .validate import FLOATS, expect_gpu, expect_tensor

# Output values that a CTA holds at once: 16 bytes of bf16 for each thread of four warps.
BLOCK_VALUES = 1_024


def merge_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the `(out, lse)` of attending to both of two disjoint sets of keys.

    Args:
        out_a: `[rows, heads, dim]` in bf16, fp16 or float32: the result over the first set.
        lse_a: Its natural log-sum-exp, float32 `[rows, heads]`. Minus infinity means no keys.
        out_b: The result over the second set, in the same shape and dtype.
        lse_b: Its log-sum-exp. A sink must be counted in only one of the two.

    Raises:
        ValueError: An argument has the wrong shape, dtype or device. The message names it.
    """
    shape = expect_tensor("out_a", out_a, FLOATS, ("rows", "heads", "dim"), None).shape
    expect_tensor("out_b", out_b, (out_a.dtype,), shape, out_a.device)
    for name, given in (("lse_a", lse_a), ("lse_b", lse_b)):
        expect_tensor(name, given, (torch.float32,), shape[:2], out_a.device, any_strides=True)
    out, lse = out_a.new_empty(shape), lse_a.new_empty(shape[:2])
    _merge(out_a, lse_a, out_b, lse_b, out, lse)
    return out, lse


@custom_op("merge_states", mutates=("out", "lse"))
def _merge(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    expect_gpu("out_a", out.device)
    if lse.numel():
        discard_damaged_entries(())
        with on_device(out.device):
            launch_merge_states(out_a, lse_a, out_b, lse_b, out, lse)


def launch_merge_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor,
    *, compile_only: bool = False,
) -> CompiledKernel:  # fmt: skip
    """Write the merge of states `a` and `b` into `out` and `lse`, which may be `a`'s own tensors.

    Outputs are bf16, fp16 or float32, and contiguous along their last axis. Log-sum-exps are
    float32. All other strides are free. The arguments must have been validated.
    """
    rows, heads, dim = out.shape
    block_d = min(triton.next_power_of_2(max(dim, 1)), BLOCK_VALUES)
    block_h = BLOCK_VALUES // block_d
    return merge_two_states.run(
        *map(strided, (out_a, lse_a, out_b, lse_b, out, lse)), rows, heads,
        DIM=dim, BLOCK_H=block_h, BLOCK_D=block_d,
        grid=(triton.cdiv(rows * heads, block_h),), num_warps=4, **launch_options(compile_only),
    )  # fmt: skip


def merge_states_reference(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the merged output and log-sum-exp, in float64."""
    lse = torch.logaddexp(lse_a.double(), lse_b.double())

    def weighted(side: Tensor, side_lse: Tensor) -> Tensor:
        weight = (side_lse.double() - lse).exp()
        return torch.where(side_lse.isneginf()[..., None], 0.0, side.double() * weight[..., None])

    return weighted(out_a, lse_a) + weighted(out_b, lse_b), lse


@triton.jit(do_not_specialize=["rows", "heads"])
def merge_two_states(
    out_a: tl.tuple, lse_a: tl.tuple, out_b: tl.tuple, lse_b: tl.tuple,
    out: tl.tuple, lse: tl.tuple, rows: tl.tensor, heads: tl.tensor,
    DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Merge `BLOCK_H` consecutive heads, which may span rows, in each CTA."""
    index = tl.program_id(0).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H)
    row, head = index // heads, index % heads
    live = row < rows
    wait_for_previous_kernel()

    a = tl.load(row_starts(lse_a, row, head), live, -float("inf"))
    b = tl.load(row_starts(lse_b, row, head), live, -float("inf"))
    row_max = tl.maximum(a, b)
    weight_a, weight_b = _weight(a, row_max), _weight(b, row_max)
    row_sum = weight_a + weight_b
    for first in range(0, DIM, BLOCK_D):
        dims = first + tl.arange(0, BLOCK_D)[None, :]
        merged = _load_output(out_a, row, head, dims, a, DIM) * (weight_a / row_sum)[:, None]
        merged += _load_output(out_b, row, head, dims, b, DIM) * (weight_b / row_sum)[:, None]
        merged = round_to(merged, out[0].dtype.element_ty)
        tl.store(row_starts(out, row, head)[:, None] + dims, merged, live[:, None] & (dims < DIM))
    tl.debug_barrier()  # Every warp must have read `lse_a` before it is overwritten.
    tl.store(row_starts(lse, row, head), row_max + tl.log(row_sum), live)


@triton.jit
def _weight(lse: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Return `exp(lse - row_max)`, which for the larger side is 1 even if it is infinite."""
    is_max = lse == row_max
    return tl.exp(tl.where(is_max, 0.0, lse) - tl.where(is_max, 0.0, row_max))


@triton.jit
def _load_output(
    out: tl.tuple, row: tl.tensor, head: tl.tensor, dims: tl.tensor, lse: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load float32 `[head, dim]`, with zeros for a state without keys, which may hold NaN."""
    wanted = (lse != -float("inf"))[:, None] & (dims < DIM)
    return tl.load(row_starts(out, row, head)[:, None] + dims, wanted, 0.0).to(tl.float32)
