"""The interface to an engine's serve command, which is read without importing the engine."""

import argparse
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib import metadata
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, NoReturn

from sglang_wavefill.errors import BadInput

UNKNOWN = "\0"
"""Marks text that only running a script would give. No real word holds this character."""
NAME = "wavefill"
"""The name of our backend, and of our plugin's entry points."""
FLAG = "--attention-backend"
FLAGS_VARIABLE = "WAVEFILL_FLAGS"
"""The variable that a serve script or a unit adds to its arguments, so that we can switch them."""


class Launcher(NamedTuple):
    """The words by which a command starts one engine's server."""

    modules: tuple[str, ...]
    """Modules that start it when run with `python -m`."""
    programs: tuple[str, ...]
    """Programs that start it when followed by `serve`."""
    image: str
    """Its official container image."""
    hint: re.Pattern[str] | None = None
    """Matches a word that gives the engine away, in a command that shows no launch."""

    def end(self, words: Sequence[str]) -> int | None:
        """Return the index at which the engine's own arguments begin, if `words` start it."""
        for end, (before, word) in enumerate(pairwise(["", *words]), 1):
            program = before.rpartition("/")[2] if word == "serve" else ""
            if word in self.modules or program in self.programs:
                return end
        return None

    def own_arguments(self, words: Sequence[str]) -> list[str]:
        """Return the words that the engine parses: all of them, unless they are a whole command."""
        return [word for word in words[self.end(words) or 0 :] if word != "--"]


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `BadInput` instead of exiting."""

    def __init__(self, allow_abbrev: bool = True) -> None:
        super().__init__(add_help=False, allow_abbrev=allow_abbrev)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"the serve command: {message}")


class SwitchedCommand(NamedTuple):
    """A serve command rewritten to run one backend."""

    words: list[str]
    flags: list[str]
    """Arguments that follow `words`. They are also the value of `WAVEFILL_FLAGS`."""


class ServeCommand(ABC):
    """One engine's serve command, parsed. The class variables describe its command line."""

    launcher: ClassVar[Launcher]
    default_port: ClassVar[int]
    engine_only_options: ClassVar[Sequence[str]]
    """Fields of `args` that change the command or the model in ways that only the engine reads."""
    harmless_options: ClassVar[Mapping[str, int | str]]
    """Options that `parse` passes over, and that change no route, with the `nargs` of each."""

    def __init__(self, words: Sequence[str], environment: Mapping[str, str]) -> None:
        """Parse the `words` that reach the engine, once any script has been followed."""
        self.words, self.environment, self.args = words, environment, self.parse(words)

    @staticmethod
    @abstractmethod
    def parse_known(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
        """Return the options that we read, and the words that are left."""

    @classmethod
    def parse(cls, words: Sequence[str]) -> argparse.Namespace:
        """Return the options that we read, with `model_path`, `host`, `port` and `ssl_certfile`."""
        return cls.parse_known(words)[0]

    @classmethod
    def unknown_options(cls, words: Sequence[str]) -> list[str]:
        """Name the options that we neither read nor know to be harmless, or else any stray word.

        Raises `BadInput` if a harmless option lacks its value.
        """
        parser = Parser(allow_abbrev=False)
        for option, nargs in cls.harmless_options.items():
            how: dict[str, Any] = {"nargs": nargs} if nargs else {"action": "store_true"}
            parser.add_argument(option, **how)
        left = parser.parse_known_args(cls.parse_known(words)[1])[1]
        names = [name[0] for word in left if (name := re.match(r"--?[a-zA-Z][^=\s]*", word))]
        return names or ["a word that belongs to no option"] * bool(left)

    @property
    @abstractmethod
    def api_key(self) -> str | None:
        """The key that clients must send, if the command or its environment sets one."""

    @abstractmethod
    def switched(self, typed: Sequence[str], flags: Sequence[str], ours: bool) -> SwitchedCommand:
        """Rewrite the operator's command to add `flags`, and to run wavefill only if `ours`.

        `typed` is the command as the operator gave it, which for a systemd unit is empty.
        """

    @property
    def port(self) -> int | None:
        """The port that the command names, if it names one."""
        return self.args.port if isinstance(self.args.port, int) else None

    @property
    def url(self) -> str:
        """The address at which a client on this machine reaches the server."""
        args = self.args
        if UNKNOWN in f"{args.host}{args.port}":
            raise BadInput("the script works out its address as it runs, so give --url")
        host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(args.host, args.host)
        host = f"[{host}]" if ":" in host else host
        return f"http{'s' if args.ssl_certfile else ''}://{host}:{args.port or self.default_port}"


def nargs_of(*, switches: str, valued: str, lists: str) -> dict[str, int | str]:
    """Return argparse's `nargs` for each of the options, which are separated by spaces.

    >>> nargs_of(switches="-a", valued="-b -c", lists="-d")
    {'-a': 0, '-b': 1, '-c': 1, '-d': '+'}
    """
    kinds: dict[int | str, str] = {0: switches, 1: valued, "+": lists}
    return {option: nargs for nargs, options in kinds.items() for option in options.split()}


def parse_count(text: str, units: Mapping[str, int], minimum: int = 1) -> int | str:
    """Parse a number that may end in one of the suffixes in `units`.

    Text that holds `UNKNOWN` is returned as it is.

    >>> parse_count("1.5k", {"k": 1_000})
    1500
    """
    if UNKNOWN in text:
        return text
    digits = text.strip().rstrip("".join(units))
    try:
        if (
            number := int(float(digits) * {"": 1, **units}[text.strip()[len(digits) :]])
        ) >= minimum:
            return number
    except (KeyError, ValueError, OverflowError):
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def installed_release(engine: str) -> str | None:
    """Return the installed version of an engine's package, without importing it."""
    try:
        return metadata.version(engine)
    except metadata.PackageNotFoundError:
        return None
