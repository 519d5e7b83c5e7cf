"""Publishes the ranks' statuses in vLLM's Python HTTP server: at a new route, and in `/metrics`."""

import asyncio
from functools import cache, partial
from importlib import import_module
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from sglang_wavefill.engines.common.status import never_fatal, publisher
from sglang_wavefill.status import RankStatus, ReplicaStatus, ServerStatus

from .metrics import RefreshMetrics
from .support import STATUS_PATH

ROUTERS = "vllm.entrypoints.serve", "register_vllm_serve_api_routers"


@cache
@never_fatal()
def publish_status(ask_workers: bool) -> None:
    """Arrange for the status route and gauges to be added when vLLM builds its application.

    That comes after it resolves its arguments. Without `ask_workers`, they give this process's own
    status.
    """
    module, name = import_module(ROUTERS[0]), ROUTERS[1]
    register_stock = getattr(module, name)

    async def ask(app: Any) -> list[ReplicaStatus]:
        if ask_workers:
            return await _ask_workers(app.state.engine_client.engine_core)
        return [ReplicaStatus(ranks=[publisher.status])]

    async def answer(request: Request) -> JSONResponse:
        replicas = await ask(request.app)
        return JSONResponse(ServerStatus(replicas=replicas).model_dump(mode="json"))

    def register(app: Any) -> None:
        register_stock(app)
        app.add_api_route(STATUS_PATH, answer, methods=["GET"], include_in_schema=False)
        app.add_middleware(RefreshMetrics, ask=partial(ask, app))

    setattr(module, name, register)


async def _ask_workers(client: Any) -> list[ReplicaStatus]:
    """Return every data-parallel replica's status. The public call would give only the first's."""
    asked = (
        client._call_utility_async("collective_rpc", "check_health", engine=engine)
        for engine in client.core_engines
    )
    return [read_replica(answers) for answers in await asyncio.gather(*asked)]


def read_replica(answers: list[str | None]) -> ReplicaStatus:
    """Return a replica's status, given its workers' answers to `check_health`."""
    return ReplicaStatus(ranks=[_read_rank(rank, answer) for rank, answer in enumerate(answers)])


def _read_rank(rank: int, answer: str | None) -> RankStatus:
    if answer is None:
        return RankStatus(rank=rank, detail="its node was started without wavefill")
    return RankStatus.model_validate_json(answer)
