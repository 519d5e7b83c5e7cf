"""vLLM's V4 attention layer, with our kernels in the steps that only decode or verify."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens

from ....errors import Unsupported
from ....kernels.sparse.cache import SparseCache
from ....planner.layers import TOKEN_BYTES, V4_INDEX_RATIO
from ....settings import Settings
from ... import missing_hook
from ...fallback import fall_back
from ...report import Shape
from ...sparse import Attention

SEAM_PARAMETERS = ("q", "kv_cache", "swa_metadata", "attn_metadata", "swa_only", "output")


def ratio_of(layer: Any) -> int:
    """vLLM counts a layer with only a window as 1, and we as 0."""
    return int(layer.compress_ratio) if layer.compress_ratio > 1 else 0


class WavefillV4Attention(torch.nn.Module):
    wavefill: tuple[Attention, int, Settings]
    """With the layer's place among those that we serve."""
    reached = False

    def _forward_decode(
        self, q: Tensor, kv_cache: Tensor | None, swa_metadata: Any, attn_metadata: Any,
        swa_only: bool, output: Tensor,
    ) -> None:  # fmt: skip
        if not swa_metadata.num_prefills:
            self.reached, (attention, place, settings) = True, self.wavefill
            try:
                if _decode(self, attention, place, q, swa_metadata, attn_metadata, output):
                    return
            except Unsupported as error:
                fall_back(f"a decode call cannot be served: {error}", settings)
            except AttributeError as error:
                fall_back(missing_hook("vLLM", error), settings)
        stock = super()._forward_decode  # type: ignore[misc]
        stock(q, kv_cache, swa_metadata, attn_metadata, swa_only, output)


def _decode(
    layer: Any, attention: Attention, place: int, q: Tensor, window: Any, extra: Any, output: Tensor
) -> bool:
    """False where the plan routes this layer kind and batch to stock.

    Heads past the real ones are padding, and the model drops their results.
    """
    rows, heads, ratio = len(q), layer.n_local_heads, ratio_of(layer)
    caches = [
        _cache(layer.swa_cache_layer.kv_cache, window.decode_swa_indices, window.decode_swa_lens)
    ]
    compressed = partial(_cache, layer.kv_cache)
    if ratio == V4_INDEX_RATIO:  # Only its width counts, until the plan is known to be ours.
        caches.append(compressed(layer.topk_indices_buffer, window.decode_swa_lens))
    elif ratio:
        caches.append(
            compressed(extra.c128a_global_decode_topk_indices, extra.c128a_decode_topk_lens)
        )
    tokens, uneven = divmod(rows, window.num_decodes)
    shape = Shape(rows) if uneven else Shape(window.num_decodes, tokens)
    plan = attention.plan(attention.v4_layer(heads, ratio, caches), shape)
    if not plan.route.ours:
        return False
    if ratio == V4_INDEX_RATIO:
        caches[1] = compressed(*_chosen_slots(layer, window, extra, rows))
    attention.run(
        plan, place, get_forward_context(), q[:, :heads], caches, layer.attn_sink[:heads],
        layer.scale, out=output[:, :heads],
    )  # fmt: skip
    return True


def _chosen_slots(layer: Any, window: Any, extra: Any, rows: int) -> Any:
    """The indexer chooses by position within the request."""
    return compute_global_topk_indices_and_lens(
        layer.topk_indices_buffer[:rows], window.token_to_req_indices,
        extra.block_table[: window.num_decodes], extra.block_size // V4_INDEX_RATIO,
        window.is_valid_token[:rows],
    )  # fmt: skip


def _cache(pages: Tensor, indices: Tensor, lengths: Tensor) -> SparseCache:
    """The pages' shape is not their layout: each holds all of its rows, then all their scales."""
    if pages.ndim != 3 or pages.shape[2] != TOKEN_BYTES["v4"] or not pages[0].is_contiguous():
        raise Unsupported(f"the KV cache is {list(pages.shape)}, not V4's packed FP8 pages")
    return SparseCache(pages.flatten(1), pages.shape[1], indices.flatten(1), lengths)
