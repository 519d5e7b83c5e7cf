"""Reports the flagged servers that would never call our backend factories."""

import sys
from typing import Any

from .flag import is_marked
from .hooks import hook_once
from .modes import ON_RAY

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
        from ...settings import load_settings
        from ..fallback import fall_back

        fall_back(ON_RAY, load_settings())


def _report_no_backend(_result: None, runner: Any) -> None:
    if is_marked(runner.server_args):
        from .selection import require_a_choice

        require_a_choice(runner)
