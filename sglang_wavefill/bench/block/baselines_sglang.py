"""The fused block's stock sequences, each called as SGLang calls it by default on this card."""

import inspect
import os
from functools import partial
from importlib import import_module
from itertools import starmap, zip_longest
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sglang_wavefill.bench.runner import OPS
from sglang_wavefill.ops.block.params import HyperConnectionWeights, ProjectionWeights, Weights
from sglang_wavefill.ops.block.spec import (
    HEAD_DIM,
    SCALE_BLOCK,
    STREAMS,
    Linear,
    PieceSpec,
    ProjectionSpec,
)
from sglang_wavefill.ops.sparse.spec import ROPE_DIM

from .sequence import Piece, Product, connection_options, side_by_side

SRT_LAYERS = "sglang.srt.layers"
MHC = "sglang.kernels.ops.layernorm.mhc"
COMPRESSOR = f"{SRT_LAYERS}.attention.dsv4.compressor"
FP8_UTILS = f"{SRT_LAYERS}.quantization.fp8_utils"
SLOW_IMPORTS = (FP8_UTILS, COMPRESSOR, MHC, "tilelang")
MODEL = "sglang.srt.models.deepseek_v4"
TILELANG_PRE = "SGLANG_OPT_USE_TILELANG_MHC_PRE"
OFF_ON_SM120 = (TILELANG_PRE, "SGLANG_OPT_DEEPGEMM_HC_PRENORM")


def load_in_sglang(spec: PieceSpec, weights: Weights, fused_mhc: bool) -> Piece:
    if isinstance(weights, HyperConnectionWeights):
        return _hyper_connection(weights, fused_mhc)
    assert isinstance(spec, ProjectionSpec)
    if spec.prologue == "inverse_rope":
        return _rotate_and_project(spec, weights)
    linears = zip_longest(spec.linears, weights.matrices, weights.scales)
    products = side_by_side([*starmap(_linear, linears)])
    if weights.norm_weight is None:
        return products
    norm = _norm(weights.norm_weight, weights.norm_eps)
    return lambda x: products(norm(x))


def _norm(weight: Tensor, eps: float) -> Any:
    norm = import_module(f"{SRT_LAYERS}.layernorm").RMSNorm(len(weight), eps=eps)
    norm.weight = torch.nn.Parameter(weight, requires_grad=False)
    return norm


def _linear(linear: Linear, matrix: Tensor, scales: Tensor | None) -> Product:
    if linear.float32:
        # The function moves between releases, but its caller always imports it.
        kernel = import_module(COMPRESSOR).linear_bf16_fp32
        return lambda x: kernel(x, matrix)
    if not linear.fp8:
        return partial(torch.nn.functional.linear, weight=matrix)

    fp8_utils = import_module(FP8_UTILS)
    if _on_sm120():
        vars(fp8_utils).update(FP8_GEMM_RUNNER_BACKEND=fp8_utils.Fp8GemmRunnerBackend.CUTLASS)
    else:
        _set_up_deepgemm()
    dispatch = fp8_utils.dispatch_w8a8_block_fp8_linear
    # V4's checkpoints ask for scales that are powers of two, which SGLang heeds from 0.5.21.
    heeds = "act_scale_ue8m0" in inspect.signature(dispatch).parameters
    kernel = dispatch(act_scale_ue8m0=True) if heeds else dispatch()
    return lambda x: kernel(x, matrix, [SCALE_BLOCK, SCALE_BLOCK], scales)


def _rotate_and_project(spec: ProjectionSpec, weights: ProjectionWeights) -> Piece:
    rotate = import_module(f"{OPS}.dsv4").fused_rope_inplace
    by_group = weights.matrices[0].view(spec.groups, -1, spec.inputs)

    def run(x: Tensor, positions: Tensor) -> list[Tensor]:
        rope_columns = x.view(len(x), -1, HEAD_DIM)[..., -ROPE_DIM:]
        rotate(rope_columns, None, weights.freqs, positions, inverse=True)
        return [torch.einsum("rgk,gnk->rgn", x.view(len(x), spec.groups, -1), by_group).flatten(1)]

    return run


def _hyper_connection(weights: HyperConnectionWeights, fused: bool) -> Piece:
    if _on_sm120():  # A server has set these already, and its race inherits them.
        for name in OFF_ON_SM120:
            os.environ.setdefault(name, "0")
    else:
        _set_up_deepgemm()
    mhc, options = _without_a_server(MHC), connection_options(weights)
    if fused:
        return partial(mhc.mhc_fused_post_pre, **options)
    if not getattr(import_module("sglang.srt.environ").envs, TILELANG_PRE).get():
        return _layers_own_post_and_pre(weights)

    def run(*inputs: Tensor) -> list[Tensor]:
        residual = mhc.mhc_post(*inputs)
        return [residual, *mhc.mhc_pre(residual, **options)]

    return run


def _layers_own_post_and_pre(weights: HyperConnectionWeights) -> Piece:
    """Call the decoder layer's methods, whose pre is compiled Torch. 0.5.17 runs that on sm120."""
    methods = _without_a_server(MODEL).DeepseekV4DecoderLayer
    capture_mode = import_module("sglang.srt.model_executor.runner_utils.capture_mode")
    norm = _norm(weights.norm_weight, weights.norm_eps)
    layer = SimpleNamespace(
        hc_mult=STREAMS, hc_sinkhorn_iters=weights.iterations, hc_eps=weights.hc_eps,
        rms_norm_eps=weights.rms_eps,
    )  # fmt: skip

    def run(*inputs: Tensor) -> list[Tensor]:
        with capture_mode.model_capture_mode():
            residual = methods.hc_post(layer, *inputs)
            x, post, comb, _ = methods.hc_pre(
                layer, residual, weights.fn, weights.scale, weights.base, norm=norm
            )
        return [residual, post, comb, norm(x)]

    return run


def _on_sm120() -> bool:
    return torch.cuda.get_device_capability()[0] == 12


def _set_up_deepgemm() -> None:
    """Turn on dependent launch, as a server does, but compile only the row counts that we run."""
    vars(import_module(f"{SRT_LAYERS}.deep_gemm_wrapper.compile_utils")).update(
        _DO_COMPILE_ALL=False
    )
    import_module("deep_gemm").set_pdl(True)


def _without_a_server(name: str) -> ModuleType:
    """Return a module of SGLang's, told that this process is the only rank.

    A hyper-connection asks only to choose how to allocate. Each question has had two names.
    """
    module = import_module(name)
    vars(module).update(
        get_tp_group=lambda: None,
        get_parallel=lambda: SimpleNamespace(tp_group=None),
        is_dsa_prefill_cp_round_robin_split=lambda: False,
        is_dsa_prefill_cp_interleave=lambda: False,
    )
    return module
