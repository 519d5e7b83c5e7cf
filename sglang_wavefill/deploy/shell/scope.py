"""The variables, launches and problems found so far in an operator's files."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from tree_sitter import Node


class Variable(NamedTuple):
    """A variable's value, and `where` it was set, in words for a message."""

    value: str | list[str]
    where: str
    exported: bool = True
    conditional: bool = False
    """Whether it, or something in its value, was set in a branch that may not be taken."""

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else " ".join(self.value)


@dataclass
class Launch:
    """A command that starts a server, and the variables as they stood at it."""

    words: list[str]
    variables: dict[str, Variable]
    where: str = "the command"
    unset: list[str] = field(default_factory=list)
    """Variables that its words use, and that nothing has set."""
    uncertain: list[str] = field(default_factory=list)
    """Variables that its words use, and that are conditional."""

    @property
    def exported(self) -> dict[str, str]:
        return {name: each.text for name, each in self.variables.items() if each.exported}


@dataclass
class Scope:
    """The state of a reading, which every file that is read adds to."""

    variables: dict[str, Variable] = field(
        default_factory=lambda: {n: Variable(v, "the environment") for n, v in os.environ.items()}
    )
    launches: list[Launch] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    programs: list[str] = field(default_factory=list)
    """The scripts and units among the files, from which a launch is expected."""
    file: str = ""
    conditional: bool = False
    """Whether the statement being read may not be reached."""
    export_all: bool = False
    exported_early: set[str] = field(default_factory=set)
    """Names that were exported before they had a value."""

    def where(self, node: Node) -> str:
        return f"{self.file}, line {node.start_point[0] + 1}"

    def store(
        self,
        name: str,
        value: str | list[str],
        node: Node,
        export: bool = False,
        uncertain: bool = False,
    ) -> None:
        """Set a variable as a shell would, so that one which was exported stays so."""
        earlier = self.variables.get(name)
        export |= self.export_all or name in self.exported_early
        export |= bool(earlier and earlier.exported)
        uncertain |= self.conditional
        self.variables[name] = Variable(value, self.where(node), export and name != "@", uncertain)

    def mark_conditional(self, name: str) -> None:
        if name in self.variables:
            self.variables[name] = self.variables[name]._replace(conditional=True)


def is_ours(name: str) -> bool:
    """Return whether a variable's name is meant for wavefill, even if it is misspelt."""
    return "WAVEFIL" in name.upper()
