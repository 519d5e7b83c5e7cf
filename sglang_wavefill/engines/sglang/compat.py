"""Every difference between the SGLang releases that we support, and the checks of an untested one.

`wavefill check` asks here too, so nothing of SGLang is imported: callers pass in its objects.
"""

import inspect
from collections.abc import Iterable
from dataclasses import is_dataclass
from types import ModuleType
from typing import Any

from sglang_wavefill.engines.common.args import installed_release
from sglang_wavefill.errors import Unsupported

SPARE_FIELD = "file_storage_path"
"""A field of `ServerArgs` that releases up to 0.5.19 never read, so it can keep our name.

Those releases resolve arguments in place. A copy such as `Engine(**asdict(args))` would otherwise
have neither our name nor our mark.
"""
V4_HOOK_PARAMETERS = (
    *("self", "q", "k", "v", "layer", "forward_batch"),
    *("compress_ratio", "save_kv_cache", "attn_sink"),
)
V4_LIST_FIELDS = {
    0: ("swa_page_indices", "swa_topk_lengths"),
    1: ("c1_sparse_page_indices", "c1_sparse_topk_lengths"),  # Ratios 1 and 2 came in 0.5.21.
    2: ("c2_sparse_page_indices", "c2_sparse_topk_lengths"),
    4: ("c4_sparse_page_indices", "c4_sparse_topk_lengths"),
    128: ("c128_page_indices", "c128_topk_lengths_clamp1"),
}
"""The V4 metadata's index list and lengths, by compress ratio. Every layer reads those of 0."""
V4_SOURCE_DIGESTS = {
    "4aacbf4d59b08ac9": "0.5.17",
    "06cefd912b8ec044": "0.5.18",
    "f49f41be37b02fbe": "0.5.19",
    "e37cc418a1339552": "0.5.20",
    "cacec8699ab05dcd": "0.5.21",
    "8ecc80610078edc8": "0.5.22",
    "4e469f74d7596cae": "0.5.23",
    "6a66d9f75805e4f8": "1.0.1",
}
"""The release whose V4 model, indexer and compressor have each `source_digest`.

The fused block relies on what those files do between its seams, which no signature shows. Before
adding a release, read how they have changed.
"""
DSA_HOOK_PARAMETERS = {"q_nope", "q_rope", "kv_cache", "page_table", "cache_seqlens", "sm_scale"}


# The server's arguments


def resolves_in_place(args: Any) -> bool:
    """Return whether resolving the arguments writes to their fields, as it does up to 0.5.19.

    From 0.5.20, a platform's hook gets a view that records writes and leaves the fields as given.
    """
    return is_dataclass(args)


def has_resolve_once(arguments_class: type) -> bool:
    """Return whether each process calls `ServerArgs.resolve_once`, as it does from 0.5.19."""
    return hasattr(arguments_class, "resolve_once")


def may_switch_role(args: Any) -> bool:
    """Return whether a server may switch between prefill and decode, an option from 0.5.21."""
    return getattr(args, "enable_pd_role_switch", False)


def multiplexes(args: Any) -> bool:
    """Return whether prefill and decode each get some of the SMs, an option in 0.5.17."""
    return getattr(args, "enable_pdmux", False)


def uses_megakernel(args: Any) -> bool:
    """Return whether the NVIDIA megakernel is on, an option from 0.5.23."""
    return getattr(args, "enable_nvidia_megakernel", False)


def insists_on_tilelang_indexer() -> bool:
    """Return whether V4 on sm120 uses TileLang's indexer whatever is set, as it does in 0.5.17."""
    return installed_release("sglang") == "0.5.17"


# Any backend


def backend_names(runner: Any) -> tuple[str, str]:
    """Return the names of the prefill and decode backends, which the runner holds from 0.5.18."""
    if getattr(runner, "decode_attention_backend_str", None):
        return runner.prefill_attention_backend_str, runner.decode_attention_backend_str
    prefill, decode = runner.server_args.get_attention_backends()
    return prefill, decode


def require_no_options(options: dict[str, Any]) -> None:
    """Raise `Unsupported` if a call sets a keyword that we do not know. Any release may add one."""
    if unknown := [name for name, v in options.items() if v is not None and v is not False]:
        raise Unsupported(f"it asks for {', '.join(unknown)}")


def has_window_anchor(layer: Any) -> bool:
    """Return whether a layer's window is anchored at the start, as it can be from 1.0."""
    return bool(getattr(layer, "window_anchor_at_start", False))


# V4


def v4_hook_method(backend_class: type) -> str:
    """Return the name of the V4 backend's method that we override.

    From 0.5.21, `forward` commits the request window after calling `_forward_attention`.
    """
    return "_forward_attention" if hasattr(backend_class, "_forward_attention") else "forward"


def require_v4_hooks(stock: Any, metadata_class: type, ratios: Iterable[int]) -> None:
    """Raise `Unsupported` unless this release's V4 backend has all that we use for `ratios`."""
    method = v4_hook_method(type(stock))
    parameters = tuple(inspect.signature(getattr(stock, method).__func__).parameters)
    if parameters[: len(V4_HOOK_PARAMETERS)] != V4_HOOK_PARAMETERS:
        raise Unsupported(f"this SGLang's V4 `{method}` takes other arguments: {parameters}")
    wanted = {
        stock: ("store_cache", "softmax_scale"),
        stock.token_to_kv_pool: ("get_swa_key_buffer_radix", "get_extra_key_buffer"),
    }
    missing = [
        name for owner, names in wanted.items() for name in names if not hasattr(owner, name)
    ]
    fields = {*metadata_class.__annotations__, *dir(metadata_class)}
    lists = (name for ratio in {0, *ratios} for name in V4_LIST_FIELDS[ratio])
    missing += [name for name in lists if name not in fields]
    if missing:
        raise Unsupported(f"this SGLang's V4 backend lacks {', '.join(missing)}")


def layer_ratios(pool: Any) -> dict[int, int]:
    """Return the compress ratio of each layer on this pipeline stage, by layer id."""
    return {i: item.compress_ratio for i, item in enumerate(pool.layer_mapping) if item is not None}


def window_page_size(pool: Any) -> int:
    """Return the tokens in a page of the sliding-window cache. The pool says so from 0.5.22."""
    if hasattr(pool, "get_swa_key_page_size"):
        return int(pool.get_swa_key_page_size())
    # The pool's own `swa_page_size` is the allocator's page, which may hold several.
    return int(pool.swa_kv_pool.page_size)


def cache_layouts(pool: Any) -> set[str]:
    """Return the names of the pool's page layouts. `v4` is the packed FP8 page that we read."""
    if getattr(pool, "_unified_kv", False):
        return {"unified"}
    if getattr(pool, "uniform_fp8", False):  # This layout exists from 0.5.20.
        return {"uniform FP8"}
    if not hasattr(pool, "get_swa_key_layout"):
        return {"v4"}  # Releases before 0.5.21 have no other.
    extras = (pool.get_extra_key_layout(i) for i, ratio in layer_ratios(pool).items() if ratio)
    return {layout.value for layout in (pool.get_swa_key_layout(), *extras)}


# V4's fused block


def mhc_ops_getter(model_module: ModuleType) -> str:
    """Return the name of the getter of the hyper-connection's kernels, which 0.5.22 changed."""
    return "get_mhc_ops" if hasattr(model_module, "get_mhc_ops") else "_get_mhc_ops"


def leaves_post_and_pre_apart() -> bool:
    """Return whether a post is by default not joined to the next pre, as in 0.5.17.

    That release reads its switch at each step, so we can turn it on for ours. In a later one it is
    off only if the operator asked.
    """
    return installed_release("sglang") == "0.5.17"


def is_plain_v4(layer: Any) -> bool:
    """Return whether a decoder layer lacks the options that 0.5.21 added for V4.1."""
    lagging = getattr(layer, "hc_pre_from_prev_sublayer", False)
    return getattr(layer.self_attn, "q_head_norm", True) and not lagging


# DSA


def require_dsa_hooks(stock: Any) -> None:
    """Raise `Unsupported` unless this release passes `_forward_fa3` every argument that we read."""
    if missing := DSA_HOOK_PARAMETERS - inspect.signature(stock._forward_fa3).parameters.keys():
        raise Unsupported(f"this SGLang's `_forward_fa3` lacks {', '.join(sorted(missing))}")


def has_pooled_indexer(stock: Any) -> bool:
    """Return whether the DSA backend's indexer pools its keys, which it can from 0.5.20."""
    return getattr(stock, "dsa_index_kpool", 1) > 1


def has_fp4_index_keys(stock: Any) -> bool:
    """Return whether the DSA backend's indexer has FP4 keys, which it can from 1.0."""
    return getattr(stock, "dsa_fp4_index_k", False)


def has_ue8m0_scales(stock: Any) -> bool:
    """Return whether the DSA backend's cache has UE8M0 scales, which it can from 1.0."""
    return getattr(stock, "kv_scale_ue8m0", False)
