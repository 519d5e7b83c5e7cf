"""Foresees a GQA, MHA or MLA model's layers."""

import argparse
from dataclasses import replace

from ...engines.sglang.modes import (
    DENSE_NAMES,
    NAME,
    dense_drafts,
    require_dense_mode,
    require_plain_architecture,
)
from ...errors import BadInput, Unsupported
from ...planner.dense import plan as dense
from ...planner.dense.models import DenseModel
from ...planner.dense.routing import require_dense_route
from ...planner.devices import SM90, Gpu
from ...planner.pins import pins_warning
from ...planner.routing import is_measured, unmeasured_warning
from ...serving.checkpoint import Checkpoint
from ...serving.sglang.ranks import captured_batches, head_sharers, with_draft_defaults
from ...settings import Settings
from .findings import Findings, LayerFinding, adaptive_warning

FP8_CACHES, WIDE_CACHES = ("fp8_e4m3", "fp8_e5m2"), ("auto", "bf16", "bfloat16")


def foresee_dense(
    model: DenseModel, checkpoint: Checkpoint, served: argparse.Namespace, gpu: Gpu,
    settings: Settings, found: Findings,
) -> None:  # fmt: skip
    config, pins = checkpoint.config, settings.pins
    require_dense_mode(
        context_parallel=served.dcp_size > 1 or served.enable_prefill_cp,
        two_batch_overlap=served.enable_two_batch_overlap, diffusion=bool(served.dllm_algorithm),
        encoder_decoder=config.is_encoder_decoder, unified_memory=served.enable_unified_memory,
        megakernel=served.enable_nvidia_megakernel,
    )  # fmt: skip
    preset = "LlamaForCausalLM" if model.model_type == "llama" else ""
    require_plain_architecture(architecture := (config.architectures or [preset])[0])
    if config.attention_chunk_size and model.model_type.startswith("llama4"):
        raise Unsupported("the model has layers with chunked local attention")
    if served.dtype in ("float", "float32"):
        raise Unsupported("the model runs in float32, not bfloat16 or float16")
    if served.kv_cache_dtype not in (*FP8_CACHES, *WIDE_CACHES):
        raise Unsupported(f"a KV cache in {served.kv_cache_dtype} is not served")
    if (named := served.attention_backend) not in (None, NAME, *DENSE_NAMES):
        raise Unsupported(f"we do not extend the {named} backend")
    default = (
        "fa3" if gpu.architecture == SM90 else "triton" if model.kv_lora_rank else "flashinfer"
    )
    stock = default if named in (None, NAME) else named
    speculation = with_draft_defaults(served, architecture)
    drafts = dense_drafts(speculation, served.prefill_attention_backend or stock, stock)
    if drafts and served.speculative_adaptive:
        found.warnings.append(adaptive_warning(drafts))
    asks_for_fp8 = bool(checkpoint.quantisation and checkpoint.quantisation.fp8_cache)
    by_checkpoint = served.kv_cache_dtype == "auto" and asks_for_fp8
    try:
        layers = model.layers(
            head_sharers(served), by_checkpoint or served.kv_cache_dtype in FP8_CACHES
        )
    except BadInput as error:
        raise Unsupported(str(error).removeprefix("--model: ")) from None
    layers = [replace(layer, tokens=drafts or 1) for layer in layers]
    found.facts["attention"] = f"{' and '.join(map(str, layers))} on each rank"
    found.facts["attention"] += "; the checkpoint asks for its FP8 cache" * by_checkpoint
    if layers[0].mla and layers[0].fp8 and asks_for_fp8:
        found.warnings.append("an FP8 MLA cache stays on stock, unless its stored scales are all 1")

    route = require_dense_route(gpu, layers, pins.force_ours, default_is_triton=stock == "triton")
    batches = captured_batches(served, is_v4=False)
    found.layers = [
        LayerFinding(layer=layer.kind, batches=(1, batches[-1]), route="ours", reason=route.reason)
        for layer in layers
    ]
    found.scratch_bytes = max(dense.scratch_bound(layer, pins) for layer in layers)
    if context := served.context_length or config.max_position_embeddings:
        found.index_list_bytes = sum(4 * batches[-1] * layer.keys_at(context) for layer in layers)
    if not is_measured(gpu):
        found.warnings.append(unmeasured_warning(gpu, tunable=False))
    if str(pins):
        found.warnings.append(pins_warning(pins, gpu, layers, dense.cost_of_pins))
