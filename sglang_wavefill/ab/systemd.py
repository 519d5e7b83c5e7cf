"""Switches a systemd unit between arms with a drop-in, and puts it back as it was."""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from sglang_wavefill.engines.common.args import FLAGS_VARIABLE, SwitchedCommand
from sglang_wavefill.errors import BadInput, Failed

from .arms import Arm
from .logs import create_private
from .processes import wait_for_owner, watchdog
from .servers import Urls, require_free_port

# Drop-ins apply in the order of their names. Those under /run do not outlast a reboot.
DROP_IN_NAME = "zz-wavefill-ab"
RUNNING = ("active", "activating", "reloading")


class Service:
    """A systemd service, driven through `systemctl`."""

    def __init__(self, name: str, user: bool) -> None:
        if not re.fullmatch(r"\w[\w@:.\\-]*", name, re.ASCII):
            raise BadInput(f"--unit {name} is not a unit's name, such as sglang.service")
        self.name = name.removesuffix(".service") + ".service"
        self.scope = ["--user"] * user

    def files(self) -> list[Path]:
        """Return the unit's file in a list, which is empty if it has none."""
        return [Path(path)] if (path := self.show().get("FragmentPath")) else []

    def start(self) -> None:
        with suppress(Failed):  # It also resets the limit on starts. An unloaded unit refuses it.
            self.systemctl("reset-failed", self.name)
        self.systemctl("restart", "--no-block", self.name)

    def show(self) -> dict[str, str]:
        """Return the unit's properties that we read, by name."""
        asked = "--property=LoadState,ActiveState,Result,Job,FragmentPath"
        lines = self.systemctl("show", asked, self.name)
        return dict(line.split("=", 1) for line in lines.splitlines())

    def systemctl(self, *words: str) -> str:
        done = subprocess.run(
            ["systemctl", *self.scope, "--no-ask-password", *words],
            capture_output=True, text=True, check=False,
            start_new_session=True,  # A second Ctrl-C must not reach it.
        )  # fmt: skip
        if done.returncode:
            raise Failed(f"`systemctl {' '.join(words)}` failed: {done.stderr.strip()}")
        return done.stdout


class SystemdUnit:
    """A `Host` that restarts the operator's systemd unit for each run."""

    restarts = True
    advice = (
        f"The unit's command or script must pass ${FLAGS_VARIABLE} to the server, and must not set "
        "the flag or the arm's variables itself"
    )

    def __init__(
        self, service: Service, commands: Mapping[str, SwitchedCommand], urls: Urls
    ) -> None:
        """Take each arm's command, by the arm's name. Only its flags are used."""
        self._service, self._name = service, service.name
        self._commands, self._urls = commands, urls
        runtime = Path(os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}"))
        root = runtime / "systemd/user" if service.scope else Path("/run/systemd/system")
        self._drop_in = root / f"{self._name}.d" / f"{DROP_IN_NAME}.conf"
        self._variables = self._drop_in.with_suffix(".env")

    @contextmanager
    def under_our_control(self) -> Iterator[None]:
        """Add our drop-in, and restore the unit on leaving, or even if this process is killed."""
        state = self._service.show()
        if state["LoadState"] != "loaded":
            raise BadInput(f"systemd has no usable {self._name}: it is {state['LoadState']}")
        self._create_drop_in()
        was_running = state["ActiveState"] in RUNNING
        with watchdog(partial(self._restore_if_killed, was_running)) as standby:
            try:
                yield
            finally:
                self._restore(was_running)
                standby.kill()

    @contextmanager
    def serving(self, arm: Arm, round_: int) -> Iterator[Urls]:
        self._service.systemctl("stop", self._name)
        require_free_port(self._urls.status)
        flags = " ".join(self._commands[arm.name].flags)
        variables = arm.environment | {FLAGS_VARIABLE: flags}
        escaped = {name: re.sub(r'([\\"$`])', r"\\\1", value) for name, value in variables.items()}
        lines = (f'{name}="{value}"\n' for name, value in escaped.items())
        create_private(self._variables).write_text("".join(lines))
        self._service.systemctl("daemon-reload")
        try:
            self._service.start()
            yield self._urls
        finally:
            self._service.systemctl("stop", self._name)

    def exit_reason(self) -> str | None:
        state = self._service.show()
        if state["ActiveState"] in RUNNING or state.get("Job"):
            return None
        journal = " ".join(["journalctl", *self._service.scope, "-u", self._name])
        return f"{self._name} is {state['ActiveState']} ({state['Result']}): see `{journal}`"

    def _restore(self, was_running: bool) -> None:
        self._drop_in.unlink(missing_ok=True)
        self._variables.unlink(missing_ok=True)
        with suppress(OSError):  # Other drop-ins keep the folder.
            self._drop_in.parent.rmdir()
        self._service.systemctl("daemon-reload")
        if was_running:
            self._service.start()
        else:
            self._service.systemctl("stop", self._name)

    def _restore_if_killed(self, was_running: bool) -> None:
        wait_for_owner()
        self._restore(was_running)

    def _create_drop_in(self) -> None:
        """Create the drop-in, which also locks the unit against a second A/B.

        It names a file of variables, because an `EnvironmentFile` overrides every `Environment=`,
        wherever that is.
        """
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
