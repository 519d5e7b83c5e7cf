"""How SGLang reads its own variables."""

from collections.abc import Mapping

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "y"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "no", "n"), False)


def is_on(environment: Mapping[str, str], name: str, *, default: bool) -> bool:
    return _BOOLEANS.get(environment.get(name, "").strip().lower(), default)
