"""Adds our verification of a chain of drafts to a speculating dense model's backend.

A chain is causal, so only stock's kernel reads the mask that the engine builds for it.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.verify_mask import TreeMaskMode, VerifyMask
from torch import Tensor

from sglang_wavefill.log import warn_once

from .dense import WavefillDecode


class WavefillVerify(WavefillDecode):
    """A mixin that runs a stock backend's verify steps, and not its decode, on our kernels."""

    _unread_mask: Any = None

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        super().init_cuda_graph_state(max_bs, max_num_tokens)
        # Without one the engine fills a mask as long as the context, at every step. We offer it
        # only under graphs, where we cannot fall back in a step whose mask is already made.
        cells = max_bs * self._metadata_builder.drafts**2
        buffer = torch.zeros(cells, dtype=torch.bool, device=self.decoder.scratch.device)
        self._unread_mask = VerifyMask(buffer, TreeMaskMode.QLEN_ONLY, max_bs, is_read=False)

    @property
    def verify_mask(self) -> Any:
        """The engine asks for it before it knows the padded batch size, and so the route."""
        return super().verify_mask if self._stock_may_attend else self._unread_mask

    def update_verify_buffers_to_fill_after_draft(self, *arguments: Any, **options: Any) -> None:
        """Update stock's buffers after drafting, if a layer of this step reads them.

        Our lists, which may have been packed on the plan stream, use nothing of the draft's.
        """
        if self._stock_attends:
            super().update_verify_buffers_to_fill_after_draft(*arguments, **options)

    def forward_extend(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, layer: Any, forward_batch: Any,
        save_kv_cache: bool = True, **options: Any,
    ) -> Any:  # fmt: skip
        stock = super().forward_extend
        if not self._serves(forward_batch):  # torch.compile may go on tracing a prefill.
            return stock(q, k, v, layer, forward_batch, save_kv_cache, **options)
        return self._attend(stock, q, k, v, layer, forward_batch, save_kv_cache, options)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if not self._fell_back and forward_batch.forward_mode.is_decode():  # Some warm-ups do this.
            warn_once(
                "a step of this speculative server decodes with no drafts, on stock attention"
            )
        super().init_forward_metadata(forward_batch)

    def _serves(self, forward_batch: Any) -> bool:
        mode = forward_batch.forward_mode
        return not self._fell_back and (mode.is_target_verify() or mode.is_idle())
