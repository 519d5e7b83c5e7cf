"""Foresees what each layer kind will run on, by the planner calls that the server makes."""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata
from itertools import groupby

from ...engines.sglang.modes import (
    DENSE_NAMES,
    NAME,
    dense_drafts,
    require_dense_mode,
    require_plain_architecture,
)
from ...errors import BadInput, Unsupported
from ...planner import plan as sparse
from ...planner.dense import plan as dense
from ...planner.dense.models import DenseModel
from ...planner.dense.routing import require_dense_route
from ...planner.devices import SM90, Gpu
from ...planner.grid import SCRATCH_BYTES
from ...planner.models import Model
from ...planner.pins import pins_warning
from ...planner.routing import choose_route, is_measured, require_some_route, unmeasured_warning
from ...planner.tables.shelf import load_shelf
from ...serving.checkpoint import Checkpoint
from ...serving.ranks import captured_batches, head_sharers, with_draft_defaults
from ...settings import Settings
from .findings import Findings, LayerFinding

OVERLAP = "SGLANG_OPT_USE_MULTI_STREAM_OVERLAP"
FP8_CACHES, WIDE_CACHES = ("fp8_e4m3", "fp8_e5m2"), ("auto", "bf16", "bfloat16")


def foresee_layers(
    checkpoint: Checkpoint, served: argparse.Namespace, gpu: Gpu, settings: Settings,
    environment: Mapping[str, str], found: Findings,
) -> None:  # fmt: skip
    """Raises `Unsupported` where the whole server would keep stock attention."""
    weights = f"; weights in {checkpoint.quantisation}" if checkpoint.quantisation else ""
    found.facts["model"] = checkpoint.name + weights
    is_v4 = isinstance(checkpoint.model, Model)
    overlaps = environment.get(OVERLAP, "1").strip().lower() not in ("0", "false", "no", "n")
    if is_v4 and gpu.architecture != SM90 and overlaps:
        found.warnings.append(
            f"on sm120, operators have cured V4's corrupt output under load with {OVERLAP}=0. "
            "That is SGLang's setting, and is the same with stock attention"
        )
    if isinstance(checkpoint.model, Model):
        _foresee_v4(checkpoint.model, checkpoint, served, gpu, settings, found)
    else:
        _foresee_dense(checkpoint.model, checkpoint, served, gpu, settings, found)


def _foresee_v4(
    model: Model, checkpoint: Checkpoint, served: argparse.Namespace, gpu: Gpu, settings: Settings,
    found: Findings,
) -> None:  # fmt: skip
    dtype = served.dtype if served.dtype != "auto" else checkpoint.config.dtype or "bfloat16"
    if dtype != "bfloat16":
        raise Unsupported(f"the model runs in {dtype}, not bfloat16")
    if served.dsv4_attn_backend not in ("auto", "flashmla"):
        raise Unsupported(f"we do not extend --dsv4-attn-backend {served.dsv4_attn_backend}")
    if served.kv_cache_dtype not in ("auto", "fp8_e4m3"):
        raise Unsupported(f"the KV cache is {served.kv_cache_dtype}, not V4's packed FP8")
    try:
        layers = model.layers(head_sharers(served), served.context_length)
    except BadInput as error:
        raise Unsupported(str(error)) from None
    pins = settings.pins
    shelf = load_shelf(gpu, metadata.version("triton").partition("+")[0], settings.tuned_dir)
    found.facts["attention"] = f"{layers[0].heads} heads on each rank, on V4's packed FP8 cache"
    found.facts["tables"] = shelf.describe(layers, pins)
    found.problems += [f"a tuned table would be refused: {problem}" for problem in shelf.refused]
    require_some_route(gpu, layers, pins.force_ours, shelf)
    for layer in layers:
        routes = {
            batch: choose_route(gpu, layer, batch, pins.force_ours, shelf.find(layer, batch))
            for batch in captured_batches(served, is_v4=True)
        }
        for _, run in groupby(routes.items(), key=lambda each: each[1].ours):
            (first, route), *rest = run
            last = rest[-1][0] if rest else first
            found.layers.append(
                LayerFinding(
                    layer=layer.kind, batches=(first, last), route=route.name, reason=route.reason
                )
            )
    if all(each.route == "stock" for each in found.layers):
        found.problems.append("every layer is routed to stock, at each batch size that is captured")
    found.scratch_bytes = SCRATCH_BYTES
    if not is_measured(gpu) and not shelf.in_use(layers):
        found.warnings.append(unmeasured_warning(gpu, tunable=True))
    if str(pins):
        found.warnings.append(pins_warning(pins, gpu, layers, sparse.cost_of_pins))


def _foresee_dense(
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
        found.warnings.append(
            f"adaptive speculation is checked at {drafts} draft tokens. "
            "Each other number has its own route, scratch and index lists"
        )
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
