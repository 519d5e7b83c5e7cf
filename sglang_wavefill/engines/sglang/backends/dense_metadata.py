"""Builds each dense step's index lists and schedules from SGLang's table of slots."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_wavefill.engines.common.dense import SharingReport, plan_step, report_buffers
from sglang_wavefill.engines.common.report import PlanLog, StepShape
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.dispatch import CachingBinder
from sglang_wavefill.ops.common.kv_indices import launch_packing
from sglang_wavefill.ops.dense.decoder import (
    DenseDecoder,
    DenseMetadata,
    MetadataBuffers,
    allocate_buffers,
)
from sglang_wavefill.ops.dense.plan import DensePlan
from sglang_wavefill.ops.dense.spec import DenseSpec

from .dense_pool import KvPool


@dataclass(frozen=True)
class LayerGroup:
    """The layers with one spec and one KV pool, which share index lists and a schedule."""

    spec: DenseSpec
    uses_swa_pool: bool


def window_of(layer: Any) -> int:
    """Return a layer's window in tokens, the newest included, or 0 if it has none.

    Like FlashAttention, SGLang counts only the keys before the newest, and writes -1 for none.
    """
    return int(layer.sliding_window_size) + 1


class DecodeMetadata(NamedTuple):
    """The metadata of one layer group for one step."""

    attention: DenseMetadata
    new_slots: Tensor
    """int64 `[batch * tokens]`: the slot of each request's new token, or of each of its drafts."""


Plans = dict[LayerGroup, DensePlan]
GroupMetadata = dict[LayerGroup, DecodeMetadata]


class StepMetadata(NamedTuple):
    """How one step divides the layer groups between us and stock."""

    ours: GroupMetadata
    stock: list[LayerGroup]


class MetadataBuilder:
    """Routes every layer group, and builds the metadata of those that are ours, once a step.

    `req_to_token` is SGLang's int32 `[requests, context]` table of slots. A request's length counts
    the token that it decodes, but not the `drafts` that it verifies.
    """

    def __init__(
        self, decoder: DenseDecoder, groups: Iterable[LayerGroup], pool: KvPool,
        req_to_token: Tensor, drafts: int,
    ) -> None:  # fmt: skip
        self.drafts = drafts
        self._decoder, self._pool, self._req_to_token = decoder, pool, req_to_token
        self._groups = list(dict.fromkeys(groups))
        self._graph_buffers: dict[LayerGroup, tuple[MetadataBuffers, Tensor]] = {}
        self._max_graph_batch = 0
        self._translates = any(group.uses_swa_pool for group in self._groups)
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, GroupMetadata]] = {}
        self._binders = {group: CachingBinder() for group in self._groups}
        self._log, self._sharing = PlanLog(self._groups), SharingReport(decoder)

    def reserve(self, batch: int) -> None:
        """Allocate buffers at fixed addresses, for CUDA graphs of up to `batch` requests."""
        self._graph_buffers = {group: self._allocate(group, batch, None) for group in self._groups}
        self._max_graph_batch, self._graphs = batch, {}
        report_buffers((buffers for buffers, _ in self._graph_buffers.values()), batch)

    def prepare(self, forward_batch: Any, in_capture: bool = False) -> StepMetadata:
        """Route the step's layer groups and build our metadata, without waiting for the device."""
        if self.drafts and forward_batch.forward_mode.is_target_verify():
            self._require_draft_chain(forward_batch.spec_info)
        self._sharing.note_step()
        batch, ours, stock = forward_batch.batch_size, {}, []
        for group in self._groups if batch else ():
            plan = plan_step(self._decoder, batch, group.spec, batch <= self._max_graph_batch)
            self._log.note(StepShape(batch), group, plan)
            if plan.route.ours:
                ours[group] = plan
            else:
                stock.append(group)
        return StepMetadata(self._build(forward_batch, ours, in_capture) if ours else {}, stock)

    def _build(self, forward_batch: Any, plans: Plans, in_capture: bool) -> GroupMetadata:
        """Build the groups' metadata, by a small graph of our own at a size that SGLang captures.

        SGLang 0.5.17 may rewrite its table of slots once its own graph has started, so this work
        cannot be part of that graph.
        """
        key, launch = self._graph_key(forward_batch), partial(self._launch, forward_batch, plans)
        if key in self._graphs and _can_use_graphs():
            graph, metadata = self._graphs[key]
            graph.replay()
            return metadata
        # Launch before capturing, so that nothing compiles during the capture.
        metadata = launch()
        if in_capture and forward_batch.batch_size <= self._max_graph_batch and _can_use_graphs():
            self._graphs[key] = _capture_graph(launch), metadata
        return metadata

    def _graph_key(self, forward_batch: Any) -> Hashable:
        """Return the batch size and input addresses, which identify one of our graphs.

        The graph is right for any step with that key, since each replay reads the inputs again.
        """
        tensors = [forward_batch.req_pool_indices, forward_batch.seq_lens]
        if self._translates:
            tensors.append(self._pool.window_slots)
        return forward_batch.batch_size, *((each.data_ptr(), each.dtype) for each in tensors)

    def _launch(self, forward_batch: Any, plans: Plans) -> GroupMetadata:
        """Launch the small kernels that make each group's lists and schedule."""
        batch, metadata = forward_batch.batch_size, {}
        rows, lengths = forward_batch.req_pool_indices[:batch], forward_batch.seq_lens[:batch]
        for group, plan in plans.items():
            if batch <= self._max_graph_batch:
                buffers, new_slots = self._graph_buffers[group]
            else:
                buffers, new_slots = self._allocate(group, batch, forward_batch.seq_lens_sum)
            buffers, new_slots = buffers.for_batch(batch), new_slots[: batch * group.spec.tokens]
            lists = buffers.kv_indptr, buffers.kv_indices
            mapping = self._pool.window_slots if group.uses_swa_pool else None
            binder = self._binders[group].expect((batch, rows.dtype, lengths.dtype))
            launch_packing(
                self._req_to_token, rows, lengths, group.spec.window, mapping, *lists, new_slots,
                drafts=self.drafts, binder=binder,
            )  # fmt: skip
            meta = self._decoder.prepare(plan, *lists, buffers=buffers)
            metadata[group] = DecodeMetadata(meta, new_slots)
        return metadata

    def _require_draft_chain(self, verified: Any) -> None:
        """Raise `Unsupported` unless the step verifies a chain of our number of drafts.

        An idle rank may replay the graph with nothing to verify.
        """
        if verified is not None and (verified.topk, verified.draft_token_num) != (1, self.drafts):
            raise Unsupported(
                f"a step verifies {verified.draft_token_num} drafts at top-k {verified.topk}, "
                f"not a chain of {self.drafts}"
            )

    def _allocate(
        self, group: LayerGroup, batch: int, tokens: int | None
    ) -> tuple[MetadataBuffers, Tensor]:
        """Allocate a layer group's index buffers, and one slot index for each new token.

        `tokens` is the sum of the requests' lengths, or `None` to allow for the whole context.
        """
        slots, max_keys = self._req_to_token, tokens and tokens + batch * self.drafts
        buffers = allocate_buffers(group.spec, batch, slots.shape[1], slots.device, max_keys)
        return buffers, slots.new_empty(batch * group.spec.tokens, dtype=torch.int64)


def _can_use_graphs() -> bool:
    """Return whether we may capture or replay a CUDA graph now.

    Later releases can capture this call in a graph of their own, and graphs do not nest.
    """
    return torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()


def _capture_graph(launch: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Capture the kernels of `launch` in a new CUDA graph.

    This avoids `torch.cuda.graph`, which would wait for the device and empty the engine's cache.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
    return graph
