"""Follows a script's statements, line by line. Nothing in the script is ever run."""

import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from sglang_wavefill.deploy.launch import (
    UNKNOWN_TEXT,
    Launch,
    Reading,
    Started,
    Variable,
    known,
    unknown,
)
from sglang_wavefill.errors import Failed

from .expansion import SPECIAL, Exit, Expander
from .programs import HARMLESS, Status, decide, harmless_status, negated, run_harmless
from .syntax import Command, Compound, Parser, Statement, Text, Word

OPTIONS = {"a": "allexport", "e": "errexit", "f": "noglob", "u": "nounset", "x": "xtrace"}
OPTIONS |= {"E": "errtrace"}
BASH_ONLY = re.compile(r"\[\[|\w=\(|\w\+=|\$'|&>|\|&|\[[@*]\]| == |BASH_|\bsource |pipefail")
# These can change the shell that calls them. Other programs cannot.
BUILTIN = re.compile(
    r"[.:[]|alias|break|builtin|cd|command|conda|continue|declare|enable|eval|exit|export|getopts"
    r"|hash|kill|let|local|(micro)?mamba|mapfile|module|popd|pushd|read(array|only)?|return|set"
    r"|shift|shopt|source|trap|typeset|unset"
)


class Shell(Expander):
    """One bash process, as far as it can be known without running any program."""

    def __init__(
        self, launch: Launch, reading: Reading, start: Callable[[Launch, Reading], Status]
    ) -> None:
        """`start` is called for each program that the script starts."""
        super().__init__(launch, reading)
        self._start, self._output = start, ""
        self._substituted: Status = True

    def set_options(self, words: list[str]) -> list[str]:
        """Apply the options of `set` or of `bash`, and return the words after them."""
        rest = words.copy()
        while rest and rest[0].startswith(("-", "+")):
            word = rest.pop(0)
            for letter in word[1:] or "-":
                name = rest.pop(0) if letter == "o" and rest else OPTIONS.get(letter, "")
                if name not in (*OPTIONS.values(), "pipefail"):
                    self.refuse(f"the shell's option {word[:20]} is not followed")
                (self.options.add if word[0] == "-" else self.options.discard)(name)
        return rest

    def run_text(self, text: str, file: str) -> Status:
        """Follow a script. With no `file`, it is the argument of `bash -c`."""
        if "\r\n" in text:
            raise Failed(f"{file or self.where} has Windows line ends, which a shell misreads")
        if "posix" in self.options and (match := BASH_ONLY.search(re.sub("(?m)^#.*", "", text))):
            self.refuse(f"`{match[0].strip()}` needs bash, but {file or 'it'} is run by sh")
        status: Status = True
        outer, self.file = self.file, file
        for line in Parser(text, file or self.where, numbered=bool(file)).lines():
            status = self._run(line)
        self.file = outer
        return status

    def output_of(self, body: Statement) -> str:
        folder, pwd = self.folder, self.variables.get("PWD")
        match body:
            case Compound(_, "&&", [Command(words=[[Text("cd")], *_]) as first, second]) if pwd:
                self._command(first)  # Scripts find their own folder in this way.
                status = self._in_subshell(second)
                self.folder, self.variables["PWD"] = folder, pwd
            case _:
                status = self._in_subshell(body)
        self._substituted = status
        return self._output

    def _run(self, statement: Statement, tested: bool = False) -> Status:
        """Follow a statement. If something has `tested` its status, `set -e` does not apply."""
        self.where = statement.where
        status: Status = True
        match statement:
            case Compound(_, ";", parts):
                for part in parts:
                    status = self._run(part, tested)
                return status
            case Compound(_, "!", [part]):
                return negated(self._run(part, tested=True))
            case Compound(where, "&&" | "||" | "if" as kind, [test, first, *second]):
                if (holds := self._run(test, tested=True)) is None:
                    if kind == "||" and _only_prints(first):
                        return self._run(first, tested)
                    self.where = where
                    self.refuse("only running this test would tell whether it holds")
                if holds == (kind != "||"):
                    return self._run(first, tested)
                return self._run(second[0], tested) if second else holds or kind == "if"
            case Compound(_, "&", [part]):
                try:
                    self._in_subshell(part)
                except Started:
                    self.reading.in_background = True
            case Compound(_, "[[", [Command(words=words)]):
                status = self._double_brackets(words)
            case Compound():
                status = self._in_subshell(statement)
            case Command():
                status = self._command(statement)
        if "errexit" in self.options and not tested and not status:
            self.where = statement.where
            if status is None:
                self.refuse("only running it would tell whether `set -e` ends the script here")
            raise Exit(f"{self.where} fails, which under `set -e` ends the script")
        return status

    def _in_subshell(self, statement: Statement) -> Status:
        """Follow a program or a pipeline of them, which may not change the shell's state."""
        if isinstance(statement, Compound) and statement.kind == "|":
            statuses = [*map(self._in_subshell, statement.parts)]
            counted = statuses if "pipefail" in self.options else statuses[-1:]
            return False if False in counted else None if None in counted else True
        before = self.variables.copy()
        self.reading.spend(len(before), self.where)
        if isinstance(statement, Command) and statement.words:
            with suppress(Exit):
                status = self._command(statement, in_subshell=True)
                if self.variables == before:
                    return status
        self.refuse("a subshell is followed only if it just runs programs")

    def _double_brackets(self, words: list[Word]) -> Status:
        match words:
            case [[Text("!", False)], *rest]:
                return negated(self._double_brackets(rest))
            case [left, [Text("=" | "==" | "!=" as test, False)], right]:
                text, pieces = known(self.value(left), "its test"), [*self.pieces(right)]
                if any(re.search(r"[\[\\(]", each.text) for each in pieces if not each.quoted):
                    return None
                pattern = "".join(glob.escape(text) if quoted else text for text, quoted in pieces)
                self.reading.spend(100 * len(pattern), self.where)  # It is compiled.
                return fnmatchcase(text, known(pattern, "its test")) == (test != "!=")
        return decide(self, [*map(self.value, words)])

    def _command(self, command: Command, in_subshell: bool = False) -> Status:
        self._substituted, words = True, self.words(command.words)
        name, exports = words[0] if words else "", command.words[:1] == [[Text("export", False)]]
        for target in map(self.value, command.targets):
            path = self.path(UNKNOWN_TEXT.sub("_", target))
            self.reading.require_folder(os.path.dirname(path) if target else "", self.where)
            if os.path.isdir(path) and not self.reading.in_container:
                self.refuse(f"{path} is a folder, and cannot take a command's output")
            self.reading.written.add(path)
        if BUILTIN.fullmatch(name) and (in_subshell or (command.assignments and not exports)):
            self.refuse(f"`{name}` is not followed in a subshell, or after a variable")
        if exports:
            return self._export(command, words[1:])
        outer = self.variables, self.exported
        if words and command.assignments:  # They last only for this command.
            self.reading.spend(len(self.variables), self.where)
            self.variables = self.variables.copy()
            self.exported = self.exported | {each.name for each in command.assignments}
        for assignment in command.assignments:
            self.store(assignment.name, self.evaluate(assignment), assignment.appends)
        try:
            return self._dispatch(words, command) if words else self._substituted
        finally:
            self.variables, self.exported = outer

    def _export(self, command: Command, words: list[str]) -> Status:
        """Apply `export`, which expands all of its values before it sets any."""
        changes = [(each.name, self.evaluate(each), each.appends) for each in command.assignments]
        for name, equals, value in (word.partition("=") for word in words):
            if not name:
                raise Failed(f"{self.where}: a shell allows no space before `=`")
            if not known(name, "the names").isidentifier() or (equals and command.assignments):
                self.refuse("this `export` is not followed")
            changes += [(name, value, False)] if equals else []
            self.exported.add(name)
        for name, new, appends in changes:
            self.store(name, new, appends)
            self.exported.add(name)
        return True

    def _dispatch(self, words: list[str], command: Command) -> Status:
        name, *rest = words
        self._output = unknown(self.where)
        match words:
            case [":" | "true" | "false", *_] | ["exec"]:
                return name != "false"
            case ["test", *test] | ["[", *test, "]"]:
                return decide(self, test)
            case ["exit"] | ["exit", _]:
                status = {"0": True, "1": False}.get("".join(rest))
                raise Exit(f"{self.where} exits", status)
            case ["set", *options] if not self.set_options(options):
                return True
            case ["unset", *names] if all(
                n.isidentifier() and not SPECIAL.fullmatch(n) for n in names
            ):
                for each in names:
                    self.variables.pop(each, None)
                    self.arrays.pop(each, None)
                    self.exported.discard(each)
                return True
            case ["cd", folder] | ["cd", "--", folder] if folder and not folder.startswith("-"):
                self.folder = self.reading.require_folder(self.path(folder), self.where)
                self.variables["PWD"] = Variable(self.folder, self.where)
                return True
            case ["." | "source", file] if "/" in file or "posix" not in self.options:
                return self._source(file)
            case _ if BUILTIN.fullmatch(name) or words[:2] == ["printf", "-v"]:
                self.refuse(f"this `{name}` is not followed")
        self.reading.ran_a_program = True
        if name in HARMLESS:
            status, output = harmless_status(self, words), run_harmless(self, words)
            self._output = self._output if command.targets else output
            self.reading.in_background &= name != "wait"
            return status
        self.reading.spend(len(self.variables), self.where)
        self.reading.note_settings(self.variables)
        passed = {n: each for n, each in self.variables.items() if n in self.exported}
        program = rest if name == "exec" else words
        launch = replace(
            self.launch, words=program, variables=passed, where=self.where, folder=self.folder
        )
        status = self._start(launch, self.reading)
        if name == "exec":
            raise Exit(f"{self.where} ends the script", status)
        return status

    def _source(self, name: str) -> Status:
        text = self.reading.read(self.path(name), self.where)
        if not name.endswith("bin/activate") or re.search("WAVEFILL_|SGLANG_|VLLM_|HF_", text):
            return self.run_text(text, name)
        # These two are all that a virtual environment changes.
        path = self.variables["PATH"].text if "PATH" in self.variables else ""
        self.store("PATH", os.path.dirname(self.path(name)) + os.pathsep + path)
        self.store("VIRTUAL_ENV", unknown(self.where))
        self.exported.add("PATH")
        return True


def _only_prints(statement: Statement) -> bool:
    """Return whether a statement is `true` or an `echo` of plain text, as after `pkill x ||`."""
    match statement:
        case Command(_, [], [[Text("true" | ":" | "echo")], *rest]):
            return all(isinstance(part, Text) for word in rest for part in word)
    return False
