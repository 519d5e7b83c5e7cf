"""The SGLang that a server would run: its release, and how it reads its own variables."""

from collections.abc import Mapping
from importlib import metadata

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "y"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "no", "n"), False)


def installed_release() -> str | None:
    try:
        return metadata.version("sglang")
    except metadata.PackageNotFoundError:
        return None


def is_on(environment: Mapping[str, str], name: str, *, default: bool) -> bool:
    return _BOOLEANS.get(environment.get(name, "").strip().lower(), default)
