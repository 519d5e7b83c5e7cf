"""Adds our decode to whichever dense backend SGLang chose.

Prefill, the page size and the cache stay the stock backend's, and so does its class for every
`isinstance`. Its own graph buffers are made only if a layer is stock at some batch size, and its
decode metadata only for the steps in which one is.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor
from torch.nn.functional import pad

from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.sglang.compat import require_no_options
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import one_line
from sglang_wavefill.ops.dense.decoder import DenseDecoder
from sglang_wavefill.settings import Settings

from .dense_metadata import GroupMetadata, LayerGroup, MetadataBuilder, window_of
from .dense_pool import KvPool


class WavefillDecode(AttentionBackend):  # type: ignore[misc]
    """A mixin that runs a stock backend's decode steps on our kernels."""

    decoder: DenseDecoder
    _wavefill_settings: Settings
    _groups: dict[int, LayerGroup]
    _stock_layer_ids: frozenset[int]
    """The layers that are stock at every batch size, and so are in no group."""
    _always_ours: bool
    """Whether every layer is ours at every batch size."""
    _pool: KvPool
    _metadata_builder: MetadataBuilder
    _group_metadata: GroupMetadata
    _stock_groups: Collection[LayerGroup] = ()
    """The groups that are routed to stock at this step's batch size."""
    # Stock's set-up for its graphs and for this step is kept, to be run if we fall back.
    _skipped_graph_state: Callable[[], None] | None = None
    _skipped_metadata: tuple[Callable[[], None], ...] = ()
    _fell_back = _in_a_graph = False

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        stock = partial(super().init_cuda_graph_state, max_bs, max_num_tokens)
        if self._stock_may_attend:
            stock()
        else:
            self._skipped_graph_state = stock
        try:
            if not self._fell_back:
                self._metadata_builder.reserve(max_bs)
        except (Unsupported, torch.OutOfMemoryError) as error:
            self._fall_back(f"the graphs' index lists do not fit: {one_line(error)}")

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._begin_step(forward_batch, partial(super().init_forward_metadata, forward_batch))

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        stock = partial(super().init_forward_metadata_out_graph, forward_batch, in_capture)
        self._begin_step(forward_batch, stock, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        stock = partial(super().init_forward_metadata_in_graph, forward_batch)
        if self._serves(forward_batch) and not self._stock_attends:
            self._skipped_metadata = (*self._skipped_metadata[:1], stock)
        else:
            stock()

    def get_fused_kv_write_buffers(self, layer: Any, forward_batch: Any) -> Any:
        if self._serves_layer(layer, forward_batch):
            return None  # Stock's buffers come from its metadata, which may not have been built.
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
        """Store the new keys and attend one layer, or call `stock` if the call is not ours."""
        if self._serves_layer(layer, forward_batch):
            try:
                group = self._group_of(layer)
                step = self._group_metadata[group]
                # To divide among ranks, a batch may end in a few rows that are no request's.
                padding = q.shape[0] % group.spec.tokens
                arguments = self._run_arguments(q[:-padding] if padding else q, layer, **options)
                if save_kv_cache and k is not None and v is not None:
                    slots = step.new_slots if group.uses_swa_pool else forward_batch.out_cache_loc
                    if padding and group.uses_swa_pool:
                        slots = pad(slots, (0, padding))
                    self._pool.store(layer, slots, k, v, options.get("k_rope"))
                    save_kv_cache = False
                out = self.decoder.run(step.attention, **arguments).flatten(1)
                self._in_a_graph |= _is_capturing(q)
                return pad(out, (0, 0, 0, padding)) if padding else out
            except Unsupported as error:
                self._fall_back(f"a decode call cannot be served: {error}")
        return stock(q, k, v, layer, forward_batch, save_kv_cache, **options)

    def _serves(self, forward_batch: Any) -> bool:
        return not self._fell_back and forward_batch.forward_mode.is_decode_or_idle()

    def _serves_layer(self, layer: Any, forward_batch: Any) -> bool:
        if not self._serves(forward_batch) or layer.layer_id in self._stock_layer_ids:
            return False
        return not self._stock_groups or self._groups.get(layer.layer_id) not in self._stock_groups

    @property
    def _stock_attends(self) -> bool:
        """Whether stock has any layer of this step, and so needs its own metadata."""
        return self._fell_back or bool(self._stock_layer_ids or self._stock_groups)

    @property
    def _stock_may_attend(self) -> bool:
        """Whether stock has a layer of any step that we serve, and so needs its own buffers."""
        return self._fell_back or not self._always_ours

    def _begin_step(
        self, forward_batch: Any, stock: Callable[[], None], in_capture: bool = False
    ) -> None:
        """Build our metadata if the step is ours, and call `stock` if any layer needs its own.

        A replay is given the padded batch size of its capture, and so takes the same routes.
        """
        self._skipped_metadata = ()
        if self._serves(forward_batch):
            try:
                step = self._metadata_builder.prepare(forward_batch, in_capture)
                self._group_metadata, self._stock_groups = step
                if not self._stock_attends:
                    self._skipped_metadata, self.forward_metadata = (stock,), None
                    return
            except Unsupported as error:
                self._fall_back(str(error))
        stock()

    def _group_of(self, layer: Any) -> LayerGroup:
        group = self._groups.get(layer.layer_id)
        if group is None or group.spec.window != window_of(layer):
            raise Unsupported(f"layer {layer.layer_id} is not as the model had it at start-up")
        return group

    def _run_arguments(
        self, q: Tensor, layer: Any, sinks: Tensor | None = None, q_rope: Tensor | None = None,
        k_rope: Tensor | None = None, **others: Any,
    ) -> dict[str, Any]:  # fmt: skip
        """Return the keywords for `DenseDecoder.run`, from those of SGLang's call."""
        require_no_options(others)
        keys, rows = self._pool.keys(layer), (q.shape[0], layer.tp_q_head_num, -1)
        k_scale, v_scale = self._pool.scales(layer, keys)
        cap = float(layer.logit_cap) if layer.logit_cap > 0 else 0.0
        if q_rope is not None:  # An MLA without RoPE columns passes an empty one.
            q_rope = q_rope[: rows[0]].reshape(rows) if q_rope.numel() else None
        return {
            "q": q.reshape(rows), "q_rope": q_rope, "sinks": sinks,
            "k_cache": keys, "v_cache": None if self._pool.mla else self._pool.values(layer),
            "sm_scale": float(layer.scaling), "logit_cap": cap,
            "k_scale": k_scale, "v_scale": v_scale,
        }  # fmt: skip

    def _fall_back(self, reason: str) -> None:
        """Switch to stock for good, and run the set-up that it skipped.

        Some needs show only in a layer's first call, so this can happen in the middle of a step.
        """
        if self._in_a_graph:
            raise Unsupported(f"wavefill: {reason}, and graphs with our kernels exist already")
        fall_back(reason, self._wavefill_settings)
        self._fell_back = True
        for skipped in filter(None, (self._skipped_graph_state, *self._skipped_metadata)):
            skipped()


def _is_capturing(q: Tensor) -> bool:
    return q.is_cuda and torch.cuda.is_current_stream_capturing()
