"""vLLM's entry point. It makes `--attention-backend wavefill` mean "stock, with our decode".

vLLM has no fallback for a backend that is named, skips its per-model defaults for one, and ignores
it on V4. So the name is taken off the arguments before they are resolved, and our subclass of the
GPU worker is named instead. That installs our decode once the stock model is loaded.

Every vLLM process loads this module, flag or no flag, so it imports the rest late.
"""

import os
import sys
from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any

from sglang_wavefill.engines.common.args import NAME
from sglang_wavefill.engines.common.hooks import missing_hook
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import logger

from .compat import SHARED_NAME, may_use_rust_front_end, takes_new_backend_names
from .support import LAUNCHER_STATUS, WORKER, require_served_mode, require_served_sharding

ALIAS = f"{__package__}.alias.WavefillAlias"
CORE_MODULE = "vllm.v1.engine.core"
RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def register() -> None:
    """Add our backend's names and hook the arguments. vLLM calls this as it loads plugins."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, ALIAS)
    takes_new_names = takes_new_backend_names(AttentionBackendEnum)
    if takes_new_names and NAME.upper() not in AttentionBackendEnum.__members__:
        register_backend(NAME.upper(), ALIAS)
    # Without this hook the flag reaches the alias, which refuses it.
    resolve = getattr(EngineArgs, "create_engine_config", None)
    if resolve and not hasattr(resolve, "takes_wavefill"):
        EngineArgs.create_engine_config = _taking_flag(resolve)
    if LAUNCHER_STATUS in os.environ and CORE_MODULE in sys.modules:
        from .probe import answer_probes

        answer_probes()


def log_as_vllm_does() -> None:
    """Send our log lines through vLLM's logger, the only one to which it gives handlers."""
    logger.parent = logger.manager.getLogger("vllm")


def _taking_flag(resolve: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `EngineArgs.create_engine_config` to resolve the arguments without our name."""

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
    """Return whether `backend`, a string, a member of vLLM's enum or None, selects wavefill."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    name = str(getattr(backend, "name", backend)).strip().lower()
    return name == NAME or (name == SHARED_NAME and AttentionBackendEnum.CUSTOM.get_path() == ALIAS)


def _with_our_worker(config: Any) -> Any:
    """Name our worker in a resolved config if its mode is served, and publish the status."""
    from vllm import envs

    from sglang_wavefill.engines.common.fallback import fall_back
    from sglang_wavefill.settings import PREFIX, load_settings

    from .probe import share_with_cores
    from .publish import publish_status

    log_as_vllm_does()
    settings = load_settings()  # A bad one stops start-up here, before any weights load.
    parallel = config.parallel_config
    try:
        require_served_mode(
            worker_class=parallel.worker_cls, batch_invariant=envs.VLLM_BATCH_INVARIANT,
            prefill_ranks=parallel.prefill_context_parallel_size,
            microbatches=parallel.use_ubatching,
        )  # fmt: skip
        text = config.model_config.hf_text_config
        sparse = text.model_type.startswith("deepseek_v4") or bool(getattr(text, "index_topk", 0))
        require_served_sharding(
            parallel.decode_context_parallel_size, sparse=sparse,
            mla=config.model_config.use_mla, speculates=bool(config.speculative_config),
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
    if may_use_rust_front_end(envs):
        share_with_cores(parallel)
    publish_status(ask_workers=parallel.worker_cls == WORKER)
    return config
