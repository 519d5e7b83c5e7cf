"""The calls in SGLang's V4 layers that our kernels replace, while one step is captured.

The engine's own `forward` still runs, with its streams, padding and all-reduce. Only the calls at
the ends of its branches change, and all is put back when the step returns.
"""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.layers.attention.dsv4 import compressor
from sglang.srt.models import deepseek_v4
from torch import Tensor

from sglang_wavefill.engines.common.block.layers import Swaps
from sglang_wavefill.engines.sglang.compat import mhc_ops_getter
from sglang_wavefill.ops.block.launch import post_and_pre, project
from sglang_wavefill.ops.block.params import ProjectionWeights
from sglang_wavefill.ops.block.plan import (
    MAX_ROWS,
    SIDE_STREAMS,
    UNCOPIED_WO_A,
    BlockPlan,
    PiecePlan,
)
from sglang_wavefill.ops.block.spec import HyperConnectionSpec, ProjectionSpec

from .model import WO_A_EQUATION, V4Layers, has_piece, linears_of, projection_weights


def swaps(model: V4Layers, plan: BlockPlan) -> Swaps:
    yield from _side_streams(model, plan)
    yield from _experts_out_of_place(model)
    if UNCOPIED_WO_A in plan.switches:
        yield from _wo_a(partial(_uncopied_wo_a, deepseek_v4.fused_rope_inplace))
    for piece in plan.ours.values():
        yield from _swaps_of(model, piece)


def _swaps_of(model: V4Layers, plan: PiecePlan) -> Swaps:
    spec = plan.spec
    if isinstance(spec, HyperConnectionSpec):
        return _hyper_connection(model, plan)
    if spec.prologue == "inverse_rope":
        return _wo_a(partial(_fused_wo_a, plan))
    attentions = (each for each in model.attentions if has_piece(each, spec))
    return chain.from_iterable(map(_SharedLaunch(plan, spec).swaps, attentions))


def _side_streams(model: V4Layers, plan: BlockPlan) -> Swaps:
    # Before 0.5.19, a layer frees `wqkv_a`'s output while the KV stream may still be reading it,
    # and the main stream can reuse that memory. So it is held until the next layer's is made.
    latest: deque[Any] = deque(maxlen=1)
    for attention in model.attentions:
        yield attention.wqkv_a.register_forward_hook(lambda _, __, output: latest.append(output))
        if SIDE_STREAMS in plan.switches:
            yield patch.object(attention, "_multi_stream_bs_limit", MAX_ROWS)


def _experts_out_of_place(model: V4Layers) -> Swaps:
    # SGLang's Triton experts overwrite their input, and do not wait for the shared expert to read
    # it on its side stream. Only timing keeps that safe, and the block changes the timing.
    return (patch.object(config, "inplace", False) for config in model.expert_configs)


class _SharedLaunch:
    """Runs the linear layers that read one input, in each layer that has the piece.

    The first call that sees the input launches for all. Each other one, which may be on a side
    stream, waits for that launch and takes its result.
    """

    def __init__(self, plan: PiecePlan, spec: ProjectionSpec) -> None:
        self._plan, self._spec = plan, spec

    def swaps(self, attention: Any) -> Swaps:
        if self._spec.prologue == "norm":
            yield patch.object(attention.q_norm, "forward", partial(self._launch, attention))
        for index, each in enumerate(self._spec.linears):
            linear = linears_of(attention)[each.name]
            if each.float32:  # A compressor calls a function, and not its linear layer.
                others = compressor.linear_bf16_fp32
                multiply = partial(self._compress, attention, index, linear.weight, others)
                yield patch.object(compressor, "linear_bf16_fp32", multiply)
            else:  # Only the product is replaced, which leaves `wo_b` its all-reduce.
                apply = partial(self._apply, attention, index)
                yield patch.object(linear.quant_method, "apply", apply)

    def _launch(self, attention: Any, x: Tensor) -> Tensor:
        # The results are held until a later layer's, or this stream could reuse one that another
        # is still reading.
        self._results = project(self._plan, projection_weights(self._spec, attention), x)
        self._layer, self._done = attention, torch.cuda.current_stream().record_event()
        return x

    def _apply(self, attention: Any, index: int, _: Any, x: Tensor, bias: None = None) -> Tensor:
        if index == 0 and self._spec.prologue is None:
            self._launch(attention, x)
        return self._take(attention, index)

    def _compress(
        self, attention: Any, index: int, own: Tensor, others: Any, x: Tensor, weight: Tensor
    ) -> Any:
        return self._take(attention, index) if weight is own else others(x, weight)

    def _take(self, attention: Any, index: int) -> Tensor:
        assert self._layer is attention
        torch.cuda.current_stream().wait_event(self._done)
        return self._results[index]


def _wo_a(run: Callable[..., Tensor]) -> Swaps:
    """Put off the inverse RoPE, and have `run` do both it and the einsum that follows it.

    `torch.einsum` is swapped only between the two calls. The experts may compile a function in the
    same step, and `torch.compile` must not take ours for Torch's own.
    """
    pending, stock = ExitStack(), torch.einsum

    def rope(q: Tensor, _k: None, freqs: Tensor, *, positions: Tensor, inverse: bool) -> None:
        def einsum(equation: str, x: Tensor, weight: Tensor) -> Tensor:
            pending.close()
            assert inverse and equation == WO_A_EQUATION
            return run(x, weight, q, freqs, positions)

        assert torch.einsum is stock, "an inverse RoPE was put off and never done"
        pending.enter_context(patch.object(torch, "einsum", einsum))

    yield pending
    yield patch.object(deepseek_v4, "fused_rope_inplace", rope)


def _fused_wo_a(
    plan: PiecePlan, x: Tensor, weight: Tensor, _: Tensor, freqs: Tensor, positions: Tensor
) -> Tensor:
    weights = ProjectionWeights((weight.flatten(0, 1),), freqs=freqs)
    (out,) = project(plan, weights, x.flatten(1), positions)
    return out.view(*x.shape[:2], -1)


def _uncopied_wo_a(
    rotate: Any, x: Tensor, weight: Tensor, rope_columns: Tensor, freqs: Tensor, positions: Tensor
) -> Tensor:
    """Have cuBLAS write the groups' results straight into rows, where an einsum needs a copy."""
    rotate(rope_columns, None, freqs, positions=positions, inverse=True)
    out = x.new_empty(len(x), *weight.shape[:2])
    torch.bmm(x.transpose(0, 1), weight.mT, out=out.transpose(0, 1))
    return out


def _hyper_connection(model: V4Layers, plan: PiecePlan) -> Swaps:
    """Replace each post and the pre after it. The first pre and the last post stay stock."""
    getter, ours = mhc_ops_getter(deepseek_v4), partial(post_and_pre, plan)
    kernels = getattr(deepseek_v4, getter)()._replace(mhc_fused_post_pre=ours)
    yield patch.object(deepseek_v4, getter, lambda: kernels)
    # The piece was refused at start-up if this release cannot be switched for one step.
    if not model.layers[0].use_fused_mhc_post_pre:
        for module in (model.decoder, *model.layers):
            yield patch.object(module, "use_fused_mhc_post_pre", True)
