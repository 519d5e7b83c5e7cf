"""What `test` and a few other small programs would answer, where we can know it."""

import operator
import os
import re
from collections.abc import Sequence
from pathlib import Path

from sglang_wavefill.deploy.launch import unknown
from sglang_wavefill.engines.common.args import UNKNOWN

from .expansion import Expander

Status = bool | None
"""Whether a command succeeds, or `None` if only running it would tell."""
HARMLESS = (
    *("echo", "printf", "date", "hostname", "nproc", "sleep", "wait", "ulimit", "umask", "cat"),
    *("mkdir", "touch", "tee", "basename", "dirname", "pwd", "readlink", "realpath"),
)
"""These are taken to change no file but those that they name."""
FILE_TESTS = {"-e": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir}
NUMBER_TESTS = {f"-{n}": getattr(operator, n) for n in ("eq", "ne", "lt", "le", "gt", "ge")}
NUMBER = re.compile(r"0|-?[1-9][0-9]{0,15}")


def negated(status: Status) -> Status:
    return None if status is None else not status


def decide(shell: Expander, words: Sequence[str]) -> Status:
    """Decide the arguments of `test`."""
    match [] if UNKNOWN in "".join(words) else words:
        case [word]:
            return bool(word)
        case [left, "=" | "==" | "!=" as test, right]:
            return (left == right) == (test != "!=")
        case [left, test, right] if test in NUMBER_TESTS:
            numbers = NUMBER.fullmatch(left) and NUMBER.fullmatch(right)
            return NUMBER_TESTS[test](int(left), int(right)) if numbers else None
        case ["!", *rest] if len(rest) < 4:
            return negated(decide(shell, rest))
        case ["-n" | "-z" as test, word]:
            return bool(word) == (test == "-n")
        case [test, name] if test in FILE_TESTS and shell.reading.is_settled(shell.path(name)):
            return bool(name) and FILE_TESTS[test](os.path.join(shell.folder, name))
    return None


def can_be_sure_of(name: str, arguments: Sequence[str]) -> bool:
    """Return whether a program is one of `HARMLESS`, and does not fail when it runs again."""
    return name in HARMLESS and (name != "mkdir" or "-p" in arguments)


def harmless_status(shell: Expander, words: Sequence[str]) -> Status:
    """Return whether one of `HARMLESS` succeeds, given the files that it needs."""
    paths = [shell.path(word) for word in words[1:] if not word.startswith("-")]
    needed = {"cat": paths, "touch": [*map(os.path.dirname, paths)]}.get(words[0], [])
    found = all(os.path.exists(path) or path in shell.reading.written for path in needed)
    return True if found and can_be_sure_of(words[0], words[1:]) else None


def run_harmless(shell: Expander, words: Sequence[str]) -> str:
    """Note the files that one of `HARMLESS` makes, and return its output."""
    names = [word for word in words[1:] if not word.startswith("-") and UNKNOWN not in word]
    if words[0] in ("mkdir", "touch", "tee"):
        for made in map(Path, map(shell.path, names)):
            parents = (parent for parent in made.parents if not os.path.exists(parent))
            shell.reading.written.update(map(str, [made, *parents]))
    match [word for word in words if word != "--"]:
        case ["pwd"]:
            return shell.folder
        case ["dirname" | "basename", path] if names and path.strip("/") and "//" not in path:
            folder, last = os.path.split(path.rstrip("/"))
            return last if words[0] == "basename" else folder or "."
        case ["realpath", path] | ["readlink", "-f", path] if names:
            if shell.reading.is_settled(shell.path(path)):
                return os.path.realpath(os.path.join(shell.folder, path))
        case ["cat", path] if names:
            return shell.reading.read(shell.path(path), shell.where)
    return unknown(shell.where)
