"""Runs the operator's serve command, and leaves nothing of it behind."""

import ctypes
import os
import re
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from ...errors import BadInput, Failed
from ...serving.arguments import FLAGS_VARIABLE
from ...serving.command import Switched
from .arms import Arm
from .hosts import Urls, require_free_port

# The server is idle by then, and SGLang ends its own shutdown with SIGKILL.
GRACE_S, KILL_S = 5, 60
LOG_TAIL_BYTES, LOG_TAIL_LINES = 1 << 16, 8
EXCEPTION = re.compile(r"[\w.]*(Error|Exception|Unsupported|BadInput|BadSettings): ")
VLLM_LOG_PREFIX = re.compile(r"^(\x1b\[[\d;]*m|\(\w+ pid=\d+\) ?)*(ERROR [\d :-]+\[\S+\] )?")
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


class ServeCommand:
    restarts, _has_served = True, False
    advice = (
        f'A script must pass "$@" or ${FLAGS_VARIABLE} to the server, and must not set the flag '
        "or the arm's variables itself"
    )

    def __init__(self, commands: Mapping[str, Switched], urls: Urls, logs: Path) -> None:
        """`commands` are by arm."""
        self._commands, self._urls, self._logs = commands, urls, logs

    @contextmanager
    def serving(self, arm: Arm, round_: int) -> Iterator[Urls]:
        # A container may outlive the client that started it, by the time that it takes to stop.
        require_free_port(self._urls.status, patience_s=KILL_S if self._has_served else 0)
        self._has_served = True
        self._logs.mkdir(exist_ok=True)
        name = re.sub(r"[^\w=.-]+", "-", arm.name)[:100]
        self._log = self._logs / f"round-{round_}-{name}.log"
        words, flags = self._commands[arm.name]
        environment = os.environ | arm.variables | {FLAGS_VARIABLE: " ".join(flags)}
        with _reaping_descendants(), self._log.open("wb") as log:
            try:
                self._process = subprocess.Popen(
                    [*words, *flags], env=environment, stdin=subprocess.DEVNULL, stdout=log,
                    stderr=log, start_new_session=True,
                    preexec_fn=partial(_prctl, PR_SET_PDEATHSIG, signal.SIGTERM),  # For kill -9.
                )  # fmt: skip
            except OSError as error:
                raise BadInput(f"cannot run {words[0]}: {error.strerror}") from None
            yield self._urls

    def death(self) -> str | None:
        if (status := self._process.poll()) is None:
            return None
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        with self._log.open("rb") as log:
            log.seek(max(self._log.stat().st_size - LOG_TAIL_BYTES, 0))
            lines = log.read().decode(errors="replace").splitlines()
        lines = [VLLM_LOG_PREFIX.sub("", line) for line in lines]
        # After the exception that ended it, SGLang logs diagnostics, and vLLM further exceptions.
        raised = [index for index, line in enumerate(lines) if EXCEPTION.match(line)]
        causes = [index for index in raised if "root cause" not in lines[index]] or raised
        if status == 0 and not causes:  # vLLM exits with 0 when its engine dies.
            how += " (a script must keep it in the foreground)"
        telling = [line for line in lines[: causes[-1] + 1 if causes else None] if line.strip()]
        tail = (f"    {line[:300]}" for line in telling[-LOG_TAIL_LINES:])
        return "\n".join([f"the server {how}; its log is {self._log}", *tail])


@contextmanager
def _reaping_descendants() -> Iterator[None]:
    """Ends every process started meanwhile. GPU memory is free only once each has been reaped."""
    me = psutil.Process()
    earlier = set(me.children(recursive=True))
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # A crashed server's workers then become our children.
    try:
        yield
    finally:
        for number, patience in ((signal.SIGTERM, GRACE_S), *[(signal.SIGKILL, KILL_S / 2)] * 2):
            left = set(me.children(recursive=True)) - earlier
            for process in left:
                with suppress(psutil.Error):
                    process.send_signal(number)
            _, alive = psutil.wait_procs(left, timeout=patience)
        _prctl(PR_SET_CHILD_SUBREAPER, 0)
        if alive:
            pids = ", ".join(str(process.pid) for process in alive)
            raise Failed(f"the server's processes {pids} could not be ended, and may hold the GPU")
