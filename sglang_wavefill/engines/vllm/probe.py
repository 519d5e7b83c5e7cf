"""Publishes the status through vLLM's Rust front end, to which a plugin cannot add a route.

That front end passes a request's `vllm_xargs` to the engine core, and the core's `stop_reason` back
to the client. So a request may ask for the status, which comes as the reason that it stopped.
"""

import os
from functools import cache, wraps
from typing import Any

from vllm.v1.engine import FinishReason
from vllm.v1.engine.core import EngineCore

from sglang_wavefill.engines.common.status import never_fatal, publisher
from sglang_wavefill.status import EngineStatus, ReplicaStatus

from .publish import read_replica
from .support import LAUNCHER_STATUS, STATUS_ARGUMENT, WORKER


@never_fatal()
def share_with_cores(parallel: Any) -> None:
    """Pass the launcher's status to its engine cores, in an environment variable.

    Only the launcher knows which engines share a front end, or why it kept vLLM's worker.
    """
    engines = range(parallel.data_parallel_size)
    if parallel.local_engines_only:
        engines = engines[parallel.data_parallel_rank :][: parallel.data_parallel_size_local]
    status = EngineStatus(engines=[*engines], replica=ReplicaStatus(ranks=[publisher.status]))
    os.environ[LAUNCHER_STATUS] = status.model_dump_json()
    answer_probes()  # A forked core does not load plugins again.


@cache
def answer_probes() -> None:
    """Make this process's engine core answer the requests that ask for the status."""
    add_stock = EngineCore.add_request

    @wraps(add_stock)
    def add_request(core: Any, request: Any, *rest: Any, **options: Any) -> Any:
        if STATUS_ARGUMENT in (getattr(request.sampling_params, "extra_args", None) or ()):
            _answer(core, request)
        # It still runs, because data-parallel engines wait for the one that was given a request.
        return add_stock(core, request, *rest, **options)

    EngineCore.add_request = add_request


@never_fatal()
def _answer(core: Any, request: Any) -> None:
    status = EngineStatus.model_validate_json(os.environ[LAUNCHER_STATUS])
    if core.vllm_config.parallel_config.worker_cls == WORKER:
        status.replica = read_replica(core.collective_rpc("check_health"))
    request.stop_reason = status.model_dump_json()
    request.get_finished_reason = lambda: FinishReason.STOP  # Only a stop shows its reason.
