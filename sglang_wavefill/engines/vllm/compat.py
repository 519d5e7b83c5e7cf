"""Every difference between the vLLM releases that we support, and the checks of an untested one.

`wavefill check` asks here too, so nothing of vLLM is imported: callers pass in its objects.
"""

import inspect
from typing import Any

from sglang_wavefill.engines.common.args import installed_release
from sglang_wavefill.errors import Unsupported

SHARED_NAME = "custom"
"""The one name that 0.26 has for outside backends. It is ours if no other plugin wants it."""
V4_HOOK_PARAMETERS = ("q", "kv_cache", "swa_metadata", "attn_metadata", "swa_only", "output")


def takes_new_backend_names(backend_enum: Any) -> bool:
    """Return whether a plugin can add a name to `AttentionBackendEnum`, as it can from 0.35."""
    return hasattr(backend_enum, "register")


def may_use_rust_front_end(envs: Any) -> bool:
    """Return whether the Rust front end may serve. From 0.36 its setting is None for `auto`."""
    return envs.VLLM_USE_RUST_FRONTEND is not False


def text_only_mode_is_causal() -> bool:
    """Return whether `--language-model-only` drops a prefix-LM mask, as it does after 0.26."""
    return installed_release("vllm") != "0.26.0"


def sliding_window(layer: Any) -> int:
    """Return an attention layer's window in tokens, or 0. MLA layers have the field from 0.35."""
    return getattr(layer, "sliding_window", None) or 0


def require_v4_hook(layer: Any) -> None:
    """Raise `Unsupported` unless this release's V4 `_forward_decode` has the signature of ours."""
    parameters = tuple(inspect.signature(layer._forward_decode).parameters)
    if parameters != V4_HOOK_PARAMETERS:
        raise Unsupported(f"this vLLM's V4 `_forward_decode` takes other arguments: {parameters}")
