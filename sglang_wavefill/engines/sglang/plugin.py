"""SGLang's entry points, which hook its arguments and its attention backend factories.

They make `--attention-backend wavefill` mean "the stock choice, with our decode". `flag` swaps our
name for a mark on the arguments, and `select` builds our backend where it finds the mark.

Every SGLang process loads this module, flag or no flag, so it imports the rest late.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang_wavefill.engines.common.args import NAME
from sglang_wavefill.engines.common.hooks import missing_hook
from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.log import warn_once

from .compat import has_resolve_once
from .flag import MARK, is_flagged, is_marked, mark_if_flagged, take_flag
from .hooks import (
    BUILD_BACKENDS,
    CHECK_ARGUMENTS,
    RAY_LAUNCH,
    RAY_MODULE,
    RESOLVE_ARGUMENTS,
    hook_once,
)
from .support import ON_RAY

_obstacle: str | None = None
"""Why the backend factories could not be wrapped."""


def register() -> None:
    """Add our backend's name and install our hooks. SGLang calls this as it loads plugins."""
    from sglang.srt.platforms import current_platform
    from sglang.srt.server_args import ServerArgs, add_attention_backend_choices

    global _obstacle
    add_attention_backend_choices([NAME])
    try:
        _wrap_factories()
    except (ImportError, AttributeError) as error:
        _obstacle = missing_hook("SGLang", error)
    try:
        _hook_defaults(type(current_platform))
        _hook_arguments(ServerArgs)
    except (ImportError, AttributeError) as error:
        _give_up(missing_hook("SGLang", error))


def watch_arguments() -> None:
    """Hook the arguments early. SGLang calls this as it looks for hardware platforms.

    A program may resolve its `ServerArgs` before SGLang loads general plugins. On V4 that would
    erase our name, and only a platform's entry point runs soon enough to see it. Returning None
    says that we are no platform.
    """
    from sglang.srt.platforms.interface import SRTPlatform

    _hook_defaults(SRTPlatform)


def _wrap_factories() -> None:
    """Wrap every backend factory, so that a model which we do not serve is reported too."""
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    for name, factory in ATTENTION_BACKENDS.items():
        ATTENTION_BACKENDS[name] = partial(_build_backend, name, factory)


def _build_backend(name: str, stock_factory: Callable[[Any], Any], runner: Any) -> Any:
    stock = stock_factory(runner)
    if not is_marked(runner.server_args):
        return stock
    started = time.monotonic()
    from .select import choose_backend

    return choose_backend(name, stock, runner, started)


def _hook_defaults(platform_class: Any) -> None:
    """Take our flag in the platform's hook, which runs just before the model's defaults apply."""
    stock = platform_class.apply_server_args_defaults
    if hasattr(stock, MARK):
        return

    def apply_defaults(platform: Any, args: Any) -> None:
        if is_flagged(args):
            from sglang.srt.plugins import load_plugins

            load_plugins()
            take_flag(args, _obstacle)
        stock(platform, args)

    setattr(apply_defaults, MARK, True)
    platform_class.apply_server_args_defaults = apply_defaults


def _hook_arguments(arguments_class: type) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(CHECK_ARGUMENTS, _watch_for_ray, HookType.BEFORE)
    if has_resolve_once(arguments_class):
        HookRegistry.register(RESOLVE_ARGUMENTS, _mark_resolved, HookType.AFTER)


def _mark_resolved(_result: None, args: Any) -> None:
    """Mark the arguments after `resolve_once`, which runs even on ones that arrive resolved."""
    mark_if_flagged(args)
    if is_marked(args):
        hook_once(BUILD_BACKENDS, _report_no_backend, "AFTER")


def _report_no_backend(_result: None, runner: Any) -> None:
    if is_marked(runner.server_args):
        from .select import report_if_no_backend

        report_if_no_backend(runner)


def _watch_for_ray(*_: object) -> None:
    """Hook a `RayEngine`'s launch, just before it. The arguments need not say `--use-ray`."""
    if RAY_MODULE in sys.modules:
        hook_once(RAY_LAUNCH, _report_ray, "BEFORE")


def _report_ray(_engine_class: type, args: Any, *_: object, **__: object) -> None:
    if is_marked(args):
        from sglang_wavefill.engines.common.fallback import fall_back
        from sglang_wavefill.settings import load_settings

        fall_back(ON_RAY, load_settings())


def _give_up(reason: str) -> None:
    """Report that the arguments cannot be hooked, as a fallback if wavefill was asked for.

    Without those hooks, only the command line shows whether it was.
    """
    from sglang_wavefill.engines.common.fallback import fall_back
    from sglang_wavefill.settings import load_settings

    if not any(word.rpartition("=")[2] == NAME for word in sys.argv[1:]):
        warn_once(f"unavailable: {reason}")
        return
    try:
        fall_back(reason, load_settings())
    except (BadInput, Unsupported) as error:
        raise SystemExit(str(error)) from None  # SGLang swallows any Exception from a plugin.
