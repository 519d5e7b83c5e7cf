"""Tells whether a server would start here, in the Python environment that runs the check."""

import os
import shutil
import site
import sys
import sysconfig
from pathlib import Path

from sglang_wavefill.engines.common.args import UNKNOWN
from sglang_wavefill.engines.registry import starts_an_engine

from .launch import UNKNOWN_TEXT, Launch


def why_another_environment(launch: Launch, searches_path: bool) -> str | None:
    """Return why the launcher is not this environment's, if it is not.

    Without `searches_path`, a bare name such as `python3` is taken to be ours.
    """
    if launch.mounts is not None or not starts_an_engine(launch.words):
        return None
    name, path = launch.words[0], launch.exported.get("PATH", os.defpath)
    if "/" not in name and not searches_path:
        return None
    if found := _find(launch):
        return None if _is_ours(Path(found)) else f"it runs {found}, which is not in {sys.prefix}"
    if "/" not in name and (hidden := UNKNOWN_TEXT.search(path)):
        return f"only running {hidden[1]} would say which `{name}` it runs"
    return why_not_found(launch)


def why_not_found(launch: Launch) -> str | None:
    """Return a phrase that names the launch's program, if this machine is known to lack it."""
    name, path = launch.words[0], launch.exported.get("PATH", os.defpath)
    if launch.mounts is not None or _find(launch) or ("/" not in name and UNKNOWN in path):
        return None
    return f"{name} is not on {'this machine' if '/' in name else 'its PATH'}"


def _find(launch: Launch) -> str | None:
    """Look for the program at its path, or in the folders of PATH up to the first unknown one."""
    name, start = launch.words[0], launch.folder
    if "/" in name:
        return shutil.which(os.path.join(start, name))
    head, unknown, _ = launch.exported.get("PATH", os.defpath).partition(UNKNOWN)
    folders = head.split(os.pathsep)[: -1 if unknown else None]
    return shutil.which(name, path=os.pathsep.join(os.path.join(start, each) for each in folders))


def _is_ours(program: Path) -> bool:
    folders = [Path(sys.executable).parent, Path(sysconfig.get_path("scripts"))]
    folders += [Path(site.getuserbase(), "bin")] * bool(site.ENABLE_USER_SITE)
    # A Python's environment is where its link is, but a script names its own Python.
    places = [program] if program.name.startswith("python") else [program, program.resolve()]
    return any(place.parent.resolve() == folder.resolve() for place in places for folder in folders)
