"""Where an A/B's servers come from. `process` and `unit` are the hosts that restart one."""

import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from ...errors import Failed
from .arms import Arm


class Urls(NamedTuple):
    load: str
    status: str
    """Of the server that decodes, where the load goes to a router."""


class Host(Protocol):
    restarts: bool
    advice: str
    """For when a server turns out not to be the arm that it should be."""

    def serving(self, arm: Arm, round_: int) -> AbstractContextManager[Urls]:
        """The server has been started, but need not be ready."""

    def death(self) -> str | None:
        """How the current server ended, if it has."""


class RunningServers:
    restarts = False
    advice = "The baseline's URL comes first. For two servers that are alike, give --control"

    def __init__(self, urls: Mapping[str, Urls]) -> None:
        self._urls = urls

    @contextmanager
    def serving(self, arm: Arm, round_: int) -> Iterator[Urls]:
        yield self._urls[arm.name]

    def death(self) -> None:
        return None


def require_free_port(url: str, patience_s: float = 0) -> None:
    """Or the load would go to whatever is there, while our server failed to bind."""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    deadline = time.monotonic() + patience_s
    while True:
        try:
            socket.create_connection((parts.hostname, port), timeout=2).close()
        except OSError:
            return
        if time.monotonic() >= deadline:
            break
        time.sleep(0.5)
    raise Failed(
        f"port {port} on {parts.hostname} is busy. Stop what listens there, or use another port. "
        "If it is a router, give the decode server's --status-url"
    )
