"""The stock attention of a layer, with our kernel in the steps that only decode.

vLLM has stored the new token by then, so the cache is only read.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import pad
from vllm.v1.attention.backend import AttentionImplBase

from ....decode.dense.arguments import FP8S
from ....decode.dense.decoder import DenseDecoder
from ....decode.dense.kind import Kind
from ....errors import Unsupported
from ....kernels.dense.call import DenseCall, latent_and_rope
from ....settings import Settings
from ...fallback import fall_back
from ...report import PlanLog
from .cache import as_slots
from .steps import Step, Steps


class Shared(NamedTuple):
    """By all of a model's layers."""

    decoder: DenseDecoder
    log: PlanLog
    settings: Settings


class WavefillImpl(AttentionImplBase):  # type: ignore[misc]
    kind: Kind
    shared: Shared
    steps: Steps | None = None
    """The builder brings them, after the pass in which vLLM profiles its memory."""
    reached = False

    def _if_ours(self, metadata: Any, attend: Callable[[Step], Tensor]) -> Tensor | None:
        try:
            if self.steps and (step := self.steps.find(self, metadata)):
                self.reached = True
                return attend(step)
        except Unsupported as error:
            fall_back(f"a decode call cannot be served: {error}", self.shared.settings)
        return None

    def _slots(self, step: Step, pages: Tensor) -> Tensor:
        slots, paging = as_slots(pages, self.kind.cache_dtype)
        if paging != step.paging or slots.shape[2] != sum(self.kind.layer.row_dims):
            raise Unsupported(f"its cache is {list(pages.shape)}, with strides {pages.stride()}")
        return slots

    def _queries(self, step: Step, q: Tensor) -> Tensor:
        """Rows past the requests are padding. For some stock kernels, vLLM narrows q to FP8."""
        if q.stride(2) != 1:
            raise Unsupported("its queries are not contiguous")
        return q[: step.schedule.plan.batch].to(self.kind.dtype)

    def _scales(self, layer: Any, q: Tensor, v_scale: Tensor) -> tuple[Tensor, Tensor] | None:
        if not self.kind.layer.fp8:
            return None
        return layer._k_scale * layer._q_scale if q.dtype in FP8S else layer._k_scale, v_scale


class WavefillGqa(WavefillImpl):
    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor,
        attn_metadata: Any, output: Tensor, *rest: Any, **options: Any,
    ) -> Any:  # fmt: skip
        def attend(step: Step) -> Tensor:
            if any(each is not None for each in (*rest, *options.values())):
                raise Unsupported("vLLM asks it to quantise its result")
            q, dim = self._queries(step, query), self.kind.layer.dim
            slots = self._slots(step, kv_cache)
            call = DenseCall(
                q, None, slots[..., :dim], slots[..., dim:], step.indptr, step.indices, self.scale,
                cap=float(self.logits_soft_cap or 0) or None, sinks=self.sinks,
                live_scales=self._scales(layer, query, layer._v_scale),
            )  # fmt: skip
            return self.shared.decoder.decode(step.schedule, call, output[: len(q)])

        if self._if_ours(attn_metadata, attend) is not None:
            return output
        stock = super().forward
        return stock(layer, query, key, value, kv_cache, attn_metadata, output, *rest, **options)


class WavefillMla(WavefillImpl):
    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], pages: Tensor, attn_metadata: Any, layer: Any
    ) -> Any:
        def attend(step: Step) -> Tensor:
            rank = self.kind.layer.v_dim
            latent, rope = q if isinstance(q, tuple) else latent_and_rope(q, rank)
            call = DenseCall(
                self._queries(step, latent), self._queries(step, rope),
                *latent_and_rope(self._slots(step, pages), rank), step.indptr, step.indices,
                self.scale, live_scales=self._scales(layer, latent, layer._k_scale),
            )  # fmt: skip
            out = self.shared.decoder.decode(step.schedule, call)
            spare = len(latent) - len(out)
            return pad(out, (0, 0, 0, 0, 0, spare)) if spare else out

        # A prompt's last token may count as prefill, and then q lacks its row.
        out = None if attn_metadata.num_prefills else self._if_ours(attn_metadata, attend)
        return super().forward_mqa(q, pages, attn_metadata, layer) if out is None else (out, None)
