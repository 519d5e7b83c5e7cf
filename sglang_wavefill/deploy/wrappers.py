"""Looks through the programs that only start another: `env`, `docker run`, `uv run` and so on."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sglang_wavefill.engines.common.args import UNKNOWN
from sglang_wavefill.engines.registry import ENGINES, entry_point_of
from sglang_wavefill.errors import CannotTell

from .installation import why_not_found
from .launch import Launch, Reading, Variable, known, unknown

ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
Options = list[tuple[str, str]]


class Wrapper(NamedTuple):
    """A program's options that we know. Each field is a pattern."""

    switches: str = ""
    valued: str = ""


WRAPPERS = {
    "env": Wrapper("-i|--ignore-environment", "-u|--unset"),
    "nice": Wrapper(valued="-n"),
    "nohup": Wrapper(),
    "numactl": Wrapper(
        "-l|--localalloc", "-[CNimp]|--(cpunodebind|interleave|membind|physcpubind|preferred)"
    ),
    "stdbuf": Wrapper("-[eo][L0]"),
    "taskset": Wrapper(valued="-c|--cpu-list"),
    "uv run": Wrapper(
        "-q|--(active|frozen|locked|no-dev|no-project|no-sync|offline|quiet)",
        "-p|--(extra|group|project|python|with)",
    ),
    "docker run": Wrapper(
        "-[dit]+|--(detach|init|interactive|privileged|rm|tty)",
        "-[elmpuvw]|--(add-host|cap-add|cpus|cpuset-cpus|cpuset-mems|device|entrypoint|env|env-file"
        "|gpus|group-add|hostname|ipc|label|log-driver|log-opt|memory|name|net|network|pid|publish"
        "|pull|restart|runtime|security-opt|shm-size|stop-timeout|ulimit|user|volume|workdir)",
    ),
}


def unwrapped(launch: Launch, reading: Reading) -> Launch:
    """Return the command that `launch` comes to, past any wrappers.

    >>> unwrapped(Launch("numactl -N 0 env A=1 vllm serve".split(), {}), Reading()).exported
    {'A': '1'}
    """
    first, *rest = launch.words
    program = os.path.basename(first)
    name = f"{program} run" if rest[:1] == ["run"] and program in ("docker", "uv") else program
    if name not in WRAPPERS:
        return launch
    reading.spend(len(launch.variables) + len(rest), launch.where)
    options, words = _split_options(name, rest[" " in name :], launch.where)
    variables = dict(launch.variables)
    if name == "env":
        for option, value in options:
            variables = variables if option in ("-u", "--unset") else {}
            variables.pop(known(value, "a name"), None)
        while words and (match := ASSIGNMENT.fullmatch(words[0])):
            variables[match[1]], words = Variable(match[2], launch.where), words[1:]
    elif name == "uv run":
        variables["PATH"] = Variable(_path_under_uv(launch, dict(options)), launch.where)
    if not words:
        return launch
    missing = launch.missing or why_not_found(launch)
    inner = replace(launch, words=words, variables=variables, missing=missing)
    return unwrapped(
        _in_container(inner, options, reading) if program == "docker" else inner, reading
    )


def _split_options(name: str, words: list[str], where: str) -> tuple[Options, list[str]]:
    options, rest = [], words[::-1]
    while rest and rest[-1].startswith("-") and (word := rest.pop()) != "--":
        option, equals, value = word.partition("=")
        if re.fullmatch(WRAPPERS[name].valued, option) and rest:
            options.append((option, value if equals else rest.pop()))
        elif re.fullmatch(WRAPPERS[name].switches, word):
            options.append((word, ""))
        else:
            raise CannotTell(f"{where}: the option {option[:30]} of `{name}` is not followed")
    return options, rest[::-1]


def _path_under_uv(launch: Launch, options: dict[str, str]) -> str:
    """Return the PATH that `uv run` gives, which begins with its project's `.venv`."""
    path, start = launch.exported.get("PATH", ""), Path(launch.folder, options.get("--project", ""))
    chooses = options.keys() & {"--active", "--no-project", "-p", "--python", "--with"}
    if chooses or "UV_PROJECT_ENVIRONMENT" in launch.variables or UNKNOWN in str(start):
        return unknown(launch.where)
    for folder in (start, *start.parents):
        if os.path.isdir(folder / ".venv"):
            return f"{folder}/.venv/bin{os.pathsep}{path}"
    return path


def _in_container(launch: Launch, options: Options, reading: Reading) -> Launch:
    """Return the command that an image runs, with only the variables that are passed to it."""
    (image, *words), where = launch.words, launch.where
    repository = known(image, "the image's name").removeprefix("docker.io/").partition(":")[0]
    entry = entry_point_of(repository)
    from_files, given, mounts, folder = [], [], {}, "/"
    for option, value in options:
        if option in ("-e", "--env"):
            given.append(value)
        elif option == "--env-file":
            text = reading.read(os.path.join(launch.folder, known(value, option)), where)
            lines = map(str.lstrip, text.splitlines())
            from_files += [line for line in lines if line and not line.startswith("#")]
        elif option in ("-v", "--volume") and value.startswith(("/", ".")) and ":" in value:
            outer, inner = value.split(":")[:2]
            mounts[inner] = os.path.join(launch.folder, outer)
        elif option in ("-w", "--workdir"):
            folder = value
        elif option == "--entrypoint":
            entry = (value,) if value else ()
    variables = {}
    for setting in (*from_files, *given):
        name, equals, value = setting.partition("=")
        if re.search(r"\s", known(name, "a variable's name")):
            raise CannotTell(f"{where}: docker takes no space or `export` in a variable's name")
        if equals or name in launch.variables:
            variables[name] = Variable(value, where) if equals else launch.variables[name]
    command = [*entry, *words]
    if not command or command[0].startswith("-"):
        raise CannotTell(f"{where}: the entry point of {repository} is not known")
    detached = any(re.fullmatch("-[it]*d[it]*|--detach", option) for option, _ in options)
    reading.in_container = True
    return Launch(
        command, variables, where, folder, mounts, detached, launch.from_file,
        missing=launch.missing, doubt=launch.doubt or _doubt_about(repository, options, where),
    )  # fmt: skip


def _doubt_about(repository: str, options: Options, where: str) -> str | None:
    if any(repository == engine.command.launcher.image for engine in ENGINES.values()):
        return f"{where}: {repository} is published without wavefill. We ship a Dockerfile over it"
    if not any(option in ("--gpus", "--runtime", "--device") for option, _ in options):
        return f"{where}: without --gpus, only docker's own settings could give the container a GPU"
    return None
