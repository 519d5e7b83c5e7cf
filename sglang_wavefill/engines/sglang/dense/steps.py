"""A decode or verify step's index lists and schedules, made once for all layers."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....decode.dense.decoder import DenseDecoder, Schedule
from ....errors import Unsupported
from ....kernels.dispatch import CachingBinder
from ....kernels.token_table import launch_packing
from ...dense import Room, allocate_room, report_rooms
from ...report import PlanLog, Shape
from .model import Site
from .pools import Pool


class Lists(NamedTuple):
    indptr: Tensor
    indices: Tensor
    newest: Tensor
    """The slot of each request's new token, or of each of its drafts."""


class Step(NamedTuple):
    lists: Lists
    schedule: Schedule


class Steps:
    def __init__(
        self, decoder: DenseDecoder, sites: Iterable[Site], pool: Pool, token_table: Tensor,
        drafts: int,
    ) -> None:  # fmt: skip
        """A request's length counts the token that it decodes, but not `drafts` to verify."""
        self.drafts = drafts
        self._decoder, self._pool, self._token_table = decoder, pool, token_table
        self._sites = list(dict.fromkeys(sites))
        self._lasting: dict[Site, tuple[Room, Tensor]] = {}
        self._lasting_batch = 0
        self._translates = any(site.own_slots for site in self._sites)
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, dict[Site, Step]]] = {}
        self._binders = {site: CachingBinder() for site in self._sites}
        self._log = PlanLog(self._sites)

    def reserve(self, batch: int) -> None:
        """Graphs up to this batch get buffers whose addresses last."""
        self._lasting = {site: self._allocate(site, batch, None) for site in self._sites}
        self._lasting_batch, self._graphs = batch, {}
        report_rooms((room for room, _ in self._lasting.values()), batch)

    def prepare(self, forward_batch: Any, in_capture: bool = False) -> dict[Site, Step]:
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

    def _launch(self, forward_batch: Any) -> dict[Site, Step]:
        """Three small kernels for each site."""
        batch, steps = forward_batch.batch_size, {}
        rows, lengths = forward_batch.req_pool_indices[:batch], forward_batch.seq_lens[:batch]
        for site in self._sites if batch else ():
            if batch <= self._lasting_batch:
                room, newest = self._lasting[site]
            else:
                room, newest = self._allocate(site, batch, forward_batch.seq_lens_sum)
            newest = newest[: batch * site.layer.tokens]
            lists = Lists(room.indptr[: batch + 1], room.indices, newest)
            mapping = self._pool.window_slots if site.own_slots else None
            binder = self._binders[site].expect((batch, rows.dtype, lengths.dtype))
            launch_packing(
                self._token_table, rows, lengths, site.layer.window, mapping, *lists,
                drafts=self.drafts, binder=binder,
            )  # fmt: skip
            plan = self._decoder.plan(site.layer, batch)
            schedule = self._decoder.schedule(plan, lists.indptr, len(lists.indices), room.table)
            steps[site] = Step(lists, schedule)
            self._log.note(Shape(batch), site, plan)
        return steps

    def _require_our_chain(self, verified: Any) -> None:
        """An idle rank may replay the graph with nothing to verify."""
        if verified is not None and (verified.topk, verified.draft_token_num) != (1, self.drafts):
            raise Unsupported(
                f"a step verifies {verified.draft_token_num} drafts at top-k {verified.topk}, "
                f"not a chain of {self.drafts}"
            )

    def _allocate(self, site: Site, batch: int, tokens: int | None) -> tuple[Room, Tensor]:
        """The room for a site's lists, and a buffer for the slots of the new tokens."""
        slots, most_keys = self._token_table, tokens and tokens + batch * self.drafts
        room = allocate_room(site.layer, batch, slots.shape[1], slots.device, most_keys)
        return room, slots.new_empty(batch * site.layer.tokens, dtype=torch.int64)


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
