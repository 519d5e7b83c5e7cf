"""SGLang's DSA backend, with our kernels in its decoding and verifying steps.

Stock stores the new token, turns the indexer's choice into slots, and calls a sub-backend. All of
them get the same slots, but only `fa3` gets q without a copy that joins its halves. So a call that
is ours takes that branch, whichever sub-backend was chosen, and finds our kernel at its end.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from torch import Tensor

from ....errors import Unsupported
from ....kernels.sparse.cache import SparseCache
from ....planner.plan import Plan
from ...fallback import fall_back
from ..runner import require_no_options
from ..sparse.build import Parts
from ..sparse.steps import is_served, with_rows
from .indexer import mark

# Slots are all that the lists name, so each row of the cache can be a page.
PAGE_SIZE = 1
KNOWN_OPTIONS = ("save_kv_cache", "q_rope", "k_rope", "topk_indices")


class WavefillDsaBackend(DeepseekSparseAttnBackend):  # type: ignore[misc]
    dsa_decode_impl: str
    _call: tuple[Plan, int] | None = None
    """The plan and the layer, while a call is ours."""

    def __init__(self, runner: Any, parts: Parts) -> None:
        super().__init__(runner)
        self._attention, self._steps, self._scoring, self.settings = parts
        self.decoder = parts.attention.decoder

    def get_indexer_metadata(self, layer_id: int, forward_batch: Any) -> Any:
        metadata = super().get_indexer_metadata(layer_id, forward_batch)
        if self._scoring and is_served(forward_batch):
            mark(metadata, self._scoring)
        return metadata

    def forward_decode(self, *args: Any, **options: Any) -> Any:
        return self._attend(super().forward_decode, *args, **options)

    def forward_extend(self, *args: Any, **options: Any) -> Any:
        return self._attend(super().forward_extend, *args, **options)

    def _attend(
        self, method: Callable[..., Any], q: Tensor, k: Tensor | None, v: Tensor | None, layer: Any,
        forward_batch: Any, *args: Any, **options: Any,
    ) -> Any:  # fmt: skip
        stock = partial(method, q, k, v, layer, forward_batch, *args, **options)
        if is_served(forward_batch) and len(q) > 0:
            try:
                require_no_options({n: o for n, o in options.items() if n not in KNOWN_OPTIONS})
                if (out := self._divert(stock, len(q), layer, forward_batch)) is not None:
                    return out
            except Unsupported as error:  # Storing the token again does no harm.
                fall_back(f"a decode call cannot be served: {error}", self.settings)
        return stock()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _divert(self, stock: Callable[[], Any], rows: int, layer: Any, forward_batch: Any) -> Any:
        """`None` where the plan routes this batch to stock."""
        if layer.logit_cap > 0:
            raise Unsupported("it caps its logits")
        kind = replace(self._attention.layers[0], heads=layer.tp_q_head_num)
        plan = self._attention.plan(kind, self._steps.shape(forward_batch, rows))
        if not plan.route.ours:
            return None
        chosen = self.dsa_decode_impl
        self.dsa_decode_impl, self._call = "fa3", (plan, layer.layer_id)
        try:
            out = stock()
            if self._call:
                raise Unsupported("SGLang attended without calling `_forward_fa3`")
            return out
        finally:
            self.dsa_decode_impl, self._call = chosen, None

    def _forward_fa3(self, **operands: Any) -> Any:
        if self._call is None:
            return super()._forward_fa3(**operands)
        (plan, layer_id), self._call = self._call, None
        rows = operands["kv_cache"].flatten(1).view(torch.uint8)
        lengths = with_rows(operands["cache_seqlens"], plan.batch)
        cache = SparseCache(rows, PAGE_SIZE, operands["page_table"], lengths, "dsa")
        return self._attention.run(
            plan, layer_id, self.forward_metadata, operands["q_nope"], [cache], None,
            operands["sm_scale"], operands["q_rope"],
        )  # fmt: skip
