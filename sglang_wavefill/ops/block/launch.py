"""Runs one piece of the fused block. It has nothing to prepare, since no piece reads a length."""

import torch
import triton
from torch import Tensor
from triton.language import constexpr

from sglang_wavefill.ops.common.dispatch import Launcher
from sglang_wavefill.ops.common.triton_utils import launch_options
from sglang_wavefill.ops.common.validate import expect_tensor

from .config import register_budget
from .kernels.hyper_connection import MIX_WARPS, SLOTS, mix_streams, update_streams
from .kernels.projection import project_rows
from .params import HyperConnectionWeights, ProjectionWeights, Weights, expect_dense
from .plan import PiecePlan
from .spec import PROJECTION_WARPS, STREAMS, WARP_COLUMNS, HyperConnectionSpec, ProjectionSpec

KERNEL_NAMES = ("project_rows", "update_streams", "mix_streams")


def run_piece(plan: PiecePlan, weights: Weights, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Return a piece's outputs. Its inputs are those of `project` or of `connect`."""
    if isinstance(weights, ProjectionWeights):
        return project(plan, weights, *inputs)
    return connect(plan, weights, *inputs)


def project(
    plan: PiecePlan, weights: ProjectionWeights, x: Tensor, positions: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Return each `x @ matrix.T`, after the spec's prologue. The inverse RoPE needs `positions`.

    Neither they nor the weights may be the output of the kernel launched just before.
    """
    spec, config, rows = plan.spec, plan.config, len(x)
    assert isinstance(spec, ProjectionSpec)
    weights.expect(spec, x.device)
    expect_tensor("x", x, (torch.bfloat16,), (rows, spec.groups * spec.inputs), x.device)
    if (freqs := weights.freqs) is not None:
        expect_tensor("positions", positions, (torch.int64, torch.int32), (rows,), x.device)
    paired = freqs is not None and freqs.is_complex()
    outs = tuple(
        x.new_empty(rows, each.outputs, dtype=torch.float32 if each.float32 else x.dtype)
        for each in spec.linears
    )
    prefetch_bytes, registers = register_budget(spec, config, plan.gpu.sms)
    multiply = Launcher(
        project_rows, INPUTS=spec.inputs, GROUPS=spec.groups,
        OUTPUTS=tuple(constexpr(each.outputs) for each in spec.linears),
        SCALE_STRIDES=tuple(constexpr(n) for each in weights.scales for n in each.stride()),
        PAIRED_FREQS=paired,
        BLOCK_N=config.columns, BLOCK_ROWS=config.rows, PREFETCH_BYTES=prefetch_bytes,
        grid=config.grid(spec, rows), num_warps=PROJECTION_WARPS, maxnreg=registers,
        **launch_options(compile_only=False),
    )  # fmt: skip
    multiply(
        x, x.stride(0), rows, positions, weights.matrices, weights.scales, weights.norm_weight,
        weights.norm_eps, None if freqs is None else freqs.view(torch.float32), outs,
    )  # fmt: skip
    return outs


def post_and_pre(
    plan: PiecePlan, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor,
    fn: Tensor, scale: Tensor, base: Tensor, rms_eps: float, hc_eps: float, _sinkhorn_eps: float,
    post_gain: float, iterations: int, *, norm_weight: Tensor, norm_eps: float, **_tiles: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Run `connect` in place of `mhc_fused_post_pre`, which SGLang and vLLM call alike."""
    weights = HyperConnectionWeights(
        fn, scale, base, norm_weight, rms_eps, hc_eps, norm_eps, post_gain, iterations
    )
    inputs = (each.contiguous() for each in (x, residual, post.flatten(1), comb))
    return connect(plan, weights, *inputs)


def connect(
    plan: PiecePlan, weights: HyperConnectionWeights,
    x: Tensor, residual: Tensor, post: Tensor, comb: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Write a sublayer's output `x` into the streams, and read the next sublayer's input from them.

    Returns the new `residual`, `post` and `comb`, and that input, normalised.
    """
    spec, config, rows = plan.spec, plan.config, len(x)
    assert isinstance(spec, HyperConnectionSpec)
    weights.expect(spec, x.device)
    expect_dense("x", x, torch.bfloat16, (rows, spec.hidden), x.device)
    expect_dense("residual", residual, torch.bfloat16, (rows, STREAMS, spec.hidden), x.device)
    expect_dense("post", post, torch.float32, (rows, STREAMS), x.device)
    expect_dense("comb", comb, torch.float32, (rows, STREAMS, STREAMS), x.device)

    grid, warps = config.grid(spec, rows), config.columns // WARP_COLUMNS
    splits = grid[0]
    new_residual, new_post, new_comb, out = map(torch.empty_like, (residual, post, comb, x))
    partials = post.new_empty(rows, splits, SLOTS.value)
    update = Launcher(
        update_streams, HIDDEN=spec.hidden, COLUMNS=config.columns, BLOCK_ROWS=config.rows,
        WARPS=warps, grid=grid, num_warps=warps, **launch_options(compile_only=False),
    )  # fmt: skip
    mix = Launcher(
        mix_streams, HIDDEN=spec.hidden, PADDED_HIDDEN=triton.next_power_of_2(spec.hidden),
        SPLITS=splits, PADDED_SPLITS=triton.next_power_of_2(splits), ITERATIONS=weights.iterations,
        grid=(rows, 2), num_warps=MIX_WARPS.value, **launch_options(compile_only=False),
    )  # fmt: skip
    update(x, residual, post, comb, rows, weights.fn, new_residual, partials)
    mix(
        new_residual, partials, weights.scale, weights.base, weights.norm_weight,
        out, new_post, new_comb,
        weights.rms_eps, weights.hc_eps, weights.norm_eps, weights.post_gain,
    )  # fmt: skip
    return new_residual, new_post, new_comb, out
