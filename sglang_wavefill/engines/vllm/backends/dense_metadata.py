"""Reads a dense model's caches and layers, and makes each step's index lists and schedules."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionType

from sglang_wavefill.engines.common.dense import (
    report_buffers,
    served_shape,
)
from sglang_wavefill.engines.common.report import PlanLog, Shape
from sglang_wavefill.engines.vllm.compat import sliding_window
from sglang_wavefill.engines.vllm.support import is_fp8
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.arguments import MAX_LOGIT_CAP
from sglang_wavefill.ops.dense.decoder import (
    DenseDecoder,
    DenseMetadata,
    MetadataBuffers,
    allocate_buffers,
)
from sglang_wavefill.ops.dense.params import KernelKey
from sglang_wavefill.ops.dense.spec import DenseSpec


def as_pages(cache: Tensor, dtype: torch.dtype) -> Tensor:
    """View vLLM's `[pages, heads, page size, row]` with tokens first. MLA's has no heads."""
    if cache.ndim not in (3, 4) or cache.stride(-1) != 1 or cache.element_size() != dtype.itemsize:
        raise Unsupported(f"the KV cache is {list(cache.shape)} in {cache.dtype}")
    return cache.view(dtype).transpose(1, -2)


TRITON = ("TritonAttentionBackend", "TritonMLABackend")
# By name, because importing them loads their libraries. Their subclasses have other layouts.
EXTENDED = (
    *(*TRITON, "FlashAttentionBackend", "FlashInferBackend"),
    *("FlashAttnMLABackend", "FlashMLABackend"),
)
CACHELESS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


def decode_layers(config: Any) -> Iterator[Any]:
    """A hybrid model's recurrent layers, and a vision tower's, are not attention that decodes."""
    for layer in config.compilation_config.static_forward_context.values():
        if not isinstance(layer, AttentionLayerBase) or isinstance(layer, MambaBase):
            continue
        if getattr(layer, "attn_type", None) in CACHELESS:
            continue
        if type(layer) not in (Attention, MLAAttention):
            raise Unsupported(f"the model has {type(layer).__name__} layers, which we do not serve")
        backend = layer.get_attn_backend()
        if backend.__name__ not in EXTENDED:
            raise Unsupported(f"vLLM chose {backend.__name__}, which we do not extend")
        yield layer


def kernel_key(layer: Any, dtype: torch.dtype) -> KernelKey:
    impl, mla, fp8 = layer.impl, isinstance(layer, MLAAttention), is_fp8(layer.kv_cache_dtype)
    if not fp8 and layer.kv_cache_dtype not in ("auto", str(dtype).removeprefix("torch.")):
        raise Unsupported(f"the KV cache is {layer.kv_cache_dtype}, under a model in {dtype}")
    _require_plain(layer, mla, fp8)
    dims = layer.head_size, layer.kv_lora_rank if mla else layer.head_size_v
    window = sliding_window(layer)
    shape = served_shape((layer.num_heads, layer.num_kv_heads), dims, mla, fp8, window)
    narrow = torch.float8_e5m2 if layer.kv_cache_dtype == "fp8_e5m2" else torch.float8_e4m3fn
    sinks = None if mla or impl.sinks is None else impl.sinks.dtype
    capped = not mla and bool(impl.logits_soft_cap)
    return KernelKey(shape, dtype, narrow if fp8 else dtype, capped, sinks, live_scales=fp8)


def _require_plain(layer: Any, mla: bool, fp8: bool) -> None:
    impl, scales = layer.impl, (layer._q_scale, layer._k_scale, layer._v_scale)
    features = {
        "FP8 scales that are not one float32 for each layer": fp8
        and any((scale.numel(), scale.dtype) != (1, torch.float32) for scale in scales)
    }
    if not mla:
        features |= {
            "ALiBi": impl.alibi_slopes is not None,
            "cross-attention": layer.attn_type != AttentionType.DECODER,
            "chunked local attention": getattr(impl, "chunk_lookback", -1) >= 0,
            f"a logit cap above {MAX_LOGIT_CAP}": (impl.logits_soft_cap or 0) > MAX_LOGIT_CAP,
            "values of another width than their keys": layer.head_size_v != layer.head_size,
            "a cache that is written as it is read": (
                layer.attn_backend.forward_includes_kv_cache_update
            ),
        }
    if found := [feature for feature, present in features.items() if present]:
        raise Unsupported(f"the model has layers with {found[0]}")


def largest_graphed_batch(config: Any) -> int:
    graphed = config.compilation_config.max_cudagraph_capture_size or 0
    return int(min(graphed, config.scheduler_config.max_num_seqs))


def only_decodes(common: Any) -> bool:
    """Request `r` is row `r` only if each has one token, so any other step is left to stock."""
    return bool(common.max_query_len == 1 and common.num_reqs)


class MetadataBuilder:
    def __init__(
        self, decoder: DenseDecoder, log: PlanLog, layers: Sequence[Any], page_size: int,
        config: Any,
    ) -> None:  # fmt: skip
        """Graphs get buffers whose addresses last. `layers` have no caches yet."""
        self._decoder, self._log, self._page_size = decoder, log, page_size
        self._context: int = config.model_config.max_model_len
        self._examples = {layer.impl.key.spec: layer for layer in layers}
        self._common: Any = None
        self._metadata: Any = object()
        self._steps: dict[DenseSpec, tuple[Any, DenseMetadata]] = {}
        self._lasting_batch = batch = largest_graphed_batch(config)
        self._lasting = {shape: self._allocate(shape, batch) for shape in self._examples if batch}
        if batch:
            report_buffers(self._lasting.values(), batch)

    def begin(self, common: Any, metadata: Any) -> None:
        """This is all of ours that the host runs when a graph is replayed."""
        self._common, self._metadata, self._steps = common, metadata, {}

    def find(self, impl: Any, metadata: Any) -> DenseMetadata | None:
        """`None` if the step is stock's. `metadata` is stock's too, as the layer got it.

        The first layer of each shape launches the packing, which so becomes part of a graph. It
        launches it again if it comes round again, as from a warm-up to the capture.
        """
        if metadata is not self._metadata or not only_decodes(self._common):
            return None
        shape = impl.key.spec
        packer, step = self._steps.get(shape, (impl, None))
        if packer is impl:
            step = self._pack(shape, self._common)
            self._steps[shape] = impl, step
        return step

    def _pack(self, shape: DenseSpec, common: Any) -> DenseMetadata:
        """Launches three small kernels, and never waits for the device."""
        layer, batch = self._examples[shape], common.num_reqs
        pages = as_pages(layer.kv_cache, layer.impl.key.cache_dtype)
        if pages.shape[1] != self._page_size:
            raise Unsupported(f"pages of {pages.shape[1]} have a table for {self._page_size}")
        if batch <= self._lasting_batch:
            buffers = self._lasting[shape]
        else:
            bounds = common.seq_lens_cpu_upper_bound
            buffers = self._allocate(shape, batch, None if bounds is None else int(bounds.sum()))
        plan = self._decoder.plan(batch, shape)
        meta = self._decoder.prepare(
            plan, block_table=common.block_table_tensor[:batch], seq_lens=common.seq_lens[:batch],
            cache=pages, buffers=buffers.for_batch(batch),
        )  # fmt: skip
        self._log.note(Shape(batch), shape, plan)
        return meta

    def _allocate(
        self, shape: DenseSpec, batch: int, max_keys: int | None = None
    ) -> MetadataBuffers:
        return allocate_buffers(shape, batch, self._context, self._decoder.device, max_keys)
