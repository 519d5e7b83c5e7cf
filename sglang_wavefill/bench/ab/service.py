"""A systemd service, as `systemctl` shows and runs it."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

from ...errors import BadInput, Failed


class Service:
    def __init__(self, name: str, user: bool) -> None:
        if not re.fullmatch(r"\w[\w@:.\\-]*", name, re.ASCII):
            raise BadInput(f"--unit {name} is not a unit's name, such as sglang.service")
        self.name = name.removesuffix(".service") + ".service"
        self.scope = ["--user"] * user

    def files(self) -> list[Path]:
        """Its unit file, if it has one."""
        return [Path(path)] if (path := self.show().get("FragmentPath")) else []

    def start(self) -> None:
        with suppress(Failed):  # It also resets the limit on starts. An unloaded unit refuses it.
            self.systemctl("reset-failed", self.name)
        self.systemctl("restart", "--no-block", self.name)

    def show(self) -> dict[str, str]:
        asked = "--property=LoadState,ActiveState,Result,Job,FragmentPath"
        lines = self.systemctl("show", asked, self.name)
        return dict(line.split("=", 1) for line in lines.splitlines())

    def systemctl(self, *words: str) -> str:
        done = subprocess.run(
            ["systemctl", *self.scope, "--no-ask-password", *words],
            capture_output=True, text=True, check=False,
            start_new_session=True,  # Out of reach of a second Ctrl-C.
        )  # fmt: skip
        if done.returncode:
            raise Failed(f"`systemctl {' '.join(words)}` failed: {done.stderr.strip()}")
        return done.stdout
