"""The part of systemd's unit syntax that gives a service its variables and its command."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..errors import BadInput
from .scope import Variable

UNIT_SYNTAX = re.compile(r"^[ \t]*\[Service\]", re.MULTILINE)
_COMMENT = re.compile(r"(?<=\\\n)[ \t]*[#;].*")  # Within a continued line, which goes on.
_SETTING = re.compile(
    r"^[ \t]*(User|Environment|EnvironmentFile|ExecStart)[ \t]*=((?:.*\\\n)*.*)", re.MULTILINE
)


class Entry(NamedTuple):
    file: str
    line: int
    value: str

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}"

    def words(self) -> list[str]:
        try:
            return shlex.split(self.value)
        except ValueError as error:
            raise BadInput(f"{self.where}: {error}") from None


def unit_settings(texts: Mapping[Path, str]) -> dict[str, list[Entry]]:
    """From a unit, and then its drop-ins."""
    settings: dict[str, list[Entry]] = defaultdict(list)
    for file, text in texts.items():
        text = _COMMENT.sub(r"\\", text)
        for match in _SETTING.finditer(text):
            line, value = text.count("\n", 0, match.start()) + 1, match[2].replace("\\\n", " ")
            entry = Entry(str(file), line, value.strip())
            # An empty value clears the earlier ones.
            settings[match[1]] = [*settings[match[1]], entry] if entry.value else []
    return settings


def command_of(start: Entry, variables: Mapping[str, Variable]) -> tuple[list[str], list[str]]:
    """And the variables that it uses and nothing sets. Only a lone `$NAME` is split into words."""
    unset: list[str] = []

    def value(match: re.Match[str]) -> str:
        if not match[1]:
            return "$"
        unset.extend([match[1]] * (match[1] not in variables))
        return variables[match[1]].text if match[1] in variables else ""

    words: list[str] = []
    for word in start._replace(value=start.value.lstrip("@+!-")).words():
        if lone := re.fullmatch(r"\$(\w+)", word):
            words += start._replace(value=value(lone)).words()
        else:
            words.append(re.sub(r"\$\$|\$\{(\w+)\}", value, word))
    return words, unset
