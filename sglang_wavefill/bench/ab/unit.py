"""Switches a systemd unit between arms with a drop-in, and puts it back as it was."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ...errors import BadInput, Failed
from ...serving.arguments import FLAGS_VARIABLE
from .arms import Arm
from .hosts import Urls, require_free_port

# Drop-ins apply in the order of their names. Those under /run do not outlast a reboot.
STEM = "zz-wavefill-ab"
RUNNING = ("active", "activating", "reloading")


class SystemdUnit:
    restarts = True
    advice = (
        f"The unit's command or script must pass ${FLAGS_VARIABLE} to SGLang, and must not set the "
        "flag or the arm's variables itself"
    )

    def __init__(self, name: str, user: bool, flags: Sequence[str], urls: Urls) -> None:
        if not re.fullmatch(r"\w[\w@:.\\-]*", name, re.ASCII):
            raise BadInput(f"--unit {name} is not a unit's name, such as sglang.service")
        self._name = name.removesuffix(".service") + ".service"
        self._scope, self._flags, self._urls = ["--user"] * user, flags, urls
        runtime = Path(os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}"))
        root = runtime / "systemd/user" if user else Path("/run/systemd/system")
        self._drop_in = root / f"{self._name}.d" / f"{STEM}.conf"
        self._variables = self._drop_in.with_suffix(".env")

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        state = self._show()
        if state["LoadState"] != "loaded":
            raise BadInput(f"systemd has no usable {self._name}: it is {state['LoadState']}")
        self._claim()
        try:
            yield
        finally:
            self._drop_in.unlink(missing_ok=True)
            self._variables.unlink(missing_ok=True)
            with suppress(OSError):  # Other drop-ins keep the folder.
                self._drop_in.parent.rmdir()
            self._systemctl("daemon-reload")
            if state["ActiveState"] in RUNNING:
                self._start()

    @contextmanager
    def serving(self, arm: Arm, round_: int) -> Iterator[Urls]:
        self._systemctl("stop", self._name)
        require_free_port(self._urls.status)
        flags = " ".join(self._flags) if arm.backend == "wavefill" else ""
        variables = arm.variables | {FLAGS_VARIABLE: flags}
        escaped = {name: re.sub(r'([\\"$`])', r"\\\1", value) for name, value in variables.items()}
        self._variables.write_text("".join(f'{n}="{value}"\n' for n, value in escaped.items()))
        self._systemctl("daemon-reload")
        try:
            self._start()
            yield self._urls
        finally:
            self._systemctl("stop", self._name)

    def death(self) -> str | None:
        state = self._show()
        if state["ActiveState"] in RUNNING or state.get("Job"):
            return None
        journal = " ".join(["journalctl", *self._scope, "-u", self._name])
        return f"{self._name} is {state['ActiveState']} ({state['Result']}): see `{journal}`"

    def _claim(self) -> None:
        """A file, because an EnvironmentFile overrides every `Environment=`, wherever that is."""
        path = str(self._variables).replace("%", "%%")
        try:
            self._drop_in.parent.mkdir(parents=True, exist_ok=True)
            with self._drop_in.open("x") as file:
                file.write(f"[Service]\nEnvironmentFile=-{path}\nRestart=no\n")
        except FileExistsError:
            raise Failed(
                f"{self._drop_in} exists, so another A/B has this unit, or one was killed. "
                "If none is running, delete it, reload systemd and restart the unit"
            ) from None
        except PermissionError:
            raise Failed(f"cannot write {self._drop_in}: run as root, or give --user") from None

    def _start(self) -> None:
        with suppress(Failed):  # It also resets the limit on starts. An unloaded unit refuses it.
            self._systemctl("reset-failed", self._name)
        self._systemctl("restart", "--no-block", self._name)

    def _show(self) -> dict[str, str]:
        lines = self._systemctl("show", "--property=LoadState,ActiveState,Result,Job", self._name)
        return dict(line.split("=", 1) for line in lines.splitlines())

    def _systemctl(self, *words: str) -> str:
        done = subprocess.run(
            ["systemctl", *self._scope, "--no-ask-password", *words],
            capture_output=True, text=True, check=False,
            start_new_session=True,  # Out of reach of a second Ctrl-C.
        )  # fmt: skip
        if done.returncode:
            raise Failed(f"`systemctl {' '.join(words)}` failed: {done.stderr.strip()}")
        return done.stdout
