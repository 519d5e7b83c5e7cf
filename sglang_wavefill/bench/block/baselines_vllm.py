"""The fused block's stock sequences, each called as vLLM calls it by default on this card."""

from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from sglang_wavefill.ops.block.params import HyperConnectionWeights, ProjectionWeights, Weights
from sglang_wavefill.ops.block.spec import HEAD_DIM, SCALE_BLOCK, Linear, PieceSpec, ProjectionSpec
from sglang_wavefill.ops.sparse.spec import ROPE_DIM

from .sequence import Loaded, Product, connection_options, side_by_side

LAYERS = "vllm.model_executor.layers"
MHC = "vllm.model_executor.kernels.mhc.tilelang"
O_PROJ = "vllm.models.deepseek_v4.nvidia.ops.o_proj"
FP8 = f"{LAYERS}.quantization.fp8"
SLOW_IMPORTS = (FP8, O_PROJ, MHC)


def load_in_vllm(spec: PieceSpec, weights: Weights) -> Loaded:
    if isinstance(weights, HyperConnectionWeights):
        kernel = import_module(MHC).mhc_fused_post_pre_tilelang
        return Loaded(weights, partial(kernel, **connection_options(weights)))
    assert isinstance(spec, ProjectionSpec)
    if spec.prologue:
        return _rotate_and_project(spec, weights)
    # Each of vLLM's pieces has one FP8 layer, which comes first.
    layer = _fp8_layer(weights.matrices[0], weights.scales[0])
    others = [*map(_unquantized, spec.linears[1:], weights.matrices[1:])]
    loaded = ProjectionWeights((layer.weight, *weights.matrices[1:]), (layer.weight_scale_inv,))
    return Loaded(loaded, side_by_side([partial(layer.quant_method.apply, layer), *others]))


def _unquantized(linear: Linear, matrix: Tensor) -> Product:
    if linear.float32:
        return lambda x: torch.mm(x, matrix.T, out_dtype=torch.float32)
    return partial(torch.nn.functional.linear, weight=matrix)


def _rotate_and_project(spec: ProjectionSpec, weights: ProjectionWeights) -> Loaded:
    assert weights.freqs is not None
    o_proj = import_module(O_PROJ)
    cos_and_sin = torch.cat([weights.freqs.real, weights.freqs.imag], 1)
    wo_a = _fp8_layer(*weights.matrices, *weights.scales, is_bmm=True, bmm_batch_size=spec.groups)
    recipe, aligned = o_proj.compute_fp8_einsum_recipe()

    def run(x: Tensor, positions: Tensor) -> list[Tensor]:
        product = o_proj.deep_gemm_fp8_o_proj(
            x.view(len(x), -1, HEAD_DIM), positions, cos_and_sin, wo_a, wo_b=lambda z: z,
            n_groups=spec.groups, heads_per_group=spec.inputs // HEAD_DIM,
            nope_dim=HEAD_DIM - ROPE_DIM, rope_dim=ROPE_DIM,
            o_lora_rank=spec.outputs // spec.groups, einsum_recipe=recipe,
            tma_aligned_scales=aligned,
        )  # fmt: skip
        return [product]

    matrix, scales = (each.flatten(0, -2) for each in (wo_a.weight, wo_a.weight_scale_inv))
    return Loaded(ProjectionWeights((matrix,), (scales,), freqs=cos_and_sin), run)


def _fp8_layer(matrix: Tensor, scales: Tensor, **attributes: object) -> Any:
    """Return vLLM's own linear layer, which chooses its kernel and the layout of its weights."""
    quantization = import_module(FP8).Fp8Config(
        is_checkpoint_fp8_serialized=True, weight_block_size=[SCALE_BLOCK, SCALE_BLOCK]
    )
    only_rank = SimpleNamespace(rank_in_group=0, world_size=1)
    with (
        import_module("vllm.config").set_current_vllm_config(_config()),
        import_module("vllm.utils.torch_utils").set_default_torch_dtype(torch.bfloat16),
        patch("vllm.distributed.parallel_state._TP", only_rank),
    ):
        layer = import_module(f"{LAYERS}.linear").ReplicatedLinear(
            matrix.shape[1], matrix.shape[0], bias=False, quant_config=quantization
        )
        vars(layer).update(attributes)
        # V4-Flash stores its scales so. For DeepGEMM, float32 ones would first be requantised.
        scales = scales.to(torch.float8_e8m0fnu) if layer.quant_method.use_deep_gemm else scales
        layer.weight = torch.nn.Parameter(matrix, requires_grad=False)
        layer.weight_scale_inv = torch.nn.Parameter(scales, requires_grad=False)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


@cache
def _config() -> Any:
    """Return as much of a V4 server's configuration as a linear layer reads."""
    module = import_module("vllm.config")
    uncompiled = module.CompilationConfig(mode=module.CompilationMode.NONE, custom_ops=["all"])
    config = module.VllmConfig(compilation_config=uncompiled)
    config.model_config = SimpleNamespace(
        dtype=torch.bfloat16, hf_text_config=SimpleNamespace(model_type="deepseek_v4"),
        quantization_config=None,
    )  # fmt: skip
    return config
