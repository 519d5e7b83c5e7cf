"""Reads lines of NAME=value, as systemd and `set -a; . FILE` do."""

import io
import re

from dotenv.parser import parse_stream
from dotenv.variables import Variable as Reference
from dotenv.variables import parse_variables

from .scope import UNKNOWN, Scope, Variable, is_ours


def read_env_file(text: str, file: str, scope: Scope, by_systemd: bool) -> None:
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
            complaints = scope.mistakes if is_ours(line) else scope.warnings
            complaints.append(f"{where} is not NAME=value")
    if shell_only:
        (scope.mistakes if by_systemd else scope.warnings).append(
            f"{shell_only[0]} is right for a shell, but systemd's EnvironmentFile takes no "
            "`export`, no `$` and no comment after a value"
        )


def _expanded(value: str, scope: Scope) -> str:
    atoms = list(parse_variables(value))
    names = (atom.name for atom in atoms if isinstance(atom, Reference))
    known = {name: scope.variables[name].text for name in names if name in scope.variables}
    mark = UNKNOWN if re.search(r"\$[\w(]|`", value) else ""
    return mark + "".join(atom.resolve(known) for atom in atoms)
