"""Makes `--attention-backend wavefill` an alias for "the stock choice, with our decode".

SGLang replaces a backend name that it does not know on V4, and skips its per-model defaults on
other models. So the name is taken off the arguments before they are resolved, and a mark is left
in its place. The mark travels to the scheduler processes, where the backend factories read it.

Every SGLang process loads this module, flag or no flag, so it imports the rest late.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ...errors import BadInput, Unsupported
from ...log import warn_once
from .. import missing_hook
from .modes import NAME, flag_obstacle, flagged_fields

MARK = "_wavefill"


def register() -> None:
    from sglang.srt.server_args import add_attention_backend_choices

    add_attention_backend_choices([NAME])
    obstacle = None
    try:
        _wrap_factories()
    except (ImportError, AttributeError) as error:
        obstacle = missing_hook("SGLang", error)
    try:
        _hook_arguments(lambda args, *_, **__: _take_flag(args, obstacle))
    except (ImportError, AttributeError) as error:
        _give_up(missing_hook("SGLang", error))


def _wrap_factories() -> None:
    """All of them, so that a model which we do not serve is reported too."""
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    for name, factory in ATTENTION_BACKENDS.items():
        ATTENTION_BACKENDS[name] = partial(_build_backend, name, factory)


def _hook_arguments(hook: Callable[..., None]) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import ServerArgs

    # 0.5.17 resolves its arguments as they are constructed; later releases, on request.
    resolver = "resolve_once" if hasattr(ServerArgs, "resolve_once") else "__post_init__"
    getattr(ServerArgs, resolver)  # The registry would swallow a missing target.
    HookRegistry.register(f"sglang.srt.server_args.ServerArgs.{resolver}", hook, HookType.BEFORE)


def _take_flag(args: Any, obstacle: str | None) -> None:
    if not (fields := flagged_fields(args)):
        return
    from ...settings import load_settings
    from ..fallback import fall_back

    settings = load_settings()  # A bad one stops start-up here, before any weights load.
    for field in fields:
        setattr(args, field, None)
    if obstacle := flag_obstacle(args) or obstacle:
        fall_back(obstacle, settings)
    else:
        setattr(args, MARK, True)


def _build_backend(name: str, stock_factory: Callable[[Any], Any], runner: Any) -> Any:
    stock = stock_factory(runner)
    if not getattr(runner.server_args, MARK, False):
        return stock
    started = time.monotonic()
    from .selection import choose_backend

    return choose_backend(name, stock, runner, started)


def _give_up(reason: str) -> None:
    """Without the argument hook, only the command line shows whether wavefill was asked for."""
    from ...settings import load_settings
    from ..fallback import fall_back

    if not any(word.rpartition("=")[2] == NAME for word in sys.argv[1:]):
        warn_once(f"unavailable: {reason}")
        return
    try:
        fall_back(reason, load_settings())
    except (BadInput, Unsupported) as error:
        raise SystemExit(str(error)) from None  # SGLang swallows any Exception from a plugin.
