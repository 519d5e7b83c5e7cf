"""A serve command of either engine: where it listens, and how to put wavefill in or take it out."""

import argparse
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from ..errors import BadInput
from .scope import UNKNOWN


class Switched(NamedTuple):
    words: list[str]
    flags: list[str]
    """They follow the words, and are also the value of `WAVEFILL_FLAGS`."""


class Served(ABC):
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
