"""The stock sequences that the fused block replaces, each called as SGLang calls it on sm90."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import starmap, zip_longest
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor

from sglang_wavefill.bench.runner import OPS
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.block.params import HyperConnectionWeights, ProjectionWeights, Weights
from sglang_wavefill.ops.block.spec import HEAD_DIM, SCALE_BLOCK, Linear, PieceSpec, ProjectionSpec
from sglang_wavefill.ops.sparse.spec import ROPE_DIM

SRT_LAYERS = "sglang.srt.layers"
MHC = "sglang.kernels.ops.layernorm.mhc"
FUSED_MHC = "sglang_fused_mhc"
# A piece takes the inputs of `run_piece`, which it may overwrite, and returns its outputs.
Piece = Callable[..., Sequence[Tensor]]


def stock_piece(name: str, spec: PieceSpec, weights: Weights) -> Piece:
    """Bind a stock sequence to a piece's weights. The two names differ in the hyper-connection."""
    if torch.cuda.get_device_capability()[0] != 9:
        raise Unsupported("SGLang runs this sequence by default only on sm90")
    if isinstance(weights, HyperConnectionWeights):
        return _hyper_connection(weights, fused=name == FUSED_MHC)
    assert isinstance(spec, ProjectionSpec)
    if spec.prologue == "inverse_rope":
        return _rotate_and_project(spec, weights)
    linears = [*starmap(_linear, zip_longest(spec.linears, weights.matrices, weights.scales))]

    def products(x: Tensor) -> list[Tensor]:
        return [linear(x) for linear in linears]

    if weights.norm_weight is None:
        return products
    norm = import_module(f"{SRT_LAYERS}.layernorm").RMSNorm(spec.inputs, eps=weights.norm_eps)
    norm.weight = torch.nn.Parameter(weights.norm_weight, requires_grad=False)
    return lambda x: products(norm(x))


def _linear(linear: Linear, matrix: Tensor, scales: Tensor | None) -> Callable[[Tensor], Tensor]:
    if linear.float32:
        # The function moves between releases, but its caller always imports it.
        kernel = import_module(f"{SRT_LAYERS}.attention.dsv4.compressor").linear_bf16_fp32
        return lambda x: kernel(x, matrix)
    if not linear.fp8:
        return partial(torch.nn.functional.linear, weight=matrix)

    _set_up_deepgemm()
    dispatch = import_module(f"{SRT_LAYERS}.quantization.fp8_utils").dispatch_w8a8_block_fp8_linear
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
    _set_up_deepgemm()
    mhc = _mhc_without_a_server()
    options = {
        "fn": weights.fn, "hc_scale": weights.scale, "hc_base": weights.base,
        "rms_eps": weights.rms_eps, "hc_pre_eps": weights.hc_eps, "hc_sinkhorn_eps": weights.hc_eps,
        "hc_post_mult_value": weights.post_gain, "sinkhorn_repeat": weights.iterations,
        "norm_weight": weights.norm_weight, "norm_eps": weights.norm_eps,
    }  # fmt: skip
    if fused:
        return partial(mhc.mhc_fused_post_pre, **options)

    def run(*inputs: Tensor) -> list[Tensor]:
        residual = mhc.mhc_post(*inputs)
        return [residual, *mhc.mhc_pre(residual, **options)]

    return run


def _set_up_deepgemm() -> None:
    """Turn on dependent launch, as a server does, but compile only the row counts that we run."""
    vars(import_module(f"{SRT_LAYERS}.deep_gemm_wrapper.compile_utils")).update(
        _DO_COMPILE_ALL=False
    )
    import_module("deep_gemm").set_pdl(True)


def _mhc_without_a_server() -> ModuleType:
    """Return SGLang's hyper-connection module, told that this process is the only rank.

    It asks only to choose how to allocate. Each question has had two names.
    """
    mhc = import_module(MHC)
    vars(mhc).update(
        get_tp_group=lambda: None,
        get_parallel=lambda: SimpleNamespace(tp_group=None),
        is_dsa_prefill_cp_round_robin_split=lambda: False,
        is_dsa_prefill_cp_interleave=lambda: False,
    )
    return mhc
