"""A decode step's index lists and schedules, made once for all layers that share a block table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....decode.dense.decoder import DenseDecoder, Schedule
from ....errors import Unsupported
from ....kernels.block_table import Paging, launch_page_packing
from ....kernels.dispatch import CachingBinder
from ....planner.dense.layers import DenseLayer
from ...dense import Room, allocate_room, report_rooms
from ...report import PlanLog, Shape
from .cache import as_slots


class Step(NamedTuple):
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


class Steps:
    def __init__(
        self, decoder: DenseDecoder, log: PlanLog, layers: Sequence[Any], page_size: int,
        config: Any,
    ) -> None:  # fmt: skip
        """Graphs get buffers whose addresses last. `layers` have no caches yet."""
        self._decoder, self._log, self._page_size = decoder, log, page_size
        self._context: int = config.model_config.max_model_len
        self._examples = {layer.impl.kind.layer: layer for layer in layers}
        self._binders = {shape: CachingBinder() for shape in self._examples}
        self._common: Any = None
        self._metadata: Any = object()
        self._steps: dict[DenseLayer, tuple[Any, Step]] = {}
        self._lasting_batch = batch = largest_graphed_batch(config)
        self._lasting = {shape: self._allocate(shape, batch) for shape in self._examples if batch}
        if batch:
            report_rooms(self._lasting.values(), batch)

    def begin(self, common: Any, metadata: Any) -> None:
        """This is all of ours that the host runs when a graph is replayed."""
        self._common, self._metadata, self._steps = common, metadata, {}

    def find(self, impl: Any, metadata: Any) -> Step | None:
        """`None` if the step is stock's. `metadata` is stock's too, as the layer got it.

        The first layer of each shape launches the packing, which so becomes part of a graph. It
        launches it again if it comes round again, as from a warm-up to the capture.
        """
        if metadata is not self._metadata or not only_decodes(self._common):
            return None
        shape = impl.kind.layer
        packer, step = self._steps.get(shape, (impl, None))
        if packer is impl:
            step = self._pack(shape, self._common)
            self._steps[shape] = impl, step
        return step

    def _pack(self, shape: DenseLayer, common: Any) -> Step:
        """Launches three small kernels, and never waits for the device."""
        layer, batch = self._examples[shape], common.num_reqs
        _, paging = as_slots(layer.kv_cache, layer.impl.kind.cache_dtype)
        if paging.page_size != self._page_size:
            raise Unsupported(f"pages of {paging.page_size} have a table for {self._page_size}")
        if batch <= self._lasting_batch:
            room = self._lasting[shape]
        else:
            bounds = common.seq_lens_cpu_upper_bound
            room = self._allocate(shape, batch, None if bounds is None else int(bounds.sum()))
        indptr, plan = room.indptr[: batch + 1], self._decoder.plan(shape, batch)
        table, lengths = common.block_table_tensor, common.seq_lens[:batch]
        if {(each.dtype, each.stride(-1)) for each in (table, lengths)} != {(torch.int32, 1)}:
            raise Unsupported("the block table or the lengths are not contiguous int32")
        lists, binder = (indptr, room.indices), self._binders[shape].expect((batch, table.shape[1]))
        launch_page_packing(table, lengths, shape.window, paging, *lists, binder=binder)
        schedule = self._decoder.schedule(plan, indptr, len(room.indices), room.table)
        self._log.note(Shape(batch), shape, plan)
        return Step(indptr, room.indices, paging, schedule)

    def _allocate(self, shape: DenseLayer, batch: int, most_keys: int | None = None) -> Room:
        return allocate_room(shape, batch, self._context, self._decoder.scratch.device, most_keys)
