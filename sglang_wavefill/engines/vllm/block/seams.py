"""The calls in vLLM's V4 layers that our kernels replace, while one step is captured."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor
from vllm.models.deepseek_v4.nvidia import model as model_module

from sglang_wavefill.engines.common.block.layers import Swaps
from sglang_wavefill.engines.vllm import compat
from sglang_wavefill.ops.block.launch import post_and_pre, project
from sglang_wavefill.ops.block.plan import BlockPlan, PiecePlan
from sglang_wavefill.ops.block.spec import ProjectionSpec

from .model import (
    INPUT_PROJECTIONS,
    V4Layers,
    has_piece,
    linears_of,
    projection_weights,
    reads_the_input,
)


def swaps(model: V4Layers, plan: BlockPlan) -> Swaps:
    for piece in plan.ours.values():
        if isinstance(spec := piece.spec, ProjectionSpec):
            attentions = (each for each in model.attentions if has_piece(each, spec))
            yield from (_projection(piece, spec, each) for each in attentions)
        else:  # The first pre and the last post stay stock.
            for name in compat.post_and_pre_functions(model_module):
                yield patch.object(model_module, name, partial(post_and_pre, piece))


def _projection(
    plan: PiecePlan, spec: ProjectionSpec, attention: Any
) -> AbstractContextManager[Any]:
    run = partial(project, plan, projection_weights(spec, attention))

    def input_projections(x: Tensor) -> list[Tensor | None]:
        products = dict(zip((each.name for each in spec.linears), run(x), strict=True))
        return [*map(products.get, INPUT_PROJECTIONS)]

    def output_projections(heads: Tensor, positions: Tensor) -> Any:
        return attention.wo_b(*run(heads.flatten(1), positions))

    if reads_the_input(attention, spec):
        method = compat.input_projections_method(attention)
        return patch.object(attention, method, input_projections)
    if spec.prologue:
        return patch.object(attention, "_o_proj", output_projections)
    # Only the product is replaced, which leaves `wo_b` its all-reduce.
    method = linears_of(attention)[spec.kind].quant_method
    return patch.object(method, "apply", lambda _linear, x, bias=None: run(x)[0])
