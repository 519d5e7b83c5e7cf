"""Provides each arm's server, from ones that already run or from the operator's serve command."""

import os
import re
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from select import select
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from sglang_wavefill.engines.common.args import FLAGS_VARIABLE, SwitchedCommand
from sglang_wavefill.errors import BadInput, Failed

from .arms import Arm
from .logs import cause_in, create_private
from .processes import KILL_S, reaping_descendants, supervise, watchdog


class Urls(NamedTuple):
    """Where requests go, and where the status comes from."""

    load: str
    status: str
    """The server that decodes. It differs from `load` only where that is a router."""


class Host(Protocol):
    """A source of servers, one arm at a time."""

    restarts: bool
    """Whether each run gets a newly started server."""
    advice: str
    """What to tell the operator when a server turns out not to be the arm that it should be."""

    def serving(self, arm: Arm, round_: int) -> AbstractContextManager[Urls]:
        """Provide the arm's server for one run. It has been started, but need not be ready."""

    def exit_reason(self) -> str | None:
        """Return how the current server ended, or `None` if it has not."""


class RunningServers:
    """A `Host` of servers that the operator has started, one for each arm."""

    restarts = False
    advice = "The baseline's URL comes first. For two servers that are alike, give --control"

    def __init__(self, urls: Mapping[str, Urls]) -> None:
        self._urls = urls

    @contextmanager
    def serving(self, arm: Arm, round_: int) -> Iterator[Urls]:
        yield self._urls[arm.name]

    def exit_reason(self) -> None:
        return None


def require_free_port(url: str, wait_s: float = 0) -> None:
    """Raise `Failed` if something still listens at `url` after `wait_s` seconds.

    Otherwise the load would go to whatever is there, while our server failed to bind.
    """
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    deadline = time.monotonic() + wait_s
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


class CommandHost:
    """A `Host` that runs the operator's serve command again for each run."""

    restarts, _has_served = True, False
    _status: int | None
    advice = (
        f'A script must pass "$@" or ${FLAGS_VARIABLE} to the server, and must not set the flag '
        "or the arm's variables itself"
    )

    def __init__(self, commands: Mapping[str, SwitchedCommand], urls: Urls, logs: Path) -> None:
        """Take each arm's command, by the arm's name, and the folder for the servers' logs."""
        self._commands, self._urls, self._logs = commands, urls, logs

    @contextmanager
    def serving(self, arm: Arm, round_: int) -> Iterator[Urls]:
        # A container may outlive the client that started it, by the time that it takes to stop.
        require_free_port(self._urls.status, wait_s=KILL_S if self._has_served else 0)
        self._has_served = True
        name = re.sub(r"[^\w=.-]+", "-", arm.name)[:100]
        self._log = create_private(self._logs / f"round-{round_}-{name}.log")
        words, flags = self._commands[arm.name]
        environment = os.environ | arm.environment | {FLAGS_VARIABLE: " ".join(flags)}
        task = partial(supervise, [*words, *flags], environment)
        # We reap too, in case it is the supervisor that is killed.
        with reaping_descendants(), self._log.open("wb") as log, watchdog(task, log) as supervisor:
            self._supervisor, self._status = supervisor, None
            if errno := self._next_report(timeout=None):
                program = words[0].partition("=")[0]
                raise BadInput(f"cannot run {program}: {os.strerror(errno)}")
            yield self._urls

    def exit_reason(self) -> str | None:
        if self._status is None:
            self._status = self._next_report(timeout=0)
        if (status := self._status) is None:
            return None
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        if cause := cause_in(self._log):
            how += f" ({cause})"
        elif status == 0:  # vLLM also exits with 0 when its engine dies.
            how += " (a script must keep it in the foreground)"
        return f"the server {how}; its log is {self._log}"

    def _next_report(self, timeout: float | None) -> int | None:
        """Return the next number from `supervise`, or `None` after `timeout` seconds."""
        reports = self._supervisor.stdout
        if not (reports and select([reports], [], [], timeout)[0]):
            return None
        return int(reports.readline() or self._supervisor.wait())
