"""Which engine a command starts, and the release of it that is installed here."""

from collections.abc import Sequence
from importlib import metadata

from .arguments import ENGINES, find_launch
from .command import Served
from .sglang.command import SglangServed
from .vllm.command import VllmServed

SERVED: dict[str, type[Served]] = {"sglang": SglangServed, "vllm": VllmServed}


def installed_release(engine: str) -> str | None:
    try:
        return metadata.version(engine)
    except metadata.PackageNotFoundError:
        return None


def engine_of(words: Sequence[str], named: str | None) -> str:
    """Where neither the command nor the operator says, the first that is installed, or SGLang."""
    if found := find_launch(words):
        return found[0]
    return named or next(filter(installed_release, ENGINES), "sglang")
