"""A command about to start, and what has been learnt on the way to it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sglang_wavefill.engines.common.args import UNKNOWN
from sglang_wavefill.errors import CannotTell
from sglang_wavefill.settings import PREFIX

MAX_FILE_CHARACTERS = 1 << 20
MAX_WORDS = 2_000
BUDGET = 1 << 22
"""The work that a reading may do, in characters or the like. It bounds both time and memory."""
UNKNOWN_TEXT = re.compile(f"{UNKNOWN}([^{UNKNOWN}]*){UNKNOWN}")
CALLER = "the environment"


class Variable(NamedTuple):
    """A variable's value, and `where` it was set, in words for a message."""

    text: str
    where: str


@dataclass(frozen=True)
class Launch:
    """A command, with the variables that it receives and the folder that it starts in."""

    words: list[str]
    variables: dict[str, Variable]
    where: str = "the command"
    folder: str = field(default_factory=os.getcwd)
    mounts: dict[str, str] | None = None
    """In a container, the folder of this machine that each mounted one shows."""
    detached: bool = False
    """Whether the script goes on while it runs."""
    from_file: bool = False
    """Whether a script or a unit gives it."""
    lost: dict[str, Variable] = field(default_factory=dict)
    """Settings of ours that a file sets, and that do not reach it."""
    missing: str | None = None
    """What its start needs and this machine lacks, such as a unit's user, as a phrase."""
    doubt: str | None = None
    """Why it may not run, though its words and variables are known. It names the line."""

    @property
    def exported(self) -> dict[str, str]:
        return {name: variable.text for name, variable in self.variables.items()}

    def path_here(self, path: str) -> str | None:
        """Return where this machine has a path of the command's, or `None` if only an image does.

        >>> Launch([], {}, mounts={"/models": "/data"}).path_here("/models/llama")
        '/data/llama'
        """
        full = Path(self.folder, path)
        if self.mounts is None:
            return str(full)
        for inner in sorted(self.mounts, reverse=True):
            if full.is_relative_to(inner):
                return str(self.mounts[inner] / full.relative_to(inner))
        return None


class Started(Exception):
    """The server has started in the foreground, so nothing after it matters."""


@dataclass
class Reading:
    """What all the scripts on the way to one server have done."""

    server: Launch | None = None
    ran_a_program: bool = False
    other_program: str = ""
    """The last program that we do not know, and its line. It may have changed any file."""
    last_exit: str = ""
    in_container: bool = False
    in_background: bool = False
    """Whether the script left the server running, and did not wait for it."""
    settings: dict[str, Variable] = field(default_factory=dict)
    """Those of ours that any file has set."""
    written: set[str] = field(default_factory=set)
    spent: int = 0

    def spend(self, amount: int, where: str) -> None:
        self.spent += amount
        if self.spent > BUDGET:
            raise CannotTell(f"{where}: the script is too long, or expands to too much text")

    def note_settings(self, variables: dict[str, Variable]) -> None:
        ours = (name for name in variables if name.startswith(PREFIX))
        self.settings |= {name: variables[name] for name in ours if variables[name].where != CALLER}

    def is_settled(self, path: str) -> bool:
        """Return whether a file is now as the script would find it at this line."""
        return not (self.other_program or self.in_container or path in self.written)

    def require_folder(self, path: str, where: str) -> str:
        if not (self.in_container or path in self.written or os.path.isdir(path)):
            raise CannotTell(f"{where}: the folder {path} is not on this machine")
        return path

    def read(self, path: str, where: str) -> str:
        if not self.is_settled(path):
            raise CannotTell(f"{where}: {path} is in a container, or an earlier line may change it")
        if not os.path.isfile(path):
            raise CannotTell(f"{where}: {path} was not found")
        self.spend(len(text := read_text(path)), where)
        return text


def unknown(where: str) -> str:
    """Return a stand-in for text that only running the line at `where` would give."""
    return f"{UNKNOWN}{where}{UNKNOWN}"


def known(text: str, what: str) -> str:
    """Return `text`, or raise `CannotTell` if any of it is unknown."""
    if match := UNKNOWN_TEXT.search(text):
        raise CannotTell(f"{match[1]}: only running this line would give {what}")
    return text


def is_ours(text: str) -> bool:
    """Return whether a name or a line is meant for wavefill, even if it is misspelt."""
    return "WAVEFIL" in text.upper()


def read_text(path: str | Path) -> str:
    """Return a file's text, with its line ends as they are."""
    try:
        with open(path, encoding="utf-8", newline="") as file:
            text = file.read(MAX_FILE_CHARACTERS + 1)
    except UnicodeDecodeError:
        text = UNKNOWN
    if UNKNOWN in text:
        raise CannotTell(f"{path} is not UTF-8 text")
    if len(text) > MAX_FILE_CHARACTERS:
        raise CannotTell(f"{path} is longer than {MAX_FILE_CHARACTERS} characters")
    return text
