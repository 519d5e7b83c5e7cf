"""Reads env files and systemd units, for the variables and the command that they give."""

import io
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from dotenv.parser import parse_stream
from dotenv.variables import Variable as Reference
from dotenv.variables import parse_variables

from sglang_wavefill.deploy.shell.scope import Scope, Variable, is_ours
from sglang_wavefill.engines.common.args import UNKNOWN
from sglang_wavefill.errors import BadInput

UNIT_SYNTAX = re.compile(r"^[ \t]*\[Service\]", re.MULTILINE)
# systemd drops a comment within a continued line, and the line goes on.
_COMMENT = re.compile(r"(?<=\\\n)[ \t]*[#;].*")
_SETTING = re.compile(
    r"^[ \t]*(User|Environment|EnvironmentFile|ExecStart)[ \t]*=((?:.*\\\n)*.*)", re.MULTILINE
)


def read_env_file(text: str, file: str, scope: Scope, by_systemd: bool) -> None:
    """Add an env file's variables to `scope`, as systemd would read them or else a shell."""
    shell_only = []
    for binding in parse_stream(io.StringIO(text)):
        line, before = binding.original.string.strip(), binding.original.string.rstrip()
        number = binding.original.line + before.count("\n") - line.count("\n")
        where = f"{file}, line {number}"
        if binding.key and binding.value is not None:
            exports = bool(re.match(r"export\s", line))
            commented = line.count("#") > binding.value.count("#")
            if is_ours(binding.key) and (exports or commented or "$" in line):
                shell_only.append(where)
            elif by_systemd and exports:
                scope.warnings.append(f"{where}: systemd ignores a line that starts with `export`")
                continue
            elif by_systemd and commented:
                scope.warnings.append(f"{where}: systemd keeps the comment in {binding.key}")
            value = binding.value if by_systemd else _expanded(binding.value, scope)
            scope.variables[binding.key] = Variable(value, where)
        elif (binding.key or binding.error) and not line.startswith(";"):
            messages = scope.problems if is_ours(line) else scope.warnings
            messages.append(f"{where} is not NAME=value")
    if shell_only:
        (scope.problems if by_systemd else scope.warnings).append(
            f"{shell_only[0]} is right for a shell, but systemd's EnvironmentFile takes no "
            "`export`, no `$` and no comment after a value"
        )


def _expanded(value: str, scope: Scope) -> str:
    """Expand the `${NAME}`s in a value, and mark it `UNKNOWN` if it needs more of a shell."""
    atoms = list(parse_variables(value))
    names = (atom.name for atom in atoms if isinstance(atom, Reference))
    known = {name: scope.variables[name].text for name in names if name in scope.variables}
    mark = UNKNOWN if re.search(r"\$[\w(]|`", value) else ""
    return mark + "".join(atom.resolve(known) for atom in atoms)


class UnitEntry(NamedTuple):
    """One `Name=value` line of a systemd unit."""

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


def unit_settings(texts: Mapping[Path, str]) -> dict[str, list[UnitEntry]]:
    """Return the entries of each setting that we read, from a unit and then its drop-ins."""
    settings: dict[str, list[UnitEntry]] = defaultdict(list)
    for file, text in texts.items():
        text = _COMMENT.sub(r"\\", text)
        for match in _SETTING.finditer(text):
            line, value = text.count("\n", 0, match.start()) + 1, match[2].replace("\\\n", " ")
            entry = UnitEntry(str(file), line, value.strip())
            # An empty value clears the earlier ones.
            settings[match[1]] = [*settings[match[1]], entry] if entry.value else []
    return settings


def command_of(start: UnitEntry, variables: Mapping[str, Variable]) -> tuple[list[str], list[str]]:
    """Return an `ExecStart`'s words, and the variables that it uses but nothing sets.

    As in systemd, only a lone `$NAME` is split into words.
    """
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
