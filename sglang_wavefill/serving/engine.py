"""Which engine a command starts, and the release of it that is installed here."""

import re
from collections.abc import Sequence
from importlib import metadata

from .arguments import ENGINES, find_launch
from .command import Served
from .sglang.command import SglangServed
from .vllm.command import VllmServed

SERVED: dict[str, type[Served]] = {"sglang": SglangServed, "vllm": VllmServed}
# Its image, and its commonest options that SGLang lacks.
VLLM_HINT = re.compile(r"(\S*/)?vllm/vllm-openai|-tp(=|$)|--max[-_](model[-_]len|num[-_]seqs)\b")


def installed_release(engine: str) -> str | None:
    try:
        return metadata.version(engine)
    except metadata.PackageNotFoundError:
        return None


def engine_of(words: Sequence[str], named: str | None) -> str:
    """Where nothing says, it is the first that is installed, or else SGLang."""
    if found := find_launch(words):
        return found[0]
    hinted = "vllm" if any(map(VLLM_HINT.match, words)) else None
    return named or hinted or next(filter(installed_release, ENGINES), "sglang")
