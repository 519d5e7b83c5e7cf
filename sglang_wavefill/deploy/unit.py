"""Reads a systemd unit, its drop-ins and its env files as systemd does."""

import glob
import grp
import os
import pwd
import re
import shlex
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from sglang_wavefill.engines.common.args import UNKNOWN
from sglang_wavefill.errors import CannotTell, Failed

from .launch import UNKNOWN_TEXT, Launch, Variable, is_ours, known, read_text, unknown
from .shell.programs import can_be_sure_of
from .wrappers import ASSIGNMENT

UNIT_SYNTAX = re.compile(r"^[ \t]*\[(Unit|Service)\][ \t\r]*$", re.MULTILINE)
# Of two drop-ins with one name, that in the earlier folder counts.
SYSTEM_FOLDERS = "/etc/systemd/system", "/run/systemd/system", "/usr/lib/systemd/system"
USER_FOLDERS = "~/.config/systemd/user", "/etc/systemd/user", "/usr/lib/systemd/user"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
# These keys can change the command, its variables or its files.
NOT_FOLLOWED = re.compile(
    r"(Pass|Unset)Environment|Root(Directory|Image)|Bind\w*Paths|TemporaryFileSystem|PAMName"
    r"|Exec(Condition|SearchPath)|(Assert|Condition)(?!PathExists$)\w+"
)
# We follow these settings, or they cannot keep a server from starting. Any other might.
UNDERSTOOD = re.compile(
    r"(Environment(File)?|Exec(Start(Pre|Post)?|Stop(Post)?|Reload)|\w+PathExists|Requires|BindsTo"
    r"|(Dynamic)?User|Group|(Cache|Logs|Runtime|State|Working)Directory\w*|Restart\w*|Timeout\w*"
    r"|SuccessExitStatus|StartLimit\w+|Kill(Mode|Signal)|SendSIGKILL|Syslog\w+|Nice|OOM\w+|UMask"
    r"|Limit(CORE|MEMLOCK|NOFILE|STACK)|NoNewPrivileges)=.*|Type=(simple|exec|idle)"
    r"|Standard(Output|Error)=(journal|syslog|null|inherit|(append|file|truncate):/.*)"
)
# The other keys of [Unit] only describe it, or say when it starts.
PRECONDITION = re.compile(r"(Assert|Condition)\w+|Requires|Requisite|BindsTo")
OUR_VARIABLE = re.compile(r"WAVEFILL_\w{1,40}=")
MAX_LINE = 1 << 16
_SINGLE, _DOUBLE = r"'([^']*)'", r'"((?:[^"\\]|\\.)*)"'
_ENV_LINE = re.compile(
    rf"[ \t]*(?:[#;][^\n]*|([^=\n]*)(?:=((?:[ \t]*(?:{_SINGLE}|{_DOUBLE}))*)((?:[^\n\\]|\\.)*))?)",
    re.DOTALL,
)
Settings = Mapping[str, list[Variable]]


def read_unit(path: Path) -> Launch:
    """Return the command that a unit starts. It has none of our own variables."""
    of_a_user = "systemd/user" in str(path.absolute().parent)
    settings = _settings([path, *_drop_ins(path, of_a_user)], _specifiers(path, of_a_user))
    for text, where in settings["AssertPathExists"] + settings["ConditionPathExists"]:
        if os.path.exists(known(text, "a path").lstrip("!")) == text.startswith("!"):
            found = f"{text[1:]} exists" if text.startswith("!") else f"{text} is missing"
            raise Failed(f"{where}: {found}, so the unit would not start")
    for text, where in settings["ExecStartPre"]:
        program, *words = text.split()
        if not (text.startswith("-") or can_be_sure_of(os.path.basename(program), words)):
            raise CannotTell(f"{where}: only running it would tell whether this succeeds")
    variables = _variables(settings, of_a_user)
    starts = settings["ExecStart"]
    if len(starts) != 1:
        advice = "A drop-in must clear the unit's own first, with an empty `ExecStart=`"
        count = f"{len(starts)} ExecStart lines, and systemd needs one"
        raise Failed(f"{path} has {count}" + f". {advice}" * bool(starts))
    home = variables.get("HOME", ("/root",))[0]
    folder = ["~" if of_a_user else "/", *(each.text for each in settings["WorkingDirectory"])][-1]
    folder = home if folder.lstrip("-") == "~" else known(folder.lstrip("-"), "the folder")
    if not folder.startswith(("/", "~")):
        raise Failed(f"{path}: systemd refuses a WorkingDirectory that is not absolute")
    if not os.path.isdir(folder):
        raise CannotTell(f"{path}: its WorkingDirectory, {folder}, is not on this machine")
    return Launch(
        _command(starts[0], variables), variables, starts[0].where, folder,
        missing=next(_missing(settings, path, of_a_user), None), doubt=_doubt_about(settings),
    )  # fmt: skip


def read_env_file(text: str, file: str) -> dict[str, Variable]:
    """Return an `EnvironmentFile`'s variables. systemd knows no `export` and expands nothing.

    >>> read_env_file('A = "x y" z # w', "file")["A"].text
    'x yz # w'
    """
    variables, number = {}, 1
    for match in _ENV_LINE.finditer(text := text.replace("\r\n", "\n")):
        where, name = f"{file}, line {number}", (match[1] or "").strip()
        number += match[0].count("\n") + (not match[0])  # Only a line's end matches nothing.
        if match[2] is None or not ASSIGNMENT.fullmatch(f"{name}="):
            if is_ours(name) and not name.lstrip("\ufeff").startswith("#"):
                raise Failed(f"{where} is not NAME=value, so systemd ignores it")
            continue
        if (rest := match[5].strip(" \t")).startswith(("'", '"')):
            raise CannotTell(f"{where}: a quote is not closed")
        parts = re.findall(f"{_SINGLE}|{_DOUBLE}", match[2], re.DOTALL)
        quoted = "".join(a + re.sub(r'\\(?:([$`"\\])|\n)', r"\1", b) for a, b in parts)
        variables[name] = Variable(quoted + re.sub(r"\\(?:(.)|\n)", r"\1", rest), where)
    return variables


def _doubt_about(settings: Settings) -> str | None:
    for key, lines in settings.items():
        if lines and not UNDERSTOOD.fullmatch(f"{key}={lines[-1].text}"):
            return f"{lines[-1].where}: we do not know whether the server runs with this {key[:30]}"
    return None


def _missing(settings: Settings, unit: Path, of_a_user: bool) -> Iterator[str]:
    """Yield a phrase for each thing that the unit needs, and this machine lacks."""

    def texts(*keys: str) -> list[str]:
        return [UNKNOWN_TEXT.sub("?", each.text) for key in keys for each in settings[key]]

    for key, look_up in (("User", pwd.getpwnam), ("Group", grp.getgrnam)):
        for name in texts(key)[-1:]:
            try:
                if not (name.isdigit() or settings["DynamicUser"]):  # systemd takes any number.
                    look_up(name)
            except KeyError:
                yield f"the unit's {key.lower()}, {name}, is not on this machine"
    programs = [text.split()[0].lstrip("+!") for text in texts("ExecStartPre", "ExecStartPost")]
    logs = [text.partition(":")[2] for text in texts("StandardOutput", "StandardError")]
    for path in (*programs, *map(os.path.dirname, logs)):
        if path.startswith("/") and not os.path.exists(path):
            yield f"{path} is not on this machine"
    folders = [unit.parent, *_own_folders(of_a_user)]
    for name in " ".join(texts("Requires", "BindsTo")).split():
        if not any((folder / name).exists() for folder in folders):
            yield f"{name}, which the unit requires, was not found"


def _own_folders(of_a_user: bool) -> list[Path]:
    return [Path(each).expanduser() for each in (USER_FOLDERS if of_a_user else SYSTEM_FOLDERS)]


def _drop_ins(unit: Path, of_a_user: bool) -> list[Path]:
    folders = _own_folders(of_a_user)
    if unit.parent.resolve() not in [folder.resolve() for folder in folders]:
        folders = [unit.parent]
    # `a-b@c.service` also has the drop-ins of `a-b@.service`, `a-.service` and `service`.
    stems = [unit.stem[: mark.end()] for mark in re.finditer("[-@]", unit.stem)]
    names = [unit.name, *(f"{stem}.service" for stem in reversed(stems))]
    places = [folder / f"{name}.d" for folder in folders for name in names]
    places += [folder / "service.d" for folder in folders]
    found = {file.name: file for place in reversed(places) for file in place.glob("*.conf")}
    return [found[name] for name in sorted(found)]


def _specifiers(unit: Path, of_a_user: bool) -> dict[str, str]:
    home = os.path.expanduser("~" if of_a_user else "~root")
    values = {"%": "%", "h": home, "C": f"{home}/.cache"}
    if not unit.stem.endswith("@"):
        values |= {"n": unit.name, "N": unit.stem, "i": unit.stem.partition("@")[2]}
    system = {"C": "/var/cache", "E": "/etc", "L": "/var/log", "S": "/var/lib", "t": "/run"}
    return values if of_a_user else values | system


def _settings(files: list[Path], specifiers: Mapping[str, str]) -> Settings:
    """Return the lines of each setting that systemd takes, with their specifiers filled in."""
    settings: dict[str, list[Variable]] = defaultdict(list)
    for file in files:
        section = ""
        for line, where in _lines(file):
            key, equals, value = (part.strip() for part in line.partition("="))
            home = "[Unit]" if PRECONDITION.fullmatch(key) else "[Service]"
            if line.startswith("["):
                section = line
            elif section != home or not equals:
                if key.startswith(("Environment", "Exec")):
                    raise Failed(f"{where} is not a setting under [Service], so systemd ignores it")
            elif OUR_VARIABLE.search(line) and not key.startswith(("Environment", "Exec")):
                raise Failed(f"{where} does not begin with `Environment=`, so systemd ignores it")
            elif NOT_FOLLOWED.fullmatch(key):
                raise CannotTell(f"{where}: {key} is not followed")
            elif value:
                parts = re.split("%(.)", value)
                parts[1::2] = (specifiers.get(letter, unknown(where)) for letter in parts[1::2])
                settings[key].append(Variable("".join(parts), where))
            else:
                settings[key].clear()
    return settings


def _lines(file: Path) -> Iterator[Variable]:
    """Yield a unit's lines, with continued ones joined. A comment does not end a continued line."""
    parts: list[str] = []
    lines = re.split(r"\r?\n", read_text(file).removeprefix("\ufeff"))
    for number, line in enumerate([*lines, ""], 1):
        if line.lstrip().startswith(("#", ";")):
            continue
        if not parts:
            where = f"{file}, line {number}"
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield Variable(" ".join(parts).strip(), where)
            parts = []


def _variables(settings: Settings, of_a_user: bool) -> dict[str, Variable]:
    variables = {"PATH": Variable(SYSTEM_PATH, "systemd")}
    for user, where in settings["User"] + [Variable("", "systemd")] * of_a_user:
        values = {"HOME": os.path.expanduser(f"~{user}"), "USER": user or unknown(where)}
        variables |= {name: Variable(value, where) for name, value in values.items()}
    for kind in ("Cache", "Logs", "Runtime", "State"):
        for _, where in settings[f"{kind}Directory"]:
            variables[f"{kind.upper()}_DIRECTORY"] = Variable(unknown(where), where)
    for line in settings["Environment"]:
        for word in _words(line):
            if not (match := ASSIGNMENT.fullmatch(word)):
                raise Failed(f"{line.where}: systemd ignores a word here. Quote all of NAME=value")
            variables[match[1]] = Variable(match[2], line.where)
    for text, where in settings["EnvironmentFile"]:
        if not (pattern := known(text, "a path").removeprefix("-")).startswith("/"):
            raise Failed(f"{where}: systemd ignores a path that is not absolute")
        with suppress(FileNotFoundError):  # A folder that we may not enter is not a missing file.
            os.stat(pattern)
        files = sorted(filter(os.path.isfile, glob.glob(pattern)))
        if not files and not text.startswith("-"):
            raise Failed(f"{where}: {pattern} is missing, so the unit would not start")
        for file in files:
            variables |= read_env_file(read_text(file), file)
    return variables


def _command(start: Variable, variables: Mapping[str, Variable]) -> list[str]:
    """Return an `ExecStart`'s words. Only a lone `$NAME` is split, and no shell reads them."""
    program, *given = _words(start._replace(text=start.text.lstrip("-+!"))) or [""]
    if program.startswith(("@", ":")):
        raise CannotTell(f"{start.where}: the prefix {program[0]} is not followed")
    if not re.fullmatch(r"/.+|[^/=$]+", program, re.DOTALL):
        raise Failed(f"{start.where}: systemd needs a program's name or full path first")
    if "/" not in program:  # systemd looks in its own folders, whatever PATH the unit sets.
        program = shutil.which(program, path=SYSTEM_PATH) or f"/usr/bin/{program}"

    def value(name: str | None) -> str:
        text = "$" if name is None else variables.get(name, ("",))[0]
        sizes.append(sizes[-1] + len(text))
        if sizes[-1] > MAX_LINE:
            raise CannotTell(f"{start.where}: it expands to too much text")
        return text

    words, sizes = [program], [0]
    for word in given:
        if re.match(r"\$[^{$]", word):
            words += _words(start._replace(text=value(word[1:])))
        else:
            words.append(re.sub(r"\$\$|\$\{([^}:]*)\}", lambda match: value(match[1]), word))
    return words


def _words(line: Variable) -> list[str]:
    if len(text := line.text) > MAX_LINE:
        raise CannotTell(f"{line.where} is longer than {MAX_LINE} characters")
    if "\\" in (text if "'" in text else text.replace('\\"', "")):
        raise CannotTell(f"{line.where}: a backslash is not followed here")
    try:  # Unknown text has spaces of its own.
        words = shlex.split(UNKNOWN_TEXT.sub(UNKNOWN, text))
    except ValueError:
        raise Failed(f"{line.where}: a quote is not closed") from None
    return [word.replace(UNKNOWN, unknown(line.where)) for word in words]
