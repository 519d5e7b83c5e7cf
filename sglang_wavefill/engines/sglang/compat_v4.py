"""What differs between SGLang releases in the V4 backend and its pool, and what we rely on."""

import inspect
from typing import Any

from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend, DSV4AttnMetadata

from sglang_wavefill.errors import Unsupported

# From 0.5.21, `forward` commits the request window after calling `_forward_attention`.
HOOK_METHOD = (
    "_forward_attention" if hasattr(DeepseekV4AttnBackend, "_forward_attention") else "forward"
)
HOOK_PARAMETERS = (
    *("self", "q", "k", "v", "layer", "forward_batch"),
    *("compress_ratio", "save_kv_cache", "attn_sink"),
)
# The metadata's index list and lengths, by compress ratio. The window's serve every layer.
LIST_FIELDS = {
    0: ("swa_page_indices", "swa_topk_lengths"),
    4: ("c4_sparse_page_indices", "c4_sparse_topk_lengths"),
    128: ("c128_page_indices", "c128_topk_lengths_clamp1"),
}


def require_hooks(stock: Any) -> None:
    """An untested release is accepted if all that we call at decode time is there."""
    parameters = tuple(inspect.signature(getattr(stock, HOOK_METHOD).__func__).parameters)
    if parameters[: len(HOOK_PARAMETERS)] != HOOK_PARAMETERS:
        raise Unsupported(f"this SGLang's V4 `{HOOK_METHOD}` takes other arguments: {parameters}")
    wanted = {
        stock: ("store_cache", "softmax_scale"),
        stock.token_to_kv_pool: ("get_swa_key_buffer_radix", "get_extra_key_buffer"),
    }
    missing = [
        name for owner, names in wanted.items() for name in names if not hasattr(owner, name)
    ]
    fields = {*DSV4AttnMetadata.__annotations__, *dir(DSV4AttnMetadata)}
    missing += [name for pair in LIST_FIELDS.values() for name in pair if name not in fields]
    if missing:
        raise Unsupported(f"this SGLang's V4 backend lacks {', '.join(missing)}")


def layer_ratios(pool: Any) -> dict[int, int]:
    """The compress ratio of each layer on this pipeline stage."""
    return {i: item.compress_ratio for i, item in enumerate(pool.layer_mapping) if item is not None}


def window_page_size(pool: Any) -> int:
    if hasattr(pool, "get_swa_key_page_size"):
        return int(pool.get_swa_key_page_size())
    # Before 0.5.22. The pool's `swa_page_size` is the allocator's page, which may hold several.
    return int(pool.swa_kv_pool.page_size)


def cache_layouts(pool: Any) -> set[str]:
    """`{"v4"}` is the packed FP8 page that we read."""
    if getattr(pool, "_unified_kv", False):
        return {"unified"}
    if getattr(pool, "uniform_fp8", False):
        return {"uniform FP8"}
    if not hasattr(pool, "get_swa_key_layout"):
        return {"v4"}  # Releases before 0.5.21 have no other.
    extras = (pool.get_extra_key_layout(i) for i, ratio in layer_ratios(pool).items() if ratio)
    return {layout.value for layout in (pool.get_swa_key_layout(), *extras)}
