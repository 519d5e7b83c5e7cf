"""A benchmark-only SGLang plugin, loaded in every arm. `BENCH_SHIM` lists what it does.

pad     Pad a 16-head model's q to 64 heads, as SGLang does on a TP4 rank.
unpad   After `pad`, leave it out of decode steps, as a patch to the model could.
seed    Give the dummy weights a realistic scale. SGLang's own are nearly all zero in FP8.
break   Make our kernel skip the newest 32 keys, once it has passed the start-up check.
audit   Run stock's dense decode after ours, outside graphs, and print how far they differ.
"""

import os
import zlib
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

DENSE = "sglang_wavefill.engines.sglang.dense"
FP8_WEIGHT_STD = 64.0
# Sharpens attention as training does. With flat scores its output would be near zero.
KEY_NORM_GAIN = 2.0
PROJECTION_GAINS = {"qkv_proj.weight": 1.7, "self_attn.q_proj.weight": 3.0}


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    weights = "sglang.srt.model_loader.weight_utils.initialize_dummy_weights"
    hooks = {
        "pad": [(weights, "AFTER", pad)],
        "unpad": [("sglang.srt.models.deepseek_v4.MQALayer.forward", "BEFORE", unpad)],
        "seed": [(weights, "AFTER", seed)],
        "audit": [(f"{DENSE}.backend.WavefillDecode.forward_decode", "AROUND", audit)],
        "break": [
            ("sglang_wavefill.decode.decoder.SparseDecoder.decode", "BEFORE", skip_a_tile),
            (f"{DENSE}.steps.Steps.prepare", "BEFORE", shorten),
        ],
    }
    for name in os.environ["BENCH_SHIM"].split():
        for target, when, hook in hooks[name]:
            HookRegistry.register(target, hook, HookType[when])


def pad(_: None, model: torch.nn.Module) -> None:
    """The layers are built by now, so this switches on the engine's own padding and no more."""
    layers = [module for module in model.modules() if hasattr(module, "attn_sink")]
    for layer in layers:
        layer.attn_tp_size = 4
    print(f"shim: pad {len(layers)} layers", flush=True)


def unpad(layer: Any, *, forward_batch: Any, **_: Any) -> None:
    """Prefill keeps it, since FlashMLA takes only 64 or 128 heads."""
    layer.attn_tp_size = 1 if forward_batch.forward_mode.is_decode() else 4


@torch.no_grad()
def seed(_: None, model: torch.nn.Module) -> None:
    """Each matrix keeps its input's variance, and each norm has a gain near 1."""
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if not parameter.is_floating_point() or parameter.ndim == 0:  # Tables and KV scales.
            continue
        generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(parameter.shape, generator=generator, device=parameter.device).float()
        if name.endswith("_scale_inv"):
            fan_in = parameters[name.removesuffix("_scale_inv")].shape[-1]
            values.fill_(1 / (FP8_WEIGHT_STD * fan_in**0.5)).log2_().round_().exp2_()
        elif parameter.element_size() == 1:
            values = (values * FP8_WEIGHT_STD).clamp(-448, 448)
        elif "norm" in name:
            is_key = name.endswith(("kv_norm.weight", "compressor.norm.weight"))
            values = (1 + 0.1 * values) * (KEY_NORM_GAIN if is_key else 1)
        elif parameter.ndim > 1 and "embed" not in name:
            gain = next((g for end, g in PROJECTION_GAINS.items() if name.endswith(end)), 1)
            values *= gain / parameter.shape[-1] ** 0.5
        elif "hc_" in name or "bias" in name:
            values *= 0.1
        parameter.copy_(values)
    print(f"shim: seed {len(parameters)} parameters", flush=True)


def skip_a_tile(decoder: Any, grid: Any, q: Any, caches: Any, *rest: Any) -> Any:
    window, *extra = caches
    return (decoder, grid, q, [replace(window, lengths=window.lengths - 32), *extra], *rest), {}


def shorten(steps: Any, batch: Any) -> Any:
    kept = {
        name: getattr(batch, name) for name in ("batch_size", "req_pool_indices", "seq_lens_sum")
    }
    return (steps, SimpleNamespace(seq_lens=(batch.seq_lens - 32).clamp(min=1), **kept)), {}


def audit(
    ours: Any, backend: Any, q: Any, k: Any, v: Any, layer: Any, batch: Any, *a: Any, **o: Any
) -> Any:
    """Stock stores the new token again, so a token that we had put elsewhere would show too."""
    from sglang_wavefill.decode.verdict import relative_error

    result = ours(backend, q, k, v, layer, batch, *a, **o)
    if len(q) > backend._steps._lasting_batch:
        stock = type(backend).__bases__[1]
        stock.init_forward_metadata(backend, batch)
        theirs = stock.forward_decode(backend, q, k, v, layer, batch, *a, **o).view_as(result)
        print(
            f"audited layer {layer.layer_id} {relative_error(result, theirs.double())}", flush=True
        )
    return result
