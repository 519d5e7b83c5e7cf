"""Every difference between the vLLM releases that we support, and the checks of an untested one.

`wavefill check` asks here too, so nothing of vLLM is imported: callers pass in its objects.
"""

import inspect
import sys
from typing import Any

from sglang_wavefill.engines.common.args import installed_release
from sglang_wavefill.errors import Unsupported

SHARED_NAME = "custom"
"""The one name that 0.26 has for outside backends. It is ours if no other plugin wants it."""
V4_HOOK_PARAMETERS = ("q", "kv_cache", "swa_metadata", "attn_metadata", "swa_only", "output")
V4_SOURCE_DIGESTS = {
    "5830d8b26d718ef3": "0.26.0",
    "a494886ffefdd965": "0.35.0",
    "348f684c765f174d": "0.36.0",
}
"""The digests of V4's model and attention, on whose order of calls the fused block relies."""
INPUT_PROJECTION_METHODS = ("attn_gemm_parallel_execute", "_run_parallel_input_projections")


def takes_new_backend_names(backend_enum: Any) -> bool:
    """Return whether a plugin can add a name to `AttentionBackendEnum`, as it can from 0.35."""
    return hasattr(backend_enum, "register")


def may_use_rust_front_end(envs: Any) -> bool:
    """Return whether the Rust front end may serve. From 0.36 its setting is None for `auto`."""
    return envs.VLLM_USE_RUST_FRONTEND is not False


def text_only_mode_is_causal() -> bool:
    """Return whether `--language-model-only` drops a prefix-LM mask, as it does after 0.26."""
    return installed_release("vllm") != "0.26.0"


def has_narrow_lse(backend: Any) -> bool:
    """Return whether a backend's log-sum-exp is in the model's dtype, as 0.26's Triton MLA's is."""
    return backend.get_name() == "TRITON_MLA" and installed_release("vllm") == "0.26.0"


def triton_mla_decodes_drafts() -> bool:
    """Return whether `TRITON_MLA` counts a verify as decode, as it does after 0.26."""
    return installed_release("vllm") != "0.26.0"


def has_v41() -> bool:
    """Return whether vLLM can load DeepSeek-V4.1, as it can after 0.26."""
    return installed_release("vllm") != "0.26.0"


def max_decode_requests(compilation: Any) -> int:
    """Return the most requests in a graph of a decode step. 0.26 limits only the tokens.

    Later releases may give prefill, or a draft model, far larger graphs.
    """
    most = getattr(compilation, "max_decode_cudagraph_capture_requests", None)
    return sys.maxsize if most is None else int(most)


def sliding_window(layer: Any) -> int:
    """Return an attention layer's window in tokens, or 0. MLA layers have the field from 0.35."""
    return getattr(layer, "sliding_window", None) or 0


def require_v4_hook(layer: Any) -> None:
    """Raise `Unsupported` unless this release's V4 `_forward_decode` has the signature of ours."""
    parameters = tuple(inspect.signature(layer._forward_decode).parameters)
    if parameters != V4_HOOK_PARAMETERS:
        raise Unsupported(f"this vLLM's V4 `_forward_decode` takes other arguments: {parameters}")


def input_projections_method(attention: Any) -> str:
    """Return the name of the method that projects a V4 layer's input, which 0.35 changed."""
    return next(name for name in INPUT_PROJECTION_METHODS if hasattr(attention, name))


def post_and_pre_functions(model_module: Any) -> list[str]:
    """Return the names of the hyper-connection's functions. From 0.35, one may work in place."""
    return [name for name in vars(model_module) if name.startswith("mhc_fused_post_pre_tilelang")]


def shards_its_rows(layer: Any) -> bool:
    """Return whether a V4 layer has only its rank's share of the rows, as it can from 0.35."""
    return getattr(layer, "use_sequence_parallel", False)


def ratio_of(layer: Any) -> int:
    """Return a V4 layer's compress ratio, with 0 for a window-only one, which vLLM counts as 1."""
    return int(layer.compress_ratio) if layer.compress_ratio > 1 else 0


def layer_ratios(config: Any) -> list[int]:
    """Return the compress ratio of each of V4's layers. From 0.35 its config names their types."""
    if hasattr(config, "compress_ratios"):
        return list(config.compress_ratios)
    return [config.compress_rates.get(kind, 0) for kind in config.layer_types]
