"""Reads a dense model's pools and layers, and makes each step's index lists and schedules."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch import Tensor

from sglang_wavefill.engines.common.dense import (
    report_buffers,
    require_half,
    served_shape,
)
from sglang_wavefill.engines.common.report import PlanLog, Shape
from sglang_wavefill.engines.sglang.support import require_plain_architecture
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.dispatch import CachingBinder
from sglang_wavefill.ops.common.kv_indices import launch_packing
from sglang_wavefill.ops.dense.arguments import MAX_LOGIT_CAP, Scale
from sglang_wavefill.ops.dense.decoder import (
    DenseDecoder,
    DenseMetadata,
    MetadataBuffers,
    allocate_buffers,
)
from sglang_wavefill.ops.dense.params import FP8S, KernelKey
from sglang_wavefill.ops.dense.spec import DenseSpec


class Pool:
    """Raises `Unsupported` unless each layer's cache is plain `[slots, heads, dim]` rows."""

    def __init__(self, pool: Any) -> None:
        # By exact type: nearly every other layout is a subclass of one of these.
        leaves = [pool]
        if type(pool) is SWAKVPool:
            leaves = [pool.full_kv_pool, pool.swa_kv_pool]
        elif type(pool) is HybridLinearKVPool:
            leaves = [pool.full_kv_pool]
        self.mla = len(leaves) == 1 and type(leaves[0]) is MLATokenToKVPool
        if not self.mla:
            for leaf in leaves:
                _require_plain_rows(leaf)
        self._pool = pool

    def has_keys(self, layer: Any) -> bool:
        """Some models build their linear layers from the attention class too."""
        pool = self._pool
        hybrid = type(pool) is HybridLinearKVPool
        return not hybrid or layer.layer_id in pool.full_attention_layer_id_mapping

    def keys(self, layer: Any) -> Tensor:
        """Ask on every call: it waits for a layer that is still loading from the host."""
        return self._pool.get_key_buffer(layer.layer_id)  # type: ignore[no-any-return]

    def values(self, layer: Any) -> Tensor:
        return self._pool.get_value_buffer(layer.layer_id)  # type: ignore[no-any-return]

    def has_own_slots(self, layer: Any) -> bool:
        """Whether the layer is in the smaller window pool. Not every window layer is."""
        return type(self._pool) is SWAKVPool and self._pool.layers_mapping[layer.layer_id][1]

    @property
    def window_slots(self) -> Tensor:
        """The window pool's slot for each of the full pool's."""
        return self._pool.full_to_swa_index_mapping  # type: ignore[no-any-return]

    def scales(self, layer: Any, cache: Tensor) -> tuple[Scale, Scale]:
        """Return what the pool divides keys and values by, as it narrows MHA's to FP8.

        Tensors stay tensors, because a weight update rewrites them under existing graphs.
        """
        if self.mla or cache.dtype not in FP8S or layer.k_scale is None:
            return 1.0, 1.0
        scales = layer.k_scale, layer.v_scale
        if all(isinstance(scale, float) for scale in scales):
            return scales
        if all(_is_one_float(scale, cache) for scale in scales):
            return scales
        raise Unsupported("the FP8 cache's scales are not one float32 for each layer")

    def store(self, layer: Any, slots: Tensor, k: Tensor, v: Tensor, k_rope: Tensor | None) -> None:
        """`slots` are the window pool's if the layer has its own."""
        pool = self._pool
        if k_rope is not None:
            pool.set_mla_kv_buffer(layer, slots, k, k_rope)
        elif self.mla:
            pool.set_kv_buffer(layer, slots, k, v)
        elif self.has_own_slots(layer):
            index = pool.layers_mapping[layer.layer_id][0]
            pool.swa_kv_pool.set_kv_buffer(
                None, slots, k, v, layer.k_scale, layer.v_scale, layer_id_override=index
            )
        else:
            pool.set_kv_buffer(layer, slots, k, v, layer.k_scale, layer.v_scale)


def _require_plain_rows(pool: Any) -> None:
    if type(pool) is not MHATokenToKVPool:
        raise Unsupported(f"the KV cache is a {type(pool).__name__}, which we do not read")
    if pool.is_quantized_kv_cache:
        raise Unsupported("the KV cache is block-quantised, as FP4 is")
    if pool.kv_cache_layout != "nhd":
        raise Unsupported(f"the KV cache layout is {pool.kv_cache_layout}, not nhd")


def _is_one_float(scale: Any, cache: Tensor) -> bool:
    wanted = 1, torch.float32, cache.device
    return isinstance(scale, Tensor) and (scale.numel(), scale.dtype, scale.device) == wanted


SINK_NAMES = ("sinks", "attention_sink_bias")
SPECIAL_ATTRIBUTES = {
    "is_cross_attention": "cross-attention",
    "out_dtype": "a result dtype of their own",
    "window_anchor_at_start": "a window with an anchor",
}


@dataclass(frozen=True)
class LayerGroup:
    """Layers at one site share their index lists and their schedule."""

    spec: DenseSpec
    uses_swa_pool: bool


def read_model(
    runner: Any, pool: Pool, tokens: int
) -> tuple[dict[int, LayerGroup], list[KernelKey]]:
    """The site of each layer id, and each kind of kernel that the model will call."""
    architecture = runner.model_config.hf_config.architectures[0]
    require_plain_architecture(architecture)
    require_half(runner.dtype)
    groups: dict[int, LayerGroup] = {}
    keys: dict[KernelKey, None] = {}
    for parent, layer in _decode_layers(runner.model, pool):
        _require_plain(runner, layer, tokens)
        key = _kernel_key(runner.dtype, pool, parent, layer, tokens)
        group = LayerGroup(key.spec, pool.has_own_slots(layer))
        if groups.setdefault(layer.layer_id, group) != group:
            raise Unsupported(f"layer {layer.layer_id} attends in more than one way")
        keys[key] = None
    if not groups:
        raise Unsupported(f"{architecture} has no attention layer that decodes")
    return groups, [*keys]


def window_of(layer: Any) -> int:
    """As for FlashAttention, the layer's size counts the keys before the newest. None is -1."""
    return int(layer.sliding_window_size) + 1


def _decode_layers(model: torch.nn.Module, pool: Pool) -> Iterator[tuple[torch.nn.Module, Any]]:
    """Each with the module that holds it."""
    for parent in model.modules():
        # Under `--model-impl transformers` they are in a plain dict.
        for layer in (*parent.children(), *getattr(parent, "attention_instances", {}).values()):
            if not isinstance(layer, RadixAttention) or not pool.has_keys(layer):
                continue
            try:
                width = pool.keys(layer).shape[-1]
            except (LookupError, ValueError):
                raise Unsupported(f"attention layer {layer.layer_id} has no KV cache") from None
            if not pool.mla or layer.qk_head_dim == width:  # Only prefill uses MLA's other form.
                yield parent, layer


def _require_plain(runner: Any, layer: Any, tokens: int) -> None:
    features = [what for name, what in SPECIAL_ATTRIBUTES.items() if getattr(layer, name, None)]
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
    dtype: torch.dtype, pool: Pool, parent: torch.nn.Module, layer: Any, tokens: int
) -> KernelKey:
    cache = pool.keys(layer)
    if cache.dtype not in (dtype, *FP8S):
        raise Unsupported(f"the KV cache is {cache.dtype}, under a model in {dtype}")
    if pool.mla and cache.dtype in FP8S and layer.k_scale is not None and layer.k_scale != 1:
        raise Unsupported("SGLang's prefill backends disagree on how to scale an FP8 MLA cache")
    heads, dims = (layer.tp_q_head_num, layer.tp_k_head_num), (layer.qk_head_dim, layer.v_head_dim)
    shape = served_shape(heads, dims, pool.mla, cache.dtype in FP8S, window_of(layer), tokens)
    # Only a guess, to compile early. The decoder checks any other kind at its first call.
    parameters = parent.named_parameters(recurse=False)
    sinks = next((p.dtype for name, p in parameters if name in SINK_NAMES), None)
    live_scales = isinstance(pool.scales(layer, cache)[0], Tensor)
    return KernelKey(shape, dtype, cache.dtype, layer.logit_cap > 0, sinks, live_scales)


class DecodeMetadata(NamedTuple):
    """One step of one layer group."""

    attention: DenseMetadata
    new_slots: Tensor
    """The slot of each request's new token, or of each of its drafts."""


class MetadataBuilder:
    def __init__(
        self, decoder: DenseDecoder, groups: Iterable[LayerGroup], pool: Pool, token_table: Tensor,
        drafts: int,
    ) -> None:  # fmt: skip
        """A request's length counts the token that it decodes, but not `drafts` to verify."""
        self.drafts = drafts
        self._decoder, self._pool, self._token_table = decoder, pool, token_table
        self._groups = list(dict.fromkeys(groups))
        self._lasting: dict[LayerGroup, tuple[MetadataBuffers, Tensor]] = {}
        self._lasting_batch = 0
        self._translates = any(group.uses_swa_pool for group in self._groups)
        self._graphs: dict[
            Hashable, tuple[torch.cuda.CUDAGraph, dict[LayerGroup, DecodeMetadata]]
        ] = {}
        self._binders = {group: CachingBinder() for group in self._groups}
        self._log = PlanLog(self._groups)

    def reserve(self, batch: int) -> None:
        """Graphs up to this batch get buffers whose addresses last."""
        self._lasting = {group: self._allocate(group, batch, None) for group in self._groups}
        self._lasting_batch, self._graphs = batch, {}
        report_buffers((buffers for buffers, _ in self._lasting.values()), batch)

    def prepare(
        self, forward_batch: Any, in_capture: bool = False
    ) -> dict[LayerGroup, DecodeMetadata]:
        """Never waits for the device.

        SGLang 0.5.17 may rewrite its table of slots once its own graph has started, so this work
        cannot be part of that graph. A batch size that has one gets a small graph of ours too.
        """
        if self.drafts and forward_batch.forward_mode.is_target_verify():
            self._require_our_chain(forward_batch.spec_info)
        inputs = self._inputs_of(forward_batch)
        if inputs in self._graphs and _can_use_graphs():
            graph, steps = self._graphs[inputs]
            graph.replay()
            return steps
        steps = self._launch(forward_batch)  # First, so that nothing compiles during a capture.
        lasts = 0 < forward_batch.batch_size <= self._lasting_batch
        if in_capture and lasts and _can_use_graphs():
            self._graphs[inputs] = _captured(partial(self._launch, forward_batch)), steps
        return steps

    def _inputs_of(self, forward_batch: Any) -> Hashable:
        """A graph of ours is right for any step that has these, since it reads them afresh."""
        tensors = [forward_batch.req_pool_indices, forward_batch.seq_lens]
        if self._translates:
            tensors.append(self._pool.window_slots)
        return forward_batch.batch_size, *((each.data_ptr(), each.dtype) for each in tensors)

    def _launch(self, forward_batch: Any) -> dict[LayerGroup, DecodeMetadata]:
        """Three small kernels for each site."""
        batch, steps = forward_batch.batch_size, {}
        rows, lengths = forward_batch.req_pool_indices[:batch], forward_batch.seq_lens[:batch]
        for group in self._groups if batch else ():
            if batch <= self._lasting_batch:
                buffers, newest = self._lasting[group]
            else:
                buffers, newest = self._allocate(group, batch, forward_batch.seq_lens_sum)
            buffers, newest = buffers.for_batch(batch), newest[: batch * group.spec.tokens]
            lists = buffers.kv_indptr, buffers.kv_indices
            mapping = self._pool.window_slots if group.uses_swa_pool else None
            binder = self._binders[group].expect((batch, rows.dtype, lengths.dtype))
            launch_packing(
                self._token_table, rows, lengths, group.spec.window, mapping, *lists, newest,
                drafts=self.drafts, binder=binder,
            )  # fmt: skip
            plan = self._decoder.plan(batch, group.spec)
            meta = self._decoder.prepare(plan, *lists, buffers=buffers)
            steps[group] = DecodeMetadata(meta, newest)
            self._log.note(Shape(batch), group, plan)
        return steps

    def _require_our_chain(self, verified: Any) -> None:
        """An idle rank may replay the graph with nothing to verify."""
        if verified is not None and (verified.topk, verified.draft_token_num) != (1, self.drafts):
            raise Unsupported(
                f"a step verifies {verified.draft_token_num} drafts at top-k {verified.topk}, "
                f"not a chain of {self.drafts}"
            )

    def _allocate(
        self, group: LayerGroup, batch: int, tokens: int | None
    ) -> tuple[MetadataBuffers, Tensor]:
        """The room for a site's lists, and a buffer for the slots of the new tokens."""
        slots, max_keys = self._token_table, tokens and tokens + batch * self.drafts
        buffers = allocate_buffers(group.spec, batch, slots.shape[1], slots.device, max_keys)
        return buffers, slots.new_empty(batch * group.spec.tokens, dtype=torch.int64)


def _can_use_graphs() -> bool:
    """Later releases can capture this call in a graph of their own, and graphs do not nest."""
    return torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()


def _captured(launch: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Not by `torch.cuda.graph`, which would wait for the device and empty the engine's cache."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
    return graph
