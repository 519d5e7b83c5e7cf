"""The engines that we support, and how to tell which one a command starts or a URL reaches.

Code outside `engines/` reaches an engine through its `Engine` record. Neither engine is imported.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sglang_wavefill.engines.common.args import ServeCommand, installed_release
from sglang_wavefill.engines.common.http import EngineProtocol, Fetch
from sglang_wavefill.engines.common.predict import Predictor
from sglang_wavefill.engines.sglang.args import SglangServeCommand
from sglang_wavefill.engines.sglang.http import SglangProtocol
from sglang_wavefill.engines.sglang.predict import SglangPredictor
from sglang_wavefill.engines.vllm.args import VllmServeCommand
from sglang_wavefill.engines.vllm.http import VllmProtocol
from sglang_wavefill.engines.vllm.predict import VllmPredictor
from sglang_wavefill.engines.vllm.support import LOG_PREFIX


@dataclass(frozen=True)
class Engine:
    """Everything that we know of a serving engine from outside its processes."""

    name: str
    """Its package's name, which `--engine` and our JSON also use."""
    title: str
    """Its name in messages."""
    command: type[ServeCommand]
    """Parses and rewrites its command line."""
    predictor: Predictor
    """Says what a server would run, for `wavefill check`."""
    protocol: type[EngineProtocol]
    """Speaks its HTTP interface."""
    log_prefix: re.Pattern[str] | None = None
    """Matches what it puts before each line of a traceback in its log."""


ENGINES = {
    engine.name: engine
    for engine in (
        Engine("sglang", "SGLang", SglangServeCommand, SglangPredictor(), SglangProtocol),
        Engine("vllm", "vLLM", VllmServeCommand, VllmPredictor(), VllmProtocol, LOG_PREFIX),
    )
}
DEFAULT_ENGINE = ENGINES["sglang"]

LAUNCHERS = [engine.command.launcher for engine in ENGINES.values()]
QUOTED_LAUNCH = re.compile(
    rf"\s-m\s+({'|'.join(re.escape(name) for each in LAUNCHERS for name in each.modules)})"
    rf"|\b({'|'.join(re.escape(name) for each in LAUNCHERS for name in each.programs)})\s+serve\b"
)
"""Finds a serve command within one string, such as the argument of `bash -c`."""


def launch_end(words: Sequence[str]) -> int | None:
    """Return the index at which an engine's own arguments begin, if `words` start a server.

    >>> launch_end("env A=1 /opt/bin/vllm serve org/model".split())
    4
    """
    return min(filter(None, (launcher.end(words) for launcher in LAUNCHERS)), default=None)


def engine_of(words: Sequence[str], named: str | None) -> Engine:
    """Return the engine that a command is for.

    It is the first of: the one that the command starts, the one `named` by `--engine`, one that a
    word hints at, one that is installed, and the default.

    >>> engine_of("env A=1 /opt/bin/vllm serve org/model".split(), named=None).name
    'vllm'
    """
    engines = ENGINES.values()
    if end := launch_end(words):
        return next(engine for engine in engines if engine.command.launcher.end(words) == end)
    if named:
        return ENGINES[named]
    for engine in engines:
        if (hint := engine.command.launcher.hint) and any(map(hint.match, words)):
            return engine
    return next((engine for engine in engines if installed_release(engine.name)), DEFAULT_ENGINE)


async def engine_at(fetch: Fetch) -> Engine:
    """Return the engine that a running server says it is, or the default if it does not say."""
    for engine in ENGINES.values():
        if await engine.protocol.recognises(fetch):
            return engine
    return DEFAULT_ENGINE


def names_wavefill(backend: str) -> bool:
    """Return whether this value of `--attention-backend` selects wavefill in any engine."""
    return any(backend.lower() in engine.command.backend_names for engine in ENGINES.values())
