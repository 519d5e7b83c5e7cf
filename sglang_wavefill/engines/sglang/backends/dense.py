"""Whichever dense backend SGLang chose, with its decode done by our kernels.

Prefill, the page size and the cache stay the stock backend's, and so does its class for every
`isinstance`. Its own decode metadata and graph buffers are never made.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor
from torch.nn.functional import pad

from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.common.hooks import extended
from sglang_wavefill.engines.sglang.compat import require_no_options
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import one_line
from sglang_wavefill.ops.dense.decoder import DenseDecoder
from sglang_wavefill.settings import Settings

from .dense_metadata import DecodeMetadata, LayerGroup, MetadataBuilder, Pool, window_of


def take_over_decode(
    stock: Any, ours: type, decoder: DenseDecoder, groups: dict[int, LayerGroup], pool: Pool,
    steps: MetadataBuilder, settings: Settings,
) -> Any:  # fmt: skip
    stock.__class__ = extended(stock.__class__, ours)
    stock.decoder, stock._wavefill_settings = decoder, settings
    stock._groups, stock._pool, stock._steps = groups, pool, steps
    return stock


def _is_capturing(q: Tensor) -> bool:
    return q.is_cuda and torch.cuda.is_current_stream_capturing()


class WavefillDecode(AttentionBackend):  # type: ignore[misc]
    decoder: DenseDecoder
    _wavefill_settings: Settings
    _groups: dict[int, LayerGroup]
    _pool: Pool
    _steps: MetadataBuilder
    _step: dict[LayerGroup, DecodeMetadata]
    # What stock would have done for its graphs and for this step, in case it must take over.
    _skipped_graph_state: Callable[[], None] | None = None
    _skipped_metadata: tuple[Callable[[], None], ...] = ()
    _retired = _in_a_graph = False

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._skipped_graph_state = partial(super().init_cuda_graph_state, max_bs, max_num_tokens)
        if self._retired:
            self._skipped_graph_state()
            return
        try:
            self._steps.reserve(max_bs)
        except (Unsupported, torch.OutOfMemoryError) as error:
            self._retire(f"the graphs' index lists do not fit: {one_line(error)}")

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._begin(forward_batch, partial(super().init_forward_metadata, forward_batch))

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        stock = partial(super().init_forward_metadata_out_graph, forward_batch, in_capture)
        self._begin(forward_batch, stock, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        stock = partial(super().init_forward_metadata_in_graph, forward_batch)
        if self._serves(forward_batch):
            self._skipped_metadata = (*self._skipped_metadata[:1], stock)
        else:
            stock()

    def get_fused_kv_write_buffers(self, layer: Any, forward_batch: Any) -> Any:
        if self._serves(forward_batch):
            return None  # Stock's come from its metadata.
        return super().get_fused_kv_write_buffers(layer, forward_batch)

    def forward_decode(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, layer: Any, forward_batch: Any,
        save_kv_cache: bool = True, **options: Any,
    ) -> Any:  # fmt: skip
        stock = super().forward_decode
        return self._attend(stock, q, k, v, layer, forward_batch, save_kv_cache, options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _attend(
        self, stock: Callable[..., Any], q: Tensor, k: Tensor | None, v: Tensor | None, layer: Any,
        forward_batch: Any, save_kv_cache: bool, options: dict[str, Any],
    ) -> Any:  # fmt: skip
        if self._serves(forward_batch):
            try:
                group = self._group_of(layer)
                step = self._step[group]
                # To divide among ranks, a batch may end in a few rows that are no request's.
                spare = q.shape[0] % group.spec.tokens
                arguments = self._arguments(q[:-spare] if spare else q, layer, **options)
                if save_kv_cache and k is not None and v is not None:
                    slots = step.new_slots if group.uses_swa_pool else forward_batch.out_cache_loc
                    if spare and group.uses_swa_pool:
                        slots = pad(slots, (0, spare))
                    self._pool.store(layer, slots, k, v, options.get("k_rope"))
                    save_kv_cache = False
                out = self.decoder.run(step.attention, **arguments).flatten(1)
                self._in_a_graph |= _is_capturing(q)
                return pad(out, (0, 0, 0, spare)) if spare else out
            except Unsupported as error:
                self._retire(f"a decode call cannot be served: {error}")
        return stock(q, k, v, layer, forward_batch, save_kv_cache, **options)

    def _serves(self, forward_batch: Any) -> bool:
        return not self._retired and forward_batch.forward_mode.is_decode_or_idle()

    def _begin(
        self, forward_batch: Any, stock: Callable[[], None], in_capture: bool = False
    ) -> None:
        self._skipped_metadata = ()
        if self._serves(forward_batch):
            try:
                self._step = self._steps.prepare(forward_batch, in_capture)
                self._skipped_metadata, self.forward_metadata = (stock,), None
                return
            except Unsupported as error:
                self._retire(str(error))
        stock()

    def _group_of(self, layer: Any) -> LayerGroup:
        group = self._groups.get(layer.layer_id)
        if group is None or group.spec.window != window_of(layer):
            raise Unsupported(f"layer {layer.layer_id} is not as the model had it at start-up")
        return group

    def _arguments(
        self, q: Tensor, layer: Any, sinks: Tensor | None = None, q_rope: Tensor | None = None,
        k_rope: Tensor | None = None, **others: Any,
    ) -> dict[str, Any]:  # fmt: skip
        """Return the keywords for `DenseDecoder.run`, from those of SGLang's call."""
        require_no_options(others)
        keys, rows = self._pool.keys(layer), (q.shape[0], layer.tp_q_head_num, -1)
        k_scale, v_scale = self._pool.scales(layer, keys)
        if q_rope is not None:  # An MLA without RoPE columns passes an empty one.
            q_rope = q_rope[: rows[0]].reshape(rows) if q_rope.numel() else None
        return {
            "q": q.reshape(rows), "q_rope": q_rope, "sinks": sinks,
            "k_cache": keys, "v_cache": None if self._pool.mla else self._pool.values(layer),
            "sm_scale": float(layer.scaling), "logit_cap": max(float(layer.logit_cap), 0.0),
            "k_scale": k_scale, "v_scale": v_scale,
        }  # fmt: skip

    def _retire(self, reason: str) -> None:
        """Some needs show only in a layer's first call. Stock then takes over, for good."""
        if self._in_a_graph:
            raise Unsupported(f"wavefill: {reason}, and graphs with our kernels exist already")
        fall_back(reason, self._wavefill_settings)
        self._retired = True
        for skipped in filter(None, (self._skipped_graph_state, *self._skipped_metadata)):
            skipped()
