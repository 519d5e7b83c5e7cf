"""The SGLang methods that we hook through its registry, and how to add a hook after start-up."""

from collections.abc import Callable
from functools import cache
from typing import Literal

CHECK_ARGUMENTS = "sglang.srt.server_args.ServerArgs.check_server_args"
RESOLVE_ARGUMENTS = "sglang.srt.server_args.ServerArgs.resolve_once"
BUILD_BACKENDS = "sglang.srt.model_executor.model_runner.ModelRunner.init_attention_backends"
FORWARD = "sglang.srt.model_executor.model_runner.ModelRunner.forward"
GRAPH_MODULE = "sglang.srt.model_executor.runner.decode_cuda_graph_runner"
CAPTURE = f"{GRAPH_MODULE}.DecodeCudaGraphRunner.capture_one_shape"
GET_STATE = "sglang.srt.managers.scheduler.Scheduler.get_internal_state"
SWITCH_ROLE = "sglang.srt.managers.scheduler.Scheduler.handle_pd_role_switch"
RAY_MODULE = "sglang.srt.ray.engine"
RAY_LAUNCH = f"{RAY_MODULE}.RayEngine._launch_scheduler_processes"


@cache
def hook_once(
    target: str, hook: Callable[..., object], when: Literal["BEFORE", "AFTER", "AROUND"]
) -> None:
    """Register a hook and apply it now, since SGLang applies hooks only as it loads plugins."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(target, hook, HookType[when])
    HookRegistry.apply_hooks()
