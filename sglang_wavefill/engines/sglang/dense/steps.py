"""A decode or verify step's index lists and schedules, made once for all layers."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....decode.dense.arguments import MAX_ENTRIES
from ....decode.dense.decoder import DenseDecoder, Schedule
from ....errors import Unsupported
from ....kernels.balanced.schedule import table_size
from ....kernels.token_table import launch_packing
from ....log import logger
from ...report import report_batch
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
        self._lasting: dict[Site, tuple[Lists, Tensor]] = {}
        self._lasting_batch = 0
        self._reported: set[int] = set()

    def reserve(self, batch: int) -> None:
        """Graphs up to this batch get buffers whose addresses last."""
        self._lasting = {site: self._allocate(site, batch, None) for site in self._sites}
        self._lasting_batch = batch
        size = sum(lists.indices.nbytes for lists, _ in self._lasting.values())
        logger.info(f"wavefill index lists: {size / 2**20:.1f} MiB, for graphs up to batch {batch}")

    def prepare(self, forward_batch: Any) -> dict[Site, Step]:
        """Launches three small kernels for each site, and never waits for the device."""
        batch, steps = forward_batch.batch_size, {}
        if self.drafts and forward_batch.forward_mode.is_target_verify():
            self._require_our_chain(forward_batch.spec_info)
        rows, lengths = forward_batch.req_pool_indices[:batch], forward_batch.seq_lens[:batch]
        for site in self._sites if batch else ():
            if batch <= self._lasting_batch:
                room, table = self._lasting[site]
            else:
                room, table = self._allocate(site, batch, forward_batch.seq_lens_sum)
            newest = room.newest[: batch * site.layer.tokens]
            lists = Lists(room.indptr[: batch + 1], room.indices, newest)
            mapping = self._pool.window_slots if site.own_slots else None
            launch_packing(
                self._token_table, rows, lengths, site.layer.window, mapping, *lists,
                drafts=self.drafts,
            )  # fmt: skip
            plan = self._decoder.plan(site.layer, batch)
            schedule = self._decoder.schedule(plan, lists.indptr, len(lists.indices), table)
            steps[site] = Step(lists, schedule)
        if steps and batch not in self._reported:
            self._reported.add(batch)
            report_batch([step.schedule.plan for step in steps.values()])
        return steps

    def _require_our_chain(self, verified: Any) -> None:
        """An idle rank may replay the graph with nothing to verify."""
        if verified is not None and (verified.topk, verified.draft_token_num) != (1, self.drafts):
            raise Unsupported(
                f"a step verifies {verified.draft_token_num} drafts at top-k {verified.topk}, "
                f"not a chain of {self.drafts}"
            )

    def _allocate(self, site: Site, batch: int, tokens: int | None) -> tuple[Lists, Tensor]:
        """Room for the lists, and for the schedule's table."""
        entries = batch * site.layer.keys_at(self._token_table.shape[1])
        if tokens:
            entries = min(entries, tokens + batch * self.drafts)
        if entries > MAX_ENTRIES:
            raise Unsupported(f"{batch} requests could have more than {MAX_ENTRIES} keys in all")
        ints = partial(self._token_table.new_empty, dtype=torch.int32)
        newest = ints(batch * site.layer.tokens, dtype=torch.int64)
        return Lists(ints(batch + 1), ints(entries), newest), ints(table_size(batch))
