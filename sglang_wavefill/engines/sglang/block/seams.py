"""Swaps our kernels in for the engine's, while one step is captured.

The engine's own `forward` still runs, with its streams, padding and all-reduce. Only the calls at
the ends of its branches change, and all is put back when the step returns.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.layers.attention.dsv4 import compressor
from sglang.srt.models import deepseek_v4
from torch import Tensor

from sglang_wavefill.engines.sglang.compat import mhc_ops_getter
from sglang_wavefill.ops.block.launch import connect, project
from sglang_wavefill.ops.block.params import HyperConnectionWeights, ProjectionWeights
from sglang_wavefill.ops.block.plan import MAX_ROWS, BlockPlan, PiecePlan
from sglang_wavefill.ops.block.spec import HyperConnectionSpec, ProjectionSpec

from .model import WO_A_EQUATION, V4Layers, linears_of, projection_weights

Swaps = Iterator[AbstractContextManager[Any]]


@contextmanager
def swapped_in(model: V4Layers, plan: BlockPlan) -> Iterator[None]:
    """Make the model run the plan's pieces on our kernels."""
    with ExitStack() as stack:
        for swap in _side_streams(model, plan):
            stack.enter_context(swap)
        for piece in plan.ours.values():
            for swap in _swaps_of(model, piece):
                stack.enter_context(swap)
        yield


def _swaps_of(model: V4Layers, plan: PiecePlan) -> Swaps:
    spec = plan.spec
    if isinstance(spec, HyperConnectionSpec):
        return _hyper_connection(model, plan)
    if spec.prologue == "inverse_rope":
        return _inverse_rope_and_wo_a(plan)
    return _compressor(plan, spec) if spec.float32 else _linear(model, plan, spec)


def _side_streams(model: V4Layers, plan: BlockPlan) -> Swaps:
    # Before 0.5.19, a layer frees `wqkv_a`'s output while the KV stream may still be reading it,
    # and the main stream can reuse that memory. So it is held until the next layer's is made.
    latest: deque[Any] = deque(maxlen=1)
    for attention in model.attentions:
        yield attention.wqkv_a.register_forward_hook(lambda _, __, output: latest.append(output))
        if plan.side_streams.ours:
            yield patch.object(attention, "_multi_stream_bs_limit", MAX_ROWS)


def _linear(model: V4Layers, plan: PiecePlan, spec: ProjectionSpec) -> Swaps:
    """Replace the product inside a linear layer, which leaves `wo_b` its all-reduce."""
    weights = {
        linear: projection_weights(spec, attention)
        for attention in model.attentions
        if (linear := linears_of(attention).get(spec.kind))
    }

    def apply(linear: Any, x: Tensor, bias: None = None) -> Tensor:
        return project(plan, weights[linear], x)

    for linear in weights:
        yield patch.object(linear.quant_method, "apply", apply)
    if spec.prologue == "norm":  # The plan has then made all of the norm's readers ours.
        for attention in model.attentions:
            yield patch.object(attention.q_norm, "forward", lambda q: q)


def _compressor(plan: PiecePlan, spec: ProjectionSpec) -> Swaps:
    """Replace one kind of compressor's product. All kinds share a function, and differ in size."""
    others = compressor.linear_bf16_fp32

    def linear(x: Tensor, weight: Tensor) -> Any:
        if len(weight) != spec.outputs:
            return others(x, weight)
        return project(plan, ProjectionWeights(weight), x)

    yield patch.object(compressor, "linear_bf16_fp32", linear)


def _inverse_rope_and_wo_a(plan: PiecePlan) -> Swaps:
    """Put off the inverse RoPE, and do it in the kernel of the product that follows it."""
    put_off: list[tuple[Tensor, Tensor]] = []
    others = torch.einsum

    def rope(_q: Tensor, _k: None, freqs: Tensor, *, positions: Tensor, inverse: bool) -> None:
        assert inverse and not put_off
        put_off.append((freqs, positions))

    def einsum(equation: Any, *operands: Any) -> Tensor:
        if not (put_off and equation == WO_A_EQUATION):
            return others(equation, *operands)
        (x, weight), (freqs, positions) = operands, put_off.pop()
        weights = ProjectionWeights(weight.flatten(0, 1), freqs=freqs)
        return project(plan, weights, x.flatten(1), positions).view(*x.shape[:2], -1)

    yield patch.object(deepseek_v4, "fused_rope_inplace", rope)
    yield patch.object(torch, "einsum", einsum)


def _hyper_connection(model: V4Layers, plan: PiecePlan) -> Swaps:
    """Replace each post and the pre after it. The first pre and the last post stay stock."""

    def post_and_pre(
        x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, fn: Tensor, scale: Tensor,
        base: Tensor, rms_eps: float, hc_eps: float, _sinkhorn_eps: float, post_gain: float,
        iterations: int, *, norm_weight: Tensor, norm_eps: float,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        weights = HyperConnectionWeights(
            fn, scale, base, norm_weight, rms_eps, hc_eps, norm_eps, post_gain, iterations
        )
        inputs = (each.contiguous() for each in (x, residual, post.flatten(1), comb))
        return connect(plan, weights, *inputs)

    getter = mhc_ops_getter(deepseek_v4)
    kernels = getattr(deepseek_v4, getter)()._replace(mhc_fused_post_pre=post_and_pre)
    yield patch.object(deepseek_v4, getter, lambda: kernels)
    # The piece was refused at start-up if this release cannot be switched for one step.
    if not model.layers[0].use_fused_mhc_post_pre:
        for module in (model.decoder, *model.layers):
            yield patch.object(module, "use_fused_mhc_post_pre", True)
