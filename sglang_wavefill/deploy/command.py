"""Finds the command and the variables that a server would start with, from the operator's files."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from sglang_wavefill.deploy.shell.assignments import assignments_in, positionals
from sglang_wavefill.deploy.shell.reader import Shell
from sglang_wavefill.deploy.shell.scope import Launch, Scope, Variable
from sglang_wavefill.engines.common.args import UNKNOWN
from sglang_wavefill.engines.registry import QUOTED_LAUNCH, launch_end, names_wavefill
from sglang_wavefill.errors import BadInput

from .files import UNIT_SYNTAX, UnitEntry, command_of, read_env_file, unit_settings

MAX_FILE_CHARACTERS = 1 << 20
SHEBANG = re.compile(rb"#!.*\b(ba|z|da)?sh\b")
# A file that matches this is a script, since an env file cannot hold these.
SHELL_SYNTAX = re.compile(
    r"\A#!|^[ \t]*(source|\.|if|set|unset|exec|cd)[ \t]|^[ \t]*export[ \t]+\w+=\S*[ \t]+\w+="
    rf"|^[^#\n]*(sglang\.launch_server|{QUOTED_LAUNCH.pattern})",
    re.MULTILINE,
)
# Scripts name their own folder in this way.
OWN_FOLDER = r"^\$\(.*\bdirname .*\)/"


def read_launch(files: Sequence[Path], command: Sequence[str]) -> tuple[Launch, Scope]:
    """Return the launch that `files` and `command` lead to, and all that reading them found.

    `command` is a serve command, a script with its arguments, or arguments to add to one.
    """
    reader = _Reader()
    scope = reader.scope
    for file in files:
        reader.read(file.expanduser())
    if not (end := launch_end(command)) and (index := _script_in(command)) is not None:
        scope.variables |= assignments_in(command[:index], "the command")
        scope.variables |= positionals(command[index + 1 :])
        scope.programs.append(command[index])
        reader.read(Path(command[index]))
        command = command[index + 1 :] if not scope.launches else []
    if end or not scope.launches:
        # With no command to say otherwise, these files are loaded whole into the environment.
        variables = {n: v._replace(exported=True) for n, v in scope.variables.items()}
        variables |= assignments_in(command[: end or 0], "the command")
        return Launch(list(command), variables), scope
    launch = max(reversed(scope.launches), key=_preference)
    if len(scope.launches) > 1:
        scope.warnings.append(f"of {len(scope.launches)} serve commands, {launch.where} is checked")
    launch.words += command
    return launch, scope


class _Reader:
    """Reads env files, scripts and units into one `Scope`, and follows what they include."""

    def __init__(self) -> None:
        self.scope = Scope()
        self.scope.variables |= positionals([])
        self._shell = Shell(self.scope, self._include)
        self._open: list[Path] = []

    def read(self, path: Path, sourced: bool = False) -> None:
        """Read one file, as a unit, a script or an env file, whichever it looks like."""
        text, has_crlf = _text_of(path)
        self._open.append(path.resolve())
        if text.startswith("#!") and not sourced:
            self.scope.programs.append(str(path))
        if UNIT_SYNTAX.search(text):
            self._read_unit(text, path)
        elif sourced or path.suffix.lower() in (".sh", ".bash") or SHELL_SYNTAX.search(text):
            self._shell.read(text, str(path))
            if has_crlf:
                self.scope.warnings.append(f"{path} has Windows line ends, which a shell misreads")
        else:
            read_env_file(text, str(path), self.scope, by_systemd=len(self._open) > 1)
        self._open.pop()

    def _read_unit(self, text: str, path: Path) -> None:
        """Read a unit with its drop-ins: variables, the files that override them, the command."""
        drop_ins = sorted(path.with_name(f"{path.name}.d").glob("*.conf"))
        settings = unit_settings({path: text, **{each: _text_of(each)[0] for each in drop_ins}})
        for user in settings["User"]:  # This user's Hugging Face cache holds the model.
            home = os.path.expanduser(f"~{user.value}")
            self.scope.variables["HOME"] = Variable(home, user.where)
        for entry in settings["Environment"]:
            self.scope.variables |= assignments_in(entry.words(), entry.where)
        for entry in settings["EnvironmentFile"]:
            needed = not re.search(r"^-|[%*]", entry.value)
            self._include(entry.value.removeprefix("-"), entry.where, sourced=False, needed=needed)
        for entry in settings["ExecStart"]:
            self._read_exec_start(entry)

    def _read_exec_start(self, entry: UnitEntry) -> None:
        self.scope.programs.append(entry.file)
        words, unset = command_of(entry, self.scope.variables)
        if launch_end(words) or any(map(QUOTED_LAUNCH.search, words)):
            self._shell.read("\n" * (entry.line - 1) + shlex.join(words), entry.file)
        elif words:
            script = _script_in(words) or 0
            self.scope.variables |= assignments_in(words[:script], entry.where)
            self.scope.variables |= positionals(words[script + 1 :])
            self._include(words[script], entry.where)
        for launch in self.scope.launches:
            launch.unset += unset

    def _include(self, name: str, where: str, sourced: bool = True, needed: bool = False) -> None:
        """Read the file that `where` refers to. If it is `needed`, its absence is a problem."""
        shown = name.replace(UNKNOWN, "")
        # A relative path is from the folder that it is run in, which is often its own.
        path = Path(os.path.expanduser(shown))
        path = path if path.is_file() else self._open[-1].parent / re.sub(OWN_FOLDER, "", shown)
        if not name or path.name == "activate" or path.resolve() in self._open:
            return
        if path.is_file():
            self.read(path, sourced)
        elif needed:
            self.scope.problems.append(f"{where}: {shown} is missing, so the unit would not start")
        else:
            self.scope.warnings.append(f"{where}: {shown} was not found. Give it as an --env-file")


def _text_of(path: Path) -> tuple[str, bool]:
    """Return a file's text, and whether it has Windows line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text, ends = file.read(MAX_FILE_CHARACTERS + 1), file.newlines
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text") from None
    if len(text) > MAX_FILE_CHARACTERS:
        raise BadInput(f"{path} is longer than {MAX_FILE_CHARACTERS} characters")
    if UNKNOWN in text:
        raise BadInput(f"{path} is not UTF-8 text")
    return text, "\r\n" in (ends or "")


def _script_in(command: Sequence[str]) -> int | None:
    """Return the index of the shell script that a command runs, if it runs one.

    A script comes before any of its own options, and perhaps after `bash` or `env A=1`.
    """
    for index, word in enumerate(command):
        if word.startswith("--"):
            break
        if os.path.isfile(word):
            with open(word, "rb") as file:
                if word.endswith(".sh") or SHEBANG.match(file.readline(200)):
                    return index
    return None


def _preference(launch: Launch) -> tuple[bool, bool]:
    """Rank one of a script's launches: first those that decode, then those with our flag."""
    values = [word.rpartition("=")[2] for word in launch.words]
    return "prefill" not in values, any(map(names_wavefill, values))
