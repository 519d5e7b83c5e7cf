"""Makes `--attention-backend wavefill` an alias for "the stock choice, with our decode".

vLLM has no fallback for a backend that is named, skips its per-model defaults for one, and ignores
it on V4. So the name is taken off the arguments before they are resolved, and our subclass of the
GPU worker is named instead. It takes over decode once the stock model is loaded.

Every vLLM process loads this module, flag or no flag, so it imports the rest late.
"""

import os
import sys
from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any

from sglang_wavefill.engines.common.hooks import missing_hook
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import logger

from .support import LAUNCHER_STATUS, NAME, SHARED_NAME, WORKER, require_served_mode


def log_as_vllm_does() -> None:
    """vLLM gives handlers only to its own logger."""
    logger.parent = logger.manager.getLogger("vllm")


ALIAS = f"{__package__}.alias.WavefillAlias"
CORE = "vllm.v1.engine.core"
RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def register() -> None:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, ALIAS)
    takes_new_names = hasattr(AttentionBackendEnum, "register")
    if takes_new_names and NAME.upper() not in AttentionBackendEnum.__members__:
        register_backend(NAME.upper(), ALIAS)
    # Without this hook the flag reaches the alias, which refuses it.
    resolve = getattr(EngineArgs, "create_engine_config", None)
    if resolve and not hasattr(resolve, "takes_wavefill"):
        EngineArgs.create_engine_config = _taking_flag(resolve)
    if LAUNCHER_STATUS in os.environ and CORE in sys.modules:
        from .probe import answer_probes

        answer_probes()


def _taking_flag(resolve: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(resolve)
    def create_engine_config(args: Any, *rest: Any, **options: Any) -> Any:
        named, attention = args.attention_backend, args.attention_config
        # vLLM itself refuses two names.
        if (named and attention.backend) or not _is_ours(named or attention.backend):
            return resolve(args, *rest, **options)
        if attention.backend:  # Further API servers unpickle it before our member is in their enum.
            attention.backend = NAME
        args.attention_backend, args.attention_config = None, copy(attention)
        args.attention_config.backend = None
        try:
            return _with_our_worker(resolve(args, *rest, **options))
        finally:
            args.attention_backend, args.attention_config = named, attention

    create_engine_config.takes_wavefill = True  # type: ignore[attr-defined]
    return create_engine_config


def _is_ours(backend: Any) -> bool:
    """It is a word or a member of vLLM's enum, or None."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    name = str(getattr(backend, "name", backend)).strip().lower()
    return name == NAME or (name == SHARED_NAME and AttentionBackendEnum.CUSTOM.get_path() == ALIAS)


def _with_our_worker(config: Any) -> Any:
    from vllm import envs

    from sglang_wavefill.engines.common.fallback import fall_back
    from sglang_wavefill.settings import PREFIX, load_settings

    from .probe import tell_cores
    from .publish import publish_status

    log_as_vllm_does()
    settings = load_settings()  # A bad one stops start-up here, before any weights load.
    parallel = config.parallel_config
    try:
        sharers = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        require_served_mode(
            worker_class=parallel.worker_cls, batch_invariant=envs.VLLM_BATCH_INVARIANT,
            context_parallel=sharers > 1, microbatches=parallel.use_ubatching,
        )  # fmt: skip
    except Unsupported as error:
        fall_back(str(error), settings)
    except AttributeError as error:
        fall_back(missing_hook("vLLM", error), settings)
    else:
        parallel.worker_cls = WORKER
    # Ray's workers get only the variables that vLLM is told of.
    prefixes = {*os.environ.get(RAY_PREFIXES, "").split(","), PREFIX, LAUNCHER_STATUS}
    os.environ[RAY_PREFIXES] = ",".join(sorted(prefixes - {""}))
    if envs.VLLM_USE_RUST_FRONTEND is not False:  # From 0.36 it may be None, for `auto`.
        tell_cores(parallel)
    publish_status(ask_workers=parallel.worker_cls == WORKER)
    return config
