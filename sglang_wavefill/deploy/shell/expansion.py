"""Holds a shell's variables, and expands words with them as bash does."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NoReturn

from sglang_wavefill.deploy.launch import MAX_WORDS, Launch, Reading, Variable, known, unknown
from sglang_wavefill.engines.common.args import UNKNOWN
from sglang_wavefill.errors import CannotTell

from .syntax import Assignment, Output, Parameter, Statement, Text, Word

SPECIAL = re.compile(
    r"BASH\w*|(HOST|OS|MACH)TYPE|HOSTNAME|E?UID|GROUPS|PPID|S?RANDOM|SECONDS|EPOCH\w+|LINENO|IFS"
    r"|OLDPWD|PIPESTATUS|OPT(IND|ERR)|SHLVL|SHELLOPTS|POSIXLY_CORRECT|CDPATH|[_?!$]"
)
"""The variables that bash sets, or that change how it works."""
PIECE_COST = 16


class Exit(Exception):
    """Ends a shell. Its message names the line and the cause."""

    def __init__(self, message: str, status: bool | None = False) -> None:
        super().__init__(message)
        self.status = status


class Expander(ABC):
    def __init__(self, launch: Launch, reading: Reading) -> None:
        """Begin as the shell that `launch` starts, whose words are `$0` and the arguments."""
        reading.spend(len(launch.variables), launch.where)
        filled_in = dict.fromkeys(("PATH", "SHELL"), Variable(unknown(launch.where), launch.where))
        folder = {"PWD": Variable(launch.folder, launch.where)}
        self.variables, self.exported = filled_in | launch.variables | folder, {*launch.variables}
        self.arrays = {"@": launch.words[1:]}
        self.options: set[str] = set()
        self.launch, self.reading, self.folder, self.where = (
            launch,
            reading,
            launch.folder,
            launch.where,
        )
        self.file = ""

    @abstractmethod
    def output_of(self, body: Statement) -> str:
        """Return what `$(body)` gives."""

    def refuse(self, why: str) -> NoReturn:
        raise CannotTell(f"{self.where}: {why}")

    def path(self, name: str) -> str:
        self.reading.spend(len(self.folder + name) * (1 + name.count("/")), self.where)
        return os.path.normpath(os.path.join(self.folder, known(name, "a path")))

    def evaluate(self, assignment: Assignment) -> str | list[str]:
        words = assignment.words
        return self.words(words) if assignment.is_array else "".join(map(self.value, words))

    def store(self, name: str, value: str | list[str], appends: bool = False) -> None:
        changes_kind = name in (self.variables if isinstance(value, list) else self.arrays)
        if changes_kind or SPECIAL.fullmatch(name) or not name.isidentifier():
            self.refuse("this change to a variable is not followed")
        if isinstance(value, list):
            self.arrays[name] = value = self.arrays.get(name, []) * appends + value
        else:
            value = (self._lookup(name) or "") * appends + value
            self.variables[name] = Variable(value, self.where)
            self.exported.update([name] * ("allexport" in self.options))
        self.reading.spend(len(value), self.where)

    def value(self, word: Word) -> str:
        """Expand a word without splitting it, as in an assignment."""
        return "".join(piece.text for piece in self.pieces(word))

    def words(self, words: list[Word]) -> list[str]:
        """Expand and split words. What may be any number of words becomes two unknown ones."""
        fields: list[list[str]] = []
        for word in words:
            fields.append([])
            for text, quoted in self.pieces(word):
                globs = "noglob" not in self.options and re.search(r"[*?]|\[(?!$)", text)
                if quoted:
                    fields[-1].append(text)
                elif UNKNOWN in text or globs:
                    fields[-1].append(text := text if UNKNOWN in text else unknown(self.where))
                    fields.append([text])
                else:
                    first, *rest = re.split(r"[ \t\n]+", text)
                    fields[-1] += [first] * bool(first)
                    fields += ([each] * bool(each) for each in rest)
        if sum(map(bool, fields)) > MAX_WORDS:
            self.refuse(f"this expands to more than {MAX_WORDS} words")
        return ["".join(field) for field in fields if field]

    def pieces(self, word: Word) -> Iterator[Text]:
        for part in word:
            if isinstance(part, Output):
                part = Text(self.output_of(part.body).rstrip("\n"), part.quoted)
            for piece in self._parameter(part) if isinstance(part, Parameter) else [part]:
                self.reading.spend(PIECE_COST + len(piece.text), self.where)
                yield piece

    def _parameter(self, parameter: Parameter) -> Iterator[Text]:
        name, operator, word, quoted = parameter
        if name.rstrip("]")[-1] in "@*":
            if (array := name[:-3] or "@") in self.variables:
                self.refuse(f"{array} is not an array")
            items = self.arrays.get(array, [])
            for index, item in enumerate([" ".join(items)] if "*" in name else items):
                yield from [Text(" ", False)] * bool(index) + [Text(item, quoted)]
            return
        value, action = self._lookup(name), operator[-1:]
        is_set = value is not None
        if value is not None and operator.startswith(":"):
            # Unknown text may be empty, unless some known text goes with it.
            is_set = bool("".join(value.split(UNKNOWN)[::2]) or known(value, f"${name}"))
        if not is_set and (action == "?" or (not action and "nounset" in self.options)):
            raise Exit(f"{self.where}: ${name} is not set, which ends the script")
        if not is_set and action == "=":
            self.store(name, value := self.value(word))
        if action == ("+" if is_set else "-"):
            yield from [Text("", quoted), *self.pieces(word)]
        else:
            yield Text(value or "", quoted)

    def _lookup(self, name: str) -> str | None:
        if name.isdecimal():
            return next(iter(self.launch.words[int(name) : int(name) + 1]), None)
        if name == "#":
            return str(len(self.arrays["@"]))
        if name in ("BASH_SOURCE", "BASH_SOURCE[0]") and self.file:
            return self.file
        if name in self.arrays or SPECIAL.fullmatch(name.partition("[")[0]):
            return unknown(self.where)
        return self.variables[name].text if name in self.variables else None
