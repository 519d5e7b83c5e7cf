"""An A/B's log files. A server's output may hold credentials, so only their owner can read them."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from sglang_wavefill.engines.common.http import RequestFailed
from sglang_wavefill.engines.registry import ENGINES
from sglang_wavefill.errors import Failed

REQUESTS_LOG = "requests.log"
LOG_TAIL_BYTES = 1 << 16
EXCEPTION = re.compile(r"[\w.]*(Error|Exception|Unsupported|BadInput|BadSettings)(?=: )")
OUR_LINE = re.compile(r"(sglang_wavefill\.[\w.]+|wavefill): ")


def create_private(path: Path) -> Path:
    """Create an empty file that only its owner can read.

    An earlier one is deleted first, since someone may hold it open.
    """
    path.unlink(missing_ok=True)
    path.touch(0o600, exist_ok=False)
    return path


def create_folder(logs: Path) -> None:
    logs.mkdir(0o700, parents=True, exist_ok=True)
    create_private(logs / REQUESTS_LOG)


def describe_error(error: Failed, logs: Path) -> str:
    """Return a failure's message.

    What it quotes from a server, after a colon, goes only to a log.
    """
    if not isinstance(error, RequestFailed):
        return str(error)
    _append_once(logs / REQUESTS_LOG, str(error))
    return f"{str(error).partition(': ')[0]} (see {logs.name}/{REQUESTS_LOG})"


@cache
def _append_once(path: Path, line: str) -> None:
    with suppress(OSError), path.open("ab") as log:  # A full disk must not stop the measuring.
        log.write(f"{line}\n".encode(errors="replace"))


def cause_in(log: Path) -> str | None:
    """Return the type of the exception that ended a server, from the end of its log.

    Only a line that we wrote is given whole.
    """
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - LOG_TAIL_BYTES, 0))
        lines = file.read().decode(errors="replace").splitlines()
    for prefix in filter(None, (engine.log_prefix for engine in ENGINES.values())):
        lines = [prefix.sub("", line) for line in lines]
    raised = [line for line in lines if EXCEPTION.match(line) or OUR_LINE.match(line)]
    # After the exception that ended it, vLLM logs further ones that point back to it.
    causes = [line for line in raised if "root cause" not in line] or raised
    if not causes:
        return None
    return causes[-1] if OUR_LINE.match(causes[-1]) else causes[-1].partition(": ")[0]
