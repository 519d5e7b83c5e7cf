"""The block's stock sequences run through the engine's own Python, down to its GPU kernels."""

import re
import sys
from dataclasses import replace
from importlib import import_module
from unittest import mock

import pytest
import torch

from sglang_wavefill.bench.block.baselines import MHC, SRT_LAYERS, stock_piece
from sglang_wavefill.bench.runner import OPS
from sglang_wavefill.models.sparse import V4_MODELS
from sglang_wavefill.ops.block.reference import random_inputs, random_weights

from .engine import on_an_h100

PIECES = {spec.kind: spec for spec in V4_MODELS["deepseek-v4-flash"].pieces(8)}
ROWS = 3


@pytest.fixture
def run(monkeypatch):
    compile_utils = import_module(f"{SRT_LAYERS}.deep_gemm_wrapper.compile_utils")
    monkeypatch.setattr(compile_utils, "_DO_COMPILE_ALL", True)

    def run(kind, name="sglang", rows=ROWS):
        weights = random_weights(spec := PIECES[kind], "cpu")
        with on_an_h100():
            piece = stock_piece(name, spec, weights)
        return [tuple(each.shape) for each in piece(*random_inputs(spec, weights, rows))]

    # It is imported first, or it would take the stand-in for an installed DeepGEMM.
    import_module(f"{SRT_LAYERS}.quantization.fp8_utils")
    monkeypatch.setitem(sys.modules, "deep_gemm", deep_gemm := mock.Mock())
    run.deep_gemm, run.compile_utils = deep_gemm, compile_utils
    return run


def stand_in(monkeypatch, module, name, **behaviour):
    """It accepts only the calls that bind to the real function's signature."""
    kernel = mock.create_autospec(getattr(import_module(module), name), **behaviour)
    monkeypatch.setattr(f"{module}.{name}", kernel)
    return kernel


def test_the_fp8_linear_follows_the_norm_and_reaches_deepgemm(run, monkeypatch):
    fp8_utils = f"{SRT_LAYERS}.quantization.fp8_utils"
    monkeypatch.setattr(f"{SRT_LAYERS}.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM", True)
    norm = import_module(f"{SRT_LAYERS}.layernorm").RMSNorm
    monkeypatch.setattr(norm, "forward", norm.forward_native)
    quantise = stand_in(
        monkeypatch, fp8_utils, "sglang_per_token_group_quant_fp8", return_value=(None, None)
    )
    product = torch.zeros(ROWS, PIECES["wq_b"].outputs)
    stand_in(monkeypatch, fp8_utils, "w8a8_block_fp8_matmul_deepgemm", return_value=product)
    assert run("wq_b") == [product.shape]
    assert quantise.call_args.args[0].float().std(1).sub(1).abs().max() < 0.1
    run.deep_gemm.set_pdl.assert_called_with(True)
    assert not run.compile_utils._DO_COMPILE_ALL


def test_the_compressors_linear_binds(run, monkeypatch):
    compressor, product = f"{SRT_LAYERS}.attention.dsv4.compressor", torch.zeros(ROWS, 1_024)
    stand_in(monkeypatch, compressor, "linear_bf16_fp32", return_value=product)
    alone = replace(PIECES["c128_wqkv_a"], linears=PIECES["c128_wqkv_a"].linears[1:])
    monkeypatch.setitem(PIECES, "compressor", alone)
    assert run("compressor") == [product.shape]


def test_the_inverse_rope_binds(run, monkeypatch):
    rope = stand_in(monkeypatch, f"{OPS}.dsv4", "fused_rope_inplace")
    assert run("wo_a") == [(ROWS, 1_024)]
    rope.assert_called_once_with(
        q=mock.ANY, k=None, freqs_cis=mock.ANY, positions=mock.ANY, inverse=True
    )


# The fused function takes another path past 32 rows.
@pytest.mark.parametrize(
    ("name", "rows"), [("sglang", 3), ("sglang_fused_mhc", 3), ("sglang_fused_mhc", 40)]
)
def test_the_hyper_connection_asks_nothing_of_a_server(run, monkeypatch, name, rows):
    mhc = import_module(MHC)
    monkeypatch.setattr(f"{SRT_LAYERS}.deep_gemm_wrapper.configurer.ENABLE_JIT_DEEPGEMM", True)
    stand_in(monkeypatch, f"{SRT_LAYERS}.deep_gemm_wrapper.entrypoint", "tf32_hc_prenorm_gemm")
    stand_in(monkeypatch, MHC, "_compute_num_split_for_mhc_pre", return_value=4)
    for each in [*vars(mhc)]:
        if re.fullmatch(r"mhc_\w+_tilelang", each):
            monkeypatch.setattr(mhc, each, mock.Mock())
        if re.fullmatch(r"get_tp_group|get_parallel|is_dsa_prefill_cp\w+", each):
            monkeypatch.setattr(mhc, each, mock.Mock(side_effect=AssertionError(each)))
    shapes = run("hyper_connection", name, rows)
    assert shapes == [(rows, 4, 4_096), (rows, 4, 1), (rows, 4, 4), (rows, 4_096)]
    mhc.mhc_pre_big_fuse_with_norm_tilelang.assert_called_once()
