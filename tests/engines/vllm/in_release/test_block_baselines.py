"""The block's stock sequences, beside the layers of vLLM's own V4 model."""

import inspect
from unittest import mock

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization import fp8
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum

from sglang_wavefill.bench.block import baselines_vllm, sequence
from sglang_wavefill.bench.block.baselines import load_piece
from sglang_wavefill.engines.vllm.block.model import V4Layers
from sglang_wavefill.ops.block.reference import piece_reference, random_inputs, random_weights
from sglang_wavefill.ops.common.selftest import relative_error
from sglang_wavefill.ops.sparse.decoder import SparseDecoder

from . import v4_model
from .v4_model import model_module, o_proj, rig_on_a_cpu

REAL_FP8_KERNEL, REAL_MHC = fp8.init_fp8_linear_kernel, model_module.mhc_fused_post_pre_tilelang
DEEPGEMM = next(
    each
    for each in kernels._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA]
    if each.__name__.startswith("DeepGemm")
)
KERNEL_MODULE = inspect.getmodule(DEEPGEMM).__name__


@pytest.fixture
def rig(monkeypatch):
    """Its FP8 layers are the real ones of a card with DeepGEMM, down to that library's calls."""
    monkeypatch.setenv("SGLANG_WAVEFILL_FUSED_BLOCK", "off")
    monkeypatch.setattr(SparseDecoder, "_measure_error", lambda *_: 0.0)  # Its check is slow.
    monkeypatch.setattr(v4_model, "SMALL", v4_model.SMALL | {"expert_dtype": "fp4"})
    monkeypatch.setitem(kernels._POSSIBLE_FP8_BLOCK_KERNELS, current_platform._enum, [DEEPGEMM])
    monkeypatch.setattr(DEEPGEMM, "is_supported", lambda *_: (True, None))
    for module in (KERNEL_MODULE, fp8.__name__, "vllm.utils.deep_gemm"):
        monkeypatch.setattr(f"{module}.is_deep_gemm_supported", lambda: True)
    monkeypatch.setattr(f"{KERNEL_MODULE}.is_deep_gemm_e8m0_used", lambda: True)
    layout = f"{baselines_vllm.LAYERS}.quantization.utils.fp8_utils"
    monkeypatch.setattr(f"{layout}.transform_sf_into_required_layout", lambda sf, **_: sf)
    monkeypatch.setattr(sequence, "_side_streams", lambda count: [mock.Mock()] * count)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock)
    with rig_on_a_cpu() as rig, mock.patch.object(fp8, "init_fp8_linear_kernel", REAL_FP8_KERNEL):
        yield rig


def loaded_layers(model):
    for layer in model.model.layers:
        for tensor in (layer.attn.wo_a.weight, layer.attn.wo_a.weight_scale_inv):
            tensor.data = tensor.data.flatten(0, 1)  # The rig's grouping is for DeepGEMM to do.
    for module in model.modules():
        if isinstance(getattr(module, "quant_method", None), fp8.Fp8LinearMethod):
            module.weight_scale_inv.data.copy_(torch.ones(module.weight_scale_inv.shape))
            module.quant_method.process_weights_after_loading(module)
    return V4Layers(model)


def described(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return [*map(described, value)] if isinstance(value, tuple | list) else value


@pytest.mark.parametrize("major", [9, 12])
def test_each_baseline_makes_the_calls_of_vllms_own_layer(rig, tmp_path, monkeypatch, major):
    calls = []

    def fp8_linear(kernel, layer, x, bias=None):
        rounding = {k: v for k, v in vars(kernel.quant_fp8).items() if not k.startswith("_")}
        launched = kernel.quant_fp8._forward_method.__name__
        calls.append(described([kernel.config, rounding, launched, layer.weight_scale_inv, x]))
        return rig.fp8_linear(layer, x)

    def recorded(stand_in):
        def call(*arguments, **options):
            calls.append(described([*arguments, *sorted(options.items())]))
            return stand_in(*arguments, **options)

        return call

    def post_and_pre(*arguments, **options):
        bound = inspect.signature(REAL_MHC).bind(*arguments, **options).arguments
        calls.append(described([*bound.items()]))
        norm = {name: bound.pop(name) for name in ("norm_weight", "norm_eps")}
        return rig.post_and_pre(*bound.values(), **norm)

    monkeypatch.setattr(type(current_platform), "capability", DeviceCapability(major, 0))
    found = []
    rig.before_start = lambda model: found.append(loaded_layers(model))
    rig.build(tmp_path)
    (layers,) = found
    with (
        mock.patch.object(DEEPGEMM, "apply_weights", fp8_linear),
        mock.patch.object(torch, "mm", recorded(rig.mm)),
        mock.patch.object(o_proj, "fp8_einsum", recorded(rig.fp8_einsum)),
        mock.patch.object(o_proj, "fused_inv_rope_fp8_quant", recorded(rig.inverse_rope)),
        mock.patch.object(model_module, "mhc_fused_post_pre_tilelang", post_and_pre),
        mock.patch(f"{baselines_vllm.MHC}.mhc_fused_post_pre_tilelang", post_and_pre),
    ):
        for spec in layers.specs:
            served, stock = next(layers.instances(spec))
            seeded = random_weights(spec, "cpu")
            if spec.kind == "wo_a":
                seeded = seeded._replace(freqs=seeded.freqs[torch.arange(len(served.freqs)) % 64])
            inputs, loaded = random_inputs(spec, seeded, 3), load_piece("vllm", spec, seeded)
            with set_current_vllm_config(rig.config), torch.no_grad():
                stock(*inputs)
            expected, calls[:] = sorted(map(str, calls)), []
            results = loaded.stock(*inputs)
            assert expected and sorted(map(str, calls)) == expected, spec.kind
            calls.clear()

            assert described(loaded.weights) == described(served)
            for weights in (seeded, loaded.weights):
                pairs = zip(results, piece_reference(spec, weights, *inputs), strict=True)
                assert all(
                    relative_error(each.view_as(exact), exact) < 0.01 for each, exact in pairs
                )
