"""Hooks that are added only once a server is known to need them."""

from collections.abc import Callable
from functools import cache
from typing import Literal


@cache
def hook_once(target: str, hook: Callable[..., object], when: Literal["BEFORE", "AFTER"]) -> None:
    """SGLang applies hooks as it loads plugins, so a later one must be applied by us."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(target, hook, HookType[when])
    HookRegistry.apply_hooks()
