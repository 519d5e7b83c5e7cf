"""Brings the workers' statuses into vLLM's `/metrics`, as that is scraped.

A worker's own gauges would not reach the HTTP server's registry. A stat logger gets nothing from
the workers either, and merely installing one takes the Rust front end from every server.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from sglang_wavefill.engines.common.metrics import Metrics
from sglang_wavefill.log import one_line, warn_once
from sglang_wavefill.status import COUNTS_REPORT_S, ReplicaStatus

# A worker answers between steps. A later answer shows in the next scrape.
PATIENCE_S = 0.5


class RefreshMetrics:
    """Middleware that updates our gauges before a scrape. Some routers scrape 20 times a second."""

    def __init__(self, app: ASGIApp, ask: Callable[[], Awaitable[list[ReplicaStatus]]]) -> None:
        self._app, self._ask, self._due = app, ask, 0.0
        self._metrics: Metrics | None = None
        self._refresh: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").rstrip("/").endswith("/metrics") and self._is_due():
            self._due = time.monotonic() + COUNTS_REPORT_S
            self._refresh = asyncio.create_task(self._update())
            await asyncio.wait([self._refresh], timeout=PATIENCE_S)
        await self._app(scope, receive, send)

    def _is_due(self) -> bool:
        return time.monotonic() >= self._due and (not self._refresh or self._refresh.done())

    async def _update(self) -> None:
        try:
            replicas = await self._ask()
            # Any of several API servers may be the one that asked last.
            self._metrics = self._metrics or Metrics("vllm:wavefill_", "livemostrecent", "replica")
            for index, replica in enumerate(replicas):
                for rank in replica.ranks:
                    self._metrics.update(rank, index)
        except Exception as error:  # vLLM raises plain ones, and its own gauges must still go out.
            warn_once(f"the gauges could not be updated: {one_line(error)}")
