"""Reads a dense model and installs our decode in its backend, or says why it must stay stock."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from torch import Tensor

from sglang_wavefill.engines.common.dense import (
    build_decoder,
    choose_layers,
    open_routes,
    require_half,
    served_layers,
    served_spec,
)
from sglang_wavefill.engines.common.hooks import extended
from sglang_wavefill.engines.common.report import BackendInfo
from sglang_wavefill.engines.sglang.compat import (
    backend_names,
    has_window_anchor,
    multiplexes,
    uses_megakernel,
)
from sglang_wavefill.engines.sglang.support import (
    SKIPPED_INDEXER,
    dense_drafts,
    require_dense_mode,
    require_supported_architecture,
)
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.arguments import MAX_LOGIT_CAP
from sglang_wavefill.ops.dense.params import FP8S, KernelKey
from sglang_wavefill.ops.dense.selftest import check_packing
from sglang_wavefill.settings import Settings

from .dense import WavefillDecode
from .dense_metadata import LayerGroup, MetadataBuilder, window_of
from .dense_pool import KvPool
from .dense_races import dense_races

TRITON = "TritonAttnBackend"
# These are names, because importing the classes loads their libraries. Other backends are left out,
# because models pass them more options.
EXTENDED = (
    *(TRITON, "FlashAttentionBackend", "FlashMLABackend"),
    *("FlashInferAttnBackend", "FlashInferMLAAttnBackend"),
)
SINK_NAMES = ("sinks", "attention_sink_bias")
SPECIAL_ATTRIBUTES = {
    "is_cross_attention": "cross-attention",
    "out_dtype": "a result dtype of their own",
}


def build_dense(stock: Any, runner: Any, settings: Settings) -> tuple[Any, BackendInfo]:
    """Extend `stock` in place with our decode, and return it with its description.

    Raises `Unsupported`, with `stock` unchanged, if we serve none of its layers, or not the mode.
    If stock is the faster for every layer and batch size, it keeps its class.
    """
    stock_name = type(stock).__name__
    if stock_name not in EXTENDED:
        raise Unsupported(f"SGLang chose {stock_name}, which we do not extend")
    _require_supported_mode(runner)
    mixin, drafts = _choose_mixin(runner)
    pool = KvPool(runner.token_to_kv_pool)
    require_supported_architecture(runner.model_config.hf_config.architectures[0])
    require_half(runner.dtype)
    device = torch.device(runner.device, runner.gpu_id)
    parents = dict(_decode_layers(runner.model, pool))
    keys, lacking = served_layers(
        parents, lambda layer: _kernel_key(runner, pool, parents[layer], layer, drafts or 1)
    )
    if multiplexes(runner.server_args):  # A graph's side stream would lie outside its share of SMs.
        settings = settings.model_copy(update={"share_prefixes": False})
    requests = runner.req_to_token_pool
    routes = open_routes(
        keys, dense_races(stock, runner, keys, settings), lambda _: stock_name == TRITON,
        requests.size, device, settings,
    )  # fmt: skip
    ours, slower = choose_layers(keys, routes)
    stock_layers = lacking | slower
    stock_layer_ids = frozenset(layer.layer_id for layer in stock_layers)
    groups = _group_layers(ours, stock_layer_ids, pool)

    decoder, backend_info = build_decoder(keys, stock_layers, routes, device, stock_name)
    for translated in {group.uses_swa_pool for group in groups.values()}:
        check_packing(device, translated, drafts)
    stock.decoder = decoder
    if ours:
        builder = MetadataBuilder(decoder, groups.values(), pool, requests.req_to_token, drafts)
        stock.__class__ = extended(stock.__class__, mixin)
        stock._wavefill_settings = settings
        stock._groups, stock._pool, stock._metadata_builder = groups, pool, builder
        stock._stock_layer_ids = stock_layer_ids
        stock._always_ours = not stock_layers and routes.all_ours(decoder.specs)
    return stock, replace(backend_info, indexer=SKIPPED_INDEXER if pool.dsa else None)


def _choose_mixin(runner: Any) -> tuple[type, int]:
    """Return the class to mix into the backend, and the drafts it verifies per request, or 0.

    The verifying class is imported late, since it needs modules that only speculation uses.
    """
    if runner.spec_algorithm.is_none():
        return WavefillDecode, 0
    from .dense_verify import WavefillVerify

    # The server's arguments would not do: adaptive speculation builds a backend per draft count.
    return WavefillVerify, dense_drafts(runtime_context.get_spec(), *backend_names(runner))


def _require_supported_mode(runner: Any) -> None:
    parallel, execution = runtime_context.get_parallel(), runtime_context.get_exec()
    require_dense_mode(
        context_parallel=parallel.attn_dcp_size > 1 or parallel.enable_prefill_cp,
        two_batch_overlap=execution.overlap.enable_two_batch_overlap,
        diffusion=bool(execution.dllm.dllm_algorithm),
        encoder_decoder=runner.model_config.is_encoder_decoder,
        unified_memory=runtime_context.get_memory().enable_unified_memory,
        megakernel=uses_megakernel(runner.server_args),
    )


def _group_layers(
    keys: Mapping[Any, KernelKey], stock_layer_ids: frozenset[int], pool: KvPool
) -> dict[int, LayerGroup]:
    """Return the group of each layer that we serve, by its id."""
    groups: dict[int, LayerGroup] = {}
    for layer, key in keys.items():
        group = LayerGroup(key.spec, pool.uses_swa_pool(layer))
        if groups.setdefault(layer.layer_id, group) != group or layer.layer_id in stock_layer_ids:
            raise Unsupported(f"layer {layer.layer_id} attends in more than one way")
    return groups


def _decode_layers(model: torch.nn.Module, pool: KvPool) -> Iterator[tuple[Any, torch.nn.Module]]:
    """Yield each attention layer that decodes, with the module that holds it."""
    for parent in model.modules():
        # Under `--model-impl transformers` the layers are in a dict, and are not children.
        for layer in (*parent.children(), *getattr(parent, "attention_instances", {}).values()):
            if not isinstance(layer, RadixAttention) or not pool.has_keys(layer):
                continue
            try:
                width = pool.keys(layer).shape[-1]
            except (LookupError, ValueError):
                raise Unsupported(f"attention layer {layer.layer_id} has no KV cache") from None
            if not pool.mla or layer.qk_head_dim == width:  # Only prefill uses MLA's other form.
                yield layer, parent


def _require_supported_layer(runner: Any, layer: Any, tokens: int) -> None:
    """Raise `Unsupported` if the layer has a feature that our kernels lack."""
    features = [what for name, what in SPECIAL_ATTRIBUTES.items() if getattr(layer, name, None)]
    if has_window_anchor(layer):
        features.append("a window with an anchor")
    if layer.xai_temperature_len > 0:
        features.append("a temperature that modifies their scores")
    if getattr(layer, "use_irope", False) and runner.attention_chunk_size:
        features.append("chunked local attention")
    if getattr(runner, "prefill_aware_swa", False):
        features.append("a window that keeps the prompt")
    if layer.logit_cap > MAX_LOGIT_CAP:
        features.append(f"a logit cap above {MAX_LOGIT_CAP}")
    if tokens > 1 and layer.attn_type != AttentionType.DECODER:
        features.append("attention that is not causal, in which drafts would see later ones")
    if features:
        raise Unsupported(f"the model has layers with {features[0]}")


def _kernel_key(
    runner: Any, pool: KvPool, parent: torch.nn.Module, layer: Any, tokens: int
) -> KernelKey:
    """Return the key of a layer's kernels, or raise `Unsupported` if we do not serve it."""
    _require_supported_layer(runner, layer, tokens)
    dtype, cache = runner.dtype, pool.keys(layer)
    if cache.dtype not in (dtype, *FP8S):
        raise Unsupported(f"the KV cache is {cache.dtype}, under a model in {dtype}")
    if pool.mla and cache.dtype in FP8S and layer.k_scale is not None and layer.k_scale != 1:
        raise Unsupported("SGLang's prefill backends disagree on how to scale an FP8 MLA cache")
    heads, dims = (layer.tp_q_head_num, layer.tp_k_head_num), (layer.qk_head_dim, layer.v_head_dim)
    spec = served_spec(heads, dims, pool.mla, cache.dtype in FP8S, window_of(layer), tokens)
    # The sinks are a guess, to compile early. The decoder checks any other key at its first call.
    parameters = parent.named_parameters(recurse=False)
    sinks = next((p.dtype for name, p in parameters if name in SINK_NAMES), None)
    live_scales = isinstance(pool.scales(layer, cache)[0], Tensor)
    return KernelKey(spec, dtype, cache.dtype, layer.logit_cap > 0, sinks, live_scales)
