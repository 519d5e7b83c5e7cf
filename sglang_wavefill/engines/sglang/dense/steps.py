"""A decode step's index lists and schedules, made once for all layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....decode.dense.arguments import MAX_ENTRIES
from ....decode.dense.decoder import DenseDecoder, Schedule
from ....errors import Unsupported
from ....kernels.balanced.schedule import table_size
from ....kernels.token_table import launch_packing
from ...report import report_batch
from .model import Site
from .pools import Pool


@dataclass(frozen=True)
class Buffers:
    indptr: Tensor
    indices: Tensor
    newest: Tensor
    table: Tensor


@dataclass(frozen=True)
class Step:
    indptr: Tensor
    indices: Tensor
    newest: Tensor
    """The slot of each request's new token."""
    schedule: Schedule


class Steps:
    def __init__(
        self, decoder: DenseDecoder, sites: Iterable[Site], pool: Pool, token_table: Tensor
    ) -> None:
        self._decoder, self._pool, self._token_table = decoder, pool, token_table
        self._sites = list(dict.fromkeys(sites))
        self._lasting: dict[Site, Buffers] = {}
        self._lasting_batch = 0
        self._reported: set[int] = set()

    def reserve(self, batch: int) -> None:
        """Graphs up to this batch get buffers whose addresses last."""
        self._lasting = {site: self._allocate(site, batch, None) for site in self._sites}
        self._lasting_batch = batch

    def prepare(self, forward_batch: Any) -> dict[Site, Step]:
        """Launches three small kernels for each site, and never waits for the device."""
        batch, steps = forward_batch.batch_size, {}
        rows, lengths = forward_batch.req_pool_indices[:batch], forward_batch.seq_lens[:batch]
        for site in self._sites if batch else ():
            if batch <= self._lasting_batch:
                buffers = self._lasting[site]
            else:
                buffers = self._allocate(site, batch, forward_batch.seq_lens_sum)
            lists = buffers.indptr[: batch + 1], buffers.indices, buffers.newest[:batch]
            mapping = self._pool.window_slots if site.own_slots else None
            launch_packing(self._token_table, rows, lengths, site.layer.window, mapping, *lists)
            plan = self._decoder.plan(site.layer, batch)
            schedule = self._decoder.schedule(plan, lists[0], len(buffers.indices), buffers.table)
            steps[site] = Step(*lists, schedule)
        if steps and batch not in self._reported:
            self._reported.add(batch)
            report_batch([step.schedule.plan for step in steps.values()])
        return steps

    def _allocate(self, site: Site, batch: int, tokens: int | None) -> Buffers:
        entries = batch * site.layer.keys_at(self._token_table.shape[1])
        entries = min(entries, tokens or entries)
        if entries > MAX_ENTRIES:
            raise Unsupported(f"{batch} requests could have more than {MAX_ENTRIES} keys in all")
        ints = self._token_table.new_empty
        return Buffers(
            indptr=ints(batch + 1, dtype=torch.int32),
            indices=ints(entries, dtype=torch.int32),
            newest=ints(batch, dtype=torch.int64),
            table=ints(table_size(batch), dtype=torch.int32),
        )
