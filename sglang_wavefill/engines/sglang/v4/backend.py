"""SGLang's V4 backend, with decode attention done by our kernels. All else is inherited."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from torch import Tensor

from ....decode.decoder import SparseDecoder
from ....errors import Unsupported
from ....kernels.sparse.cache import SparseCache
from ....planner.layers import Layer
from ....planner.plan import Plan
from ....settings import Settings
from ...fallback import fall_back
from ...report import report_batch
from .releases import LIST_FIELDS, SEAM, window_page_size


class WavefillV4Backend(DeepseekV4AttnBackend):  # type: ignore[misc]
    def __init__(
        self, runner: Any, layers: Sequence[Layer], decoder: SparseDecoder, settings: Settings
    ) -> None:
        super().__init__(runner)
        self.decoder, self.settings = decoder, settings
        self._capacities = {layer.ratio: layer.capacity for layer in layers}
        self._plans_by_batch: dict[int, dict[int, Plan]] = {}
        self._last_calls: dict[int, tuple[int, Any]] = {}

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        compress_ratio: int,
        save_kv_cache: bool = True,
        attn_sink: Tensor | None = None,
        **options: Any,
    ) -> Any:
        if forward_batch.forward_mode.is_decode() and len(q) > 0:
            if save_kv_cache:
                self.store_cache(layer.layer_id, k, forward_batch)
                save_kv_cache = False
            try:
                out = self._decode(q, layer, compress_ratio, attn_sink, options)
                if out is not None:
                    return out
            except Unsupported as error:
                fall_back(f"a decode call cannot be served: {error}", self.settings)
        stock = getattr(super(), SEAM)
        return stock(
            q, k, v, layer, forward_batch, compress_ratio, save_kv_cache, attn_sink, **options
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _decode(
        self, q: Tensor, layer: Any, ratio: int, sinks: Tensor | None, options: dict[str, Any]
    ) -> Tensor | None:
        """`None` where the plan routes this layer kind and batch to stock."""
        if unknown := [name for name, value in options.items() if value is not None]:
            raise Unsupported(f"it asks for {', '.join(unknown)}")
        if sinks is None:
            raise Unsupported("it has no sinks")
        # Heads past the real ones are uninitialised padding, and the model drops their results.
        batch, heads = len(q), layer.tp_q_head_num
        caches = self._caches(layer.layer_id, ratio, batch)
        # SGLang pads its lists past the context limit, to widths that no tuned table has.
        capacity = min(caches[-1].width, self._capacities[ratio])
        plan = self.decoder.plan(Layer(heads, caches[0].width, capacity, ratio), batch)
        self._report(ratio, plan)
        if not plan.route.ours:
            return None
        # A step's layers come in order and share its lengths, so only the first makes a schedule.
        metadata = self.forward_metadata.core_attn_metadata
        last_layer, last_metadata = self._last_calls.pop(ratio, (layer.layer_id, None))
        same_step = last_layer < layer.layer_id and last_metadata is metadata
        out = self.decoder.decode(
            plan.grid, q[:, :heads], caches, sinks[:heads], self.softmax_scale, same_step
        )
        self._last_calls[ratio] = layer.layer_id, metadata
        return out

    def _caches(self, layer_id: int, ratio: int, batch: int) -> list[SparseCache]:
        pool, metadata = self.token_to_kv_pool, self.forward_metadata.core_attn_metadata
        stores = {0: (pool.get_swa_key_buffer_radix(layer_id), window_page_size(pool))}
        if ratio:
            stores[ratio] = (
                pool.get_extra_key_buffer(layer_id),
                pool.get_extra_key_page_size(layer_id),
            )
        caches = []
        for kind, (pages, page_size) in stores.items():
            indices, lengths = (_with_rows(getattr(metadata, f), batch) for f in LIST_FIELDS[kind])
            caches.append(
                SparseCache(pages.view(torch.uint8), page_size, indices.flatten(1), lengths)
            )
        return caches

    def _report(self, ratio: int, plan: Plan) -> None:
        """One line for each batch size, once all of its layer kinds are planned."""
        plans = self._plans_by_batch.setdefault(plan.batch, {})
        if ratio not in plans:
            plans[ratio] = plan
            if plans.keys() == self._capacities.keys():
                report_batch([plans[kind] for kind in sorted(plans)])


setattr(WavefillV4Backend, SEAM, WavefillV4Backend.attend)


def _with_rows(metadata: Tensor, rows: int) -> Tensor:
    """Data-parallel padding can leave q with other rows than its metadata. Added ones are empty."""
    if len(metadata) >= rows:
        return metadata[:rows]
    return torch.cat([metadata, metadata.new_zeros(rows - len(metadata), *metadata.shape[1:])])
