"""Finds the command and the variables that a server would start with, from the operator's files."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from sglang_wavefill.engines.registry import launch_end, starts_an_engine
from sglang_wavefill.errors import BadInput, CannotTell, Failed
from sglang_wavefill.settings import PREFIX

from .launch import CALLER, Launch, Reading, Started, Variable, known, read_text
from .shell.expansion import Exit
from .shell.programs import Status
from .shell.reader import Shell
from .unit import UNIT_SYNTAX, read_env_file, read_unit
from .wrappers import ASSIGNMENT, unwrapped

SHEBANG = re.compile(r"#! *(?:\S*/env +)?(?:\S*/)?(bash|dash|sh)(?: +(-\w+))? *\r?\n")
# A file of only such lines is read as systemd would read it. Any other needs a shell.
PLAIN_LINE = re.compile(r"\s*([#;].*|\w+\s*=[^$`#(\\]*)?")
CHANGES_NO_FILE = re.compile(r"(docker (kill|pull|rm|stop)|nvidia-smi|pgrep|pkill|wavefill check) ")
# scripts/serve counts failed starts in the file that this names. We check a first start.
ATTEMPTS_VARIABLE = "SERVE_ATTEMPTS"


def read_launch(
    files: Sequence[Path], command: Sequence[str], environment: Mapping[str, str] = os.environ
) -> Launch:
    """Return the launch that `files` and `command` lead to.

    `command` is a serve command, a script with its arguments, or arguments to add to one.
    Raises `Failed` if no server would start, and `CannotTell` where that is not known.
    """
    launch = Launch([], {name: Variable(text, CALLER) for name, text in environment.items()})
    only_arguments = not command or command[0].startswith("-")
    try:
        for number, file in enumerate(files, 1):
            launch = _after_file(launch, Path(os.path.expanduser(file)))
            if launch.words and (number < len(files) or not only_arguments):
                raise BadInput(f"{file} starts a server, so only its arguments may follow it")
        if only_arguments:
            return replace(launch, words=[*launch.words, *command])
        words = ["env"] * bool(ASSIGNMENT.fullmatch(command[0])) + list(command)
        return _follow(replace(launch, words=words))
    except RecursionError:
        raise CannotTell("the script nests too deeply") from None


def _after_file(launch: Launch, path: Path) -> Launch:
    """Read a unit, a script or an env file, whichever its content shows it to be."""
    text = read_text(path)
    if UNIT_SYNTAX.search(text) or path.suffix == ".service":
        return _follow(replace(read_unit(path), from_file=True), by_systemd=True)
    is_plain = all(map(PLAIN_LINE.fullmatch, text.removeprefix("\ufeff").splitlines()))
    if is_plain and not text.startswith("#!") and not launch_end(text.split()):
        return replace(launch, variables=launch.variables | read_env_file(text, str(path)))
    script = replace(launch, words=[str(path)], where=str(path), from_file=True)
    shell = Shell(script, reading := Reading(), _start)
    with suppress(Started):
        _run_shell(shell, text, str(path), by_first_line=True)
    if reading.ran_a_program or reading.last_exit:
        return _server_of(reading)
    return replace(launch, variables=shell.variables)  # It only sets variables, as an env file.


def _follow(launch: Launch, by_systemd: bool = False) -> Launch:
    variables = {n: each for n, each in launch.variables.items() if n != ATTEMPTS_VARIABLE}
    (reading := Reading()).note_settings(variables)
    with suppress(Started):
        _start(replace(launch, variables=variables), reading)
    if by_systemd and reading.server and reading.in_background:
        doubt = "puts the server in the background, so the unit may end at once"
        return replace(reading.server, doubt=f"{reading.server.where} {doubt}")
    return _server_of(reading)


def _server_of(reading: Reading) -> Launch:
    if reading.server:
        return reading.server
    if reading.other_program:
        raise CannotTell(reading.other_program)
    raise Failed(f"no server would start: {reading.last_exit or 'there is no serve command'}")


def _start(launch: Launch, reading: Reading) -> Status:
    """Follow a command that starts a program: an engine, a shell, a script, or another."""
    launch = unwrapped(launch, reading)
    (name, *arguments), where = launch.words, launch.where
    program = os.path.basename(known(name, "the program's name"))
    if starts_an_engine(launch.words):
        if reading.server:
            raise CannotTell(f"{where} starts a second server, after {reading.server.where}")
        lost = {n: each for n, each in reading.settings.items() if n not in launch.variables}
        reading.server = replace(launch, lost=lost)
        if launch.detached:
            reading.in_background = True
            return True
        raise Started
    if "check" in arguments[:3] and "--at-start" in arguments:  # This check stands in for it.
        return True
    if CHANGES_NO_FILE.match(" ".join([program, *arguments[:1], ""])):
        return None
    if program in ("bash", "dash", "sh") or _is_script(launch):
        return _start_shell(launch, reading)
    if name.startswith(PREFIX):
        raise Failed(f"{where}: `{name.partition('=')[0]}` is run as a command")
    is_missing = "/" in name and not os.path.exists(launch.path_here(name) or "/")
    runs = arguments[1] if arguments[:1] == ["-m"] and arguments[1:] else program.split("=")[0]
    why = f"{name} was not found" if is_missing else f"`{runs}` is not a launcher that we know"
    reading.other_program = f"{where}: {why}"
    if launch_end(launch.words):
        raise CannotTell(reading.other_program)
    return None


def _is_script(launch: Launch) -> bool:
    path = launch.path_here(name := launch.words[0])
    if "/" not in name or not path or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        has_shebang = SHEBANG.match(file.readline(200).decode(errors="replace"))
    if launch.from_file and has_shebang and not os.access(path, os.X_OK):
        raise Failed(f"{launch.where}: {name} is not executable")
    return bool(has_shebang) or (name.endswith(".sh") and not launch.from_file)


def _start_shell(launch: Launch, reading: Reading) -> Status:
    program, options, words, text = os.path.basename(launch.words[0]), [], launch.words, None
    if is_shell := program in ("bash", "dash", "sh"):
        options = [*takewhile(re.compile(r"-\w+").fullmatch, words[1:])]
        words = words[1 + len(options) :]
        if not words or words[0].startswith(("-", "+")):
            raise CannotTell(f"{launch.where}: this way to start `{program}` is not followed")
        if options and options[-1].endswith("c"):
            text, words = known(words[0], "the shell's command"), words[1:] or [program]
            options[-1:] = [options[-1][:-1]] * (options[-1] != "-c")
    from_file = launch.from_file or text is None
    shell = Shell(replace(launch, words=words, from_file=from_file), reading, _start)
    shell.set_options(options)
    shell.options |= {"posix"} if program in ("dash", "sh") else set()
    if text is not None:
        return _run_shell(shell, text, "")
    text = reading.read(shell.path(words[0]), launch.where)
    return _run_shell(shell, text, words[0], by_first_line=not is_shell)


def _run_shell(shell: Shell, text: str, file: str, by_first_line: bool = False) -> Status:
    if by_first_line and text.startswith("#!"):
        if not (shebang := SHEBANG.match(text)):
            raise CannotTell(f"{file} is not a script for bash or sh")
        shell.set_options([shebang[2]] if shebang[2] else [])
        shell.options |= {"posix"} if shebang[1] != "bash" else set()
    try:
        return shell.run_text(text, file)
    except Exit as end:
        shell.reading.last_exit = str(end)
        return end.status
