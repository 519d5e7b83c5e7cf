"""Which steps of a sparse model are ours, and how their rows fall into requests."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.speculative.ragged_verify import ragged_verify_compact_enabled
from torch import Tensor

from ....planner.layers import Layer
from ...report import PlanLog, Shape


def is_served(forward_batch: Any) -> bool:
    """A verified token has index lists of its own, so it is attended as a decoded one is."""
    mode = forward_batch.forward_mode
    return bool(mode.is_decode() or mode.is_target_verify())


def with_rows(metadata: Tensor, rows: int) -> Tensor:
    """Data-parallel padding can leave q with other rows than its metadata. Added ones are empty."""
    if len(metadata) >= rows:
        return metadata[:rows]
    return torch.cat([metadata, metadata.new_zeros(rows - len(metadata), *metadata.shape[1:])])


class Steps:
    def __init__(self, stock: Any, layers: Sequence[Layer]) -> None:
        drafts = stock.speculative_num_draft_tokens
        self.verified_tokens: int = drafts if drafts and not ragged_verify_compact_enabled() else 1
        self.log = PlanLog(layer.kind for layer in layers)

    def shape(self, forward_batch: Any, rows: int) -> Shape:
        verifies = forward_batch.forward_mode.is_target_verify()
        if verifies and rows == forward_batch.batch_size * self.verified_tokens:
            return Shape(forward_batch.batch_size, self.verified_tokens)
        return Shape(rows, 1)
