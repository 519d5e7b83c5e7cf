"""The engines that we support, and how to tell which one a command starts or a URL reaches.

Code outside `engines/` reaches an engine through its `Engine` record. Neither engine is imported.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sglang_wavefill.engines.common.args import NAME, ServeCommand, installed_release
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
    entry_point: tuple[str, ...] = ()
    """What its official image puts before the arguments of `docker run`."""

    @property
    def reader(self) -> str:
        """The module that reads a command with the engine's own code, as a subprocess."""
        return f"{__package__}.{self.name}.reader"


ENGINES = {
    engine.name: engine
    for engine in (
        Engine("sglang", "SGLang", SglangServeCommand, SglangPredictor(), SglangProtocol),
        Engine(
            "vllm",
            "vLLM",
            VllmServeCommand,
            VllmPredictor(),
            VllmProtocol,
            LOG_PREFIX,
            ("vllm", "serve"),
        ),
    )
}
DEFAULT_ENGINE = ENGINES["sglang"]

LAUNCHERS = [engine.command.launcher for engine in ENGINES.values()]
PYTHON = re.compile(r"python[\d.]*( -[BOsu]+)* -m")


def launch_end(words: Sequence[str]) -> int | None:
    """Return the index at which an engine's own arguments begin, if `words` start a server.

    >>> launch_end("env A=1 /opt/bin/vllm serve org/model".split())
    4
    """
    return min(filter(None, (launcher.end(words) for launcher in LAUNCHERS)), default=None)


def starts_an_engine(words: Sequence[str]) -> bool:
    """Return whether the first word is an engine's program, or a Python that runs its module.

    >>> starts_an_engine("python3 -u -m sglang.launch_server".split())
    True
    >>> starts_an_engine("srun vllm serve org/model".split())
    False
    """
    if not (end := launch_end(words)):
        return False
    before = [words[0].rpartition("/")[2], *words[1:end]][: -2 if words[end - 1] == "serve" else -1]
    return bool(PYTHON.fullmatch(" ".join(before))) if before else words[end - 1] == "serve"


def entry_point_of(image: str) -> tuple[str, ...]:
    """Return the words that an engine's image, or our Dockerfile's, puts before its arguments."""
    for engine in ENGINES.values():
        if image in (engine.command.launcher.image, f"{engine.name}-{NAME}"):
            return engine.entry_point
    return ()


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
