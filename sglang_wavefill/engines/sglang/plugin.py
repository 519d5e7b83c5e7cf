"""Makes `--attention-backend wavefill` an alias for "the stock choice, with our decode".

SGLang replaces a backend name that it does not know on V4, and skips its per-model defaults on
other models. So the name is taken off the arguments before those steps, and a mark is left in its
place. The mark travels to the scheduler processes, where the backend factories read it.

Every SGLang process loads this module, flag or no flag, so it imports the rest late.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from sglang_wavefill.engines.common.hooks import missing_hook
from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.log import warn_once

from .compat import hook_once
from .support import NAME, ON_RAY, flag_obstacle, flagged_fields

MARK = "_wavefill"
# Up to 0.5.19 resolution writes to the fields, so a copy such as `Engine(**asdict(args))` would
# have neither our name nor the mark. Those releases never read this field, so it keeps the name.
SPARE_FIELD = "file_storage_path"


def is_marked(args: Any) -> bool:
    return getattr(args, MARK, False)


def is_flagged(args: Any) -> bool:
    return bool(flagged_fields(args)) or getattr(args, SPARE_FIELD, None) == NAME


def take_flag(args: Any, obstacle: str | None) -> None:
    """From 0.5.20, `args` is a view that records our writes and leaves the fields as given."""
    from sglang_wavefill.engines.common.fallback import fall_back
    from sglang_wavefill.settings import load_settings

    settings = load_settings()  # A bad one stops start-up here, before any weights load.
    for field in flagged_fields(args):
        setattr(args, field, None)
    if obstacle := flag_obstacle(args) or obstacle:
        fall_back(obstacle, settings)
    elif is_dataclass(args):
        setattr(args, MARK, True)
        setattr(args, SPARE_FIELD, NAME)


def mark_if_flagged(args: Any) -> None:
    """For resolved arguments whose fields still have our name."""
    if flagged_fields(args) and not flag_obstacle(args):
        setattr(args, MARK, True)


RAY_MODULE = "sglang.srt.ray.engine"
RAY_LAUNCH = f"{RAY_MODULE}.RayEngine._launch_scheduler_processes"
BUILD_BACKENDS = "sglang.srt.model_executor.model_runner.ModelRunner.init_attention_backends"


def watch_for_ray(*_: object) -> None:
    """Called just before a launch. A `RayEngine` needs no `--use-ray`, so arguments cannot tell."""
    if RAY_MODULE in sys.modules:
        hook_once(RAY_LAUNCH, _report_ray, "BEFORE")


def watch_for_no_backend() -> None:
    hook_once(BUILD_BACKENDS, _report_no_backend, "AFTER")


def _report_ray(_engine_class: type, args: Any, *_: object, **__: object) -> None:
    if is_marked(args):
        from sglang_wavefill.engines.common.fallback import fall_back
        from sglang_wavefill.settings import load_settings

        fall_back(ON_RAY, load_settings())


def _report_no_backend(_result: None, runner: Any) -> None:
    if is_marked(runner.server_args):
        from .select import require_a_choice

        require_a_choice(runner)


ARGUMENTS = "sglang.srt.server_args.ServerArgs"

_obstacle: str | None = None
"""Why the backend factories could not be wrapped."""


def watch_arguments() -> None:
    """SGLang calls this as it looks for hardware platforms. Returning None says that we are none.

    A program may resolve its `ServerArgs` before SGLang loads general plugins. On V4 that would
    erase our name, and only a platform's entry point runs soon enough to see it.
    """
    from sglang.srt.platforms.interface import SRTPlatform

    _hook_defaults(SRTPlatform)


def register() -> None:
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


def _wrap_factories() -> None:
    """All of them, so that a model which we do not serve is reported too."""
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
    """SGLang lets its platform change the arguments just before it applies the model's defaults."""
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

    HookRegistry.register(f"{ARGUMENTS}.check_server_args", watch_for_ray, HookType.BEFORE)
    if hasattr(arguments_class, "resolve_once"):
        HookRegistry.register(f"{ARGUMENTS}.resolve_once", _mark, HookType.AFTER)


def _mark(_result: None, args: Any) -> None:
    """From 0.5.19 each process calls `resolve_once`, even on arguments that arrive resolved."""
    mark_if_flagged(args)
    if is_marked(args):
        watch_for_no_backend()


def _give_up(reason: str) -> None:
    """Without the argument hooks, only the command line shows whether wavefill was asked for."""
    from sglang_wavefill.engines.common.fallback import fall_back
    from sglang_wavefill.settings import load_settings

    if not any(word.rpartition("=")[2] == NAME for word in sys.argv[1:]):
        warn_once(f"unavailable: {reason}")
        return
    try:
        fall_back(reason, load_settings())
    except (BadInput, Unsupported) as error:
        raise SystemExit(str(error)) from None  # SGLang swallows any Exception from a plugin.
