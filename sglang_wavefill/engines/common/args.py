"""What the engines' serve commands share. Neither engine is imported to read one."""

import argparse
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from importlib import metadata
from itertools import pairwise
from typing import ClassVar, NamedTuple, NoReturn

from sglang_wavefill.errors import BadInput

UNKNOWN = "\0"
"""Precedes text whose value only running it would give. No real word can hold this character."""


FLAG = "--attention-backend"
FLAGS_VARIABLE = "WAVEFILL_FLAGS"
"""A serve script or a unit puts this among its arguments, so that a variable can switch it."""
ENGINES = {"sglang": "SGLang", "vllm": "vLLM"}
"""By the name of the package, which is also that of the program that has a `serve`."""
SERVER_MODULES = {
    "sglang.launch_server": "sglang",
    "vllm.entrypoints.openai.api_server": "vllm",
    "vllm.entrypoints.launchers.api_server.entry": "vllm",
}
PROGRAMS = {"sglang": "sglang", "vllm": "vllm", "vllm.entrypoints.cli.main": "vllm"}
QUOTED_LAUNCH = re.compile(
    rf"\s-m\s+({'|'.join(map(re.escape, SERVER_MODULES))})"
    rf"|\b({'|'.join(map(re.escape, PROGRAMS))})\s+serve\b"
)


class Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"the serve command: {message}")


def find_launch(words: Sequence[str]) -> tuple[str, int] | None:
    """The engine that this command starts, and where its own arguments begin.

    >>> find_launch("env A=1 /opt/bin/vllm serve org/model".split())
    ('vllm', 4)
    """
    for end, (before, word) in enumerate(pairwise(["", *words]), 1):
        program = before.rpartition("/")[2] if word == "serve" else ""
        if engine := SERVER_MODULES.get(word) or PROGRAMS.get(program):
            return engine, end
    return None


def launch_end(words: Sequence[str]) -> int | None:
    return found[1] if (found := find_launch(words)) else None


def own_arguments(words: Sequence[str]) -> list[str]:
    """All of them, if they are not a whole command."""
    return [word for word in words[launch_end(words) or 0 :] if word != "--"]


def unreadable_arguments(words: Sequence[str], switches: Collection[str] = ()) -> list[str]:
    """Those that only running a script would give, and that are no option's value.

    >>> unreadable_arguments(["--a", UNKNOWN + "$(a)", UNKNOWN + "$(b)"])
    ['$(b)']
    """
    return [
        word.replace(UNKNOWN, "")
        for before, word in pairwise(words[max((launch_end(words) or 0) - 1, 0) :])
        if word.startswith(UNKNOWN) and (before in switches or not re.fullmatch("-[^=]+", before))
    ]


def count(text: str, units: Mapping[str, int], least: int = 1) -> int | str:
    """With any of the engine's suffixes.

    >>> count("1.5k", {"k": 1_000})
    1500
    """
    if UNKNOWN in text:
        return text
    digits = text.strip().rstrip("".join(units))
    try:
        if (number := int(float(digits) * {"": 1, **units}[text.strip()[len(digits) :]])) >= least:
            return number
    except (KeyError, ValueError, OverflowError):
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


class Switched(NamedTuple):
    words: list[str]
    flags: list[str]
    """They follow the words, and are also the value of `WAVEFILL_FLAGS`."""


class ServeCommand(ABC):
    default_port: ClassVar[int]

    def __init__(self, words: Sequence[str], environment: Mapping[str, str]) -> None:
        """`words` are those that reach the engine, once any script has been followed."""
        self.words, self.environment, self.args = words, environment, self.parse(words)

    @staticmethod
    @abstractmethod
    def parse(words: Sequence[str]) -> argparse.Namespace:
        """Among its fields are `model_path`, `host`, `port` and `ssl_certfile`."""

    @property
    @abstractmethod
    def api_key(self) -> str | None: ...

    @abstractmethod
    def switched(self, typed: Sequence[str], flags: Sequence[str], ours: bool) -> Switched:
        """The operator's command, which for a unit is empty, with further flags and our backend."""

    @property
    def port(self) -> int | None:
        """If the command shows one."""
        return self.args.port if isinstance(self.args.port, int) else None

    @property
    def url(self) -> str:
        args = self.args
        if UNKNOWN in f"{args.host}{args.port}":
            raise BadInput("the script works out its address as it runs, so give --url")
        host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(args.host, args.host)
        host = f"[{host}]" if ":" in host else host
        return f"http{'s' if args.ssl_certfile else ''}://{host}:{args.port or self.default_port}"


def installed_release(engine: str) -> str | None:
    try:
        return metadata.version(engine)
    except metadata.PackageNotFoundError:
        return None
