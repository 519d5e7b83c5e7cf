"""What differs between SGLang releases in the model runner, a backend's calls and late hooks."""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal

from sglang_wavefill.errors import Unsupported


def backend_names(runner: Any) -> tuple[str, str]:
    """Of the backend that prefills, and of the one that decodes."""
    if getattr(runner, "decode_attention_backend_str", None):
        return runner.prefill_attention_backend_str, runner.decode_attention_backend_str
    prefill, decode = runner.server_args.get_attention_backends()  # 0.5.17
    return prefill, decode


def require_no_options(options: dict[str, Any]) -> None:
    if unknown := [name for name, v in options.items() if v is not None and v is not False]:
        raise Unsupported(f"it asks for {', '.join(unknown)}")


@cache
def hook_once(target: str, hook: Callable[..., object], when: Literal["BEFORE", "AFTER"]) -> None:
    """SGLang applies hooks as it loads plugins, so a later one must be applied by us."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(target, hook, HookType[when])
    HookRegistry.apply_hooks()
