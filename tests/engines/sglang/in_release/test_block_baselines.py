"""The block's stock sequences run through the engine's own Python, down to its GPU kernels."""

import os
import re
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from unittest import mock

import pytest
import sglang
import torch

from sglang_wavefill.bench.block import sequence
from sglang_wavefill.bench.block.baselines import stock_piece
from sglang_wavefill.bench.block.baselines_sglang import MHC, OFF_ON_SM120, SRT_LAYERS
from sglang_wavefill.bench.runner import OPS
from sglang_wavefill.engines.sglang.block.model import V4Layers
from sglang_wavefill.models.sparse import V4_MODELS
from sglang_wavefill.ops.block.reference import random_inputs, random_weights

from . import v4_model
from .engine import on_an_h100
from .v4_model import built_model, deepseek_v4, fp8_utils, mhc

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


def be_an_sm120(stack):
    """Let the engine's own start-up choose its FP8 kernel and its switches, as it would there."""
    stack.enter_context(mock.patch("torch.cuda.get_device_capability", return_value=(12, 0)))
    if hasattr(v4_model.runtime_context, "override_platform"):
        stack.enter_context(v4_model.runtime_context.override_platform(is_sm120=True))
    for name in ("sglang.srt.server_args", fp8_utils.__name__, deepseek_v4.__name__):
        stack.enter_context(mock.patch(f"{name}.is_sm120_supported", lambda: True, create=True))


def start_fp8(rig):
    """A scheduler does this before it builds its model."""
    start = fp8_utils.initialize_fp8_gemm_config
    start(*[rig.server_args][: start.__code__.co_argcount])
    for module in rig.model.modules():
        if hasattr(method := getattr(module, "quant_method", None), "w8a8_block_fp8_linear"):
            method.w8a8_block_fp8_linear = fp8_utils.dispatch_w8a8_block_fp8_linear()


def split_sinkhorn(mixes, scale, base, streams, rounds, eps):
    pre, post, comb = (mixes * scale[0] + base).sigmoid().split([4, 4, 16], -1)
    return pre + eps, post * rounds, comb.unflatten(-1, (streams, streams))


@pytest.mark.parametrize("card", ["sm90", "sm120"])
def test_each_baseline_makes_the_calls_of_the_engines_own_layer(run, monkeypatch, tmp_path, card):
    def cutlass(*arguments, **options):
        return v4_model.block_fp8_linear(*arguments, **options)

    others = (fp8_utils, "cutlass_w8a8_block_fp8_linear_with_fallback", cutlass)
    others = others, (mhc, "hc_split_sinkhorn", split_sinkhorn)
    rope = import_module(f"{OPS}.dsv4"), "fused_rope_inplace", v4_model.fused_rope_inplace
    monkeypatch.setattr(v4_model, "BINARIES", [*v4_model.BINARIES, *others, rope])
    monkeypatch.setattr(fp8_utils, "FP8_GEMM_RUNNER_BACKEND", None)
    monkeypatch.setattr(sequence, "_side_streams", lambda n: [v4_model.Stream() for _ in range(n)])
    norm, compiled = v4_model.layernorm.RMSNorm, []
    monkeypatch.setattr(norm, "forward", norm.forward_cuda)
    with ExitStack() as stack:
        for module in (mhc, deepseek_v4):  # A baseline tells them that there is no server.
            stack.enter_context(mock.patch.dict(vars(module)))
        be_an_sm120(stack) if card == "sm120" else stack.enter_context(on_an_h100())
        rig = stack.enter_context(built_model(tmp_path))
        monkeypatch.setattr(v4_model.deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)
        monkeypatch.setattr(torch, "compile", lambda function: compiled.append(1) or function)
        if card == "sm120":
            start_fp8(rig)
        layers, switches = V4Layers(rig.model), {name: os.getenv(name) for name in OFF_ON_SM120}
        assert set(switches.values()) == {"False" if card == "sm120" else None}
        name = "sglang_fused_mhc" if layers.layers[0].use_fused_mhc_post_pre else "sglang"

        def outcome(piece, spec, weights):
            rig.stock_calls, rig.used_side_streams = Counter(), False
            with torch.no_grad():
                results = piece(*random_inputs(spec, weights, ROWS))
            return [each.flatten(1).tolist() for each in results], rig.stock_calls

        instances = {spec: next(layers.instances(spec)) for spec in layers.specs}
        served = {spec: outcome(stock, spec, w) for spec, (w, stock) in instances.items()}
        # `wavefill tune` has no server to have set these.
        fp8_utils.FP8_GEMM_RUNNER_BACKEND = None
        for switch in OFF_ON_SM120:
            os.environ.pop(switch, None)
        for spec, (weights, _) in instances.items():
            assert outcome(stock_piece(name, spec, weights), spec, weights) == served[spec], spec
            assert rig.used_side_streams == spec.kind.startswith(("c4", "c128"))
    kernels = sum((calls for _, calls in served.values()), Counter())
    assert ("cutlass" in kernels) == (card == "sm120") != ("block_fp8_linear" in kernels)
    assert bool(compiled) == ((card, sglang.__version__) == ("sm120", "0.5.17"))
