"""Reads a dense model's caches and layers, and makes each step's index lists and schedules."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionType

from sglang_wavefill.engines.common.dense import (
    MetadataBuffers,
    allocate_buffers,
    report_buffers,
    served_shape,
)
from sglang_wavefill.engines.common.report import PlanLog, Shape
from sglang_wavefill.engines.vllm.compat import sliding_window
from sglang_wavefill.engines.vllm.support import is_fp8
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.dispatch import CachingBinder
from sglang_wavefill.ops.common.kv_indices import Paging, launch_page_packing
from sglang_wavefill.ops.common.validate import MAX_SLOTS
from sglang_wavefill.ops.dense.api import DenseDecoder, Schedule
from sglang_wavefill.ops.dense.params import MAX_LOGIT_CAP, KernelKey
from sglang_wavefill.ops.dense.spec import DenseSpec


def as_slots(pages: Tensor, dtype: torch.dtype) -> tuple[Tensor, Paging]:
    """`[pages, heads, page size, row]` as `[slots, heads, row]`. MLA's have no axis of heads.

    A slot is the longest step that divides both a page's stride and a token's. Where heads or
    layers lie between a cache's pages, most slots are therefore no token's.
    """
    pages = pages.unsqueeze(1) if pages.ndim == 3 else pages
    if pages.ndim != 4 or pages.stride(3) != 1 or pages.element_size() != dtype.itemsize:
        raise Unsupported(f"the KV cache is {list(pages.shape)} in {pages.dtype}")
    (count, heads, page_size, row), (per_page, per_head, per_token, _) = pages.shape, pages.stride()
    step = math.gcd(per_page, per_token)
    paging = Paging(page_size, per_page // step, per_token // step)
    slots = (count - 1) * paging.page_stride + (page_size - 1) * paging.token_stride + 1
    if slots > MAX_SLOTS:
        raise Unsupported(f"the KV cache spans more than {MAX_SLOTS} slots")
    # Any stride is legal on an axis of one, and an odd one would seem unaligned.
    strides = step, per_head * (heads > 1), 1
    return pages.view(dtype).as_strided((slots, heads, row), strides), paging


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


class DecodeMetadata(NamedTuple):
    indptr: Tensor
    indices: Tensor
    paging: Paging
    schedule: Schedule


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
        self._binders = {shape: CachingBinder() for shape in self._examples}
        self._common: Any = None
        self._metadata: Any = object()
        self._steps: dict[DenseSpec, tuple[Any, DecodeMetadata]] = {}
        self._lasting_batch = batch = largest_graphed_batch(config)
        self._lasting = {shape: self._allocate(shape, batch) for shape in self._examples if batch}
        if batch:
            report_buffers(self._lasting.values(), batch)

    def begin(self, common: Any, metadata: Any) -> None:
        """This is all of ours that the host runs when a graph is replayed."""
        self._common, self._metadata, self._steps = common, metadata, {}

    def find(self, impl: Any, metadata: Any) -> DecodeMetadata | None:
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

    def _pack(self, shape: DenseSpec, common: Any) -> DecodeMetadata:
        """Launches three small kernels, and never waits for the device."""
        layer, batch = self._examples[shape], common.num_reqs
        _, paging = as_slots(layer.kv_cache, layer.impl.key.cache_dtype)
        if paging.page_size != self._page_size:
            raise Unsupported(f"pages of {paging.page_size} have a table for {self._page_size}")
        if batch <= self._lasting_batch:
            buffers = self._lasting[shape]
        else:
            bounds = common.seq_lens_cpu_upper_bound
            buffers = self._allocate(shape, batch, None if bounds is None else int(bounds.sum()))
        indptr, plan = buffers.indptr[: batch + 1], self._decoder.plan(shape, batch)
        table, lengths = common.block_table_tensor, common.seq_lens[:batch]
        if {(each.dtype, each.stride(-1)) for each in (table, lengths)} != {(torch.int32, 1)}:
            raise Unsupported("the block table or the lengths are not contiguous int32")
        lists, binder = (
            (indptr, buffers.indices),
            self._binders[shape].expect((batch, table.shape[1])),
        )
        launch_page_packing(table, lengths, shape.window, paging, *lists, binder=binder)
        schedule = self._decoder.schedule(plan, indptr, len(buffers.indices), buffers.schedule)
        self._log.note(Shape(batch), shape, plan)
        return DecodeMetadata(indptr, buffers.indices, paging, schedule)

    def _allocate(
        self, shape: DenseSpec, batch: int, max_keys: int | None = None
    ) -> MetadataBuffers:
        return allocate_buffers(shape, batch, self._context, self._decoder.scratch.device, max_keys)
