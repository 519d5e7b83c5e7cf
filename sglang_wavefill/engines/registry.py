"""Which engine a command starts."""

import re
from collections.abc import Sequence

from sglang_wavefill.engines.common.args import (
    ENGINES,
    ServeCommand,
    find_launch,
    installed_release,
)
from sglang_wavefill.engines.sglang.args import SglangServeCommand
from sglang_wavefill.engines.vllm.args import VllmServeCommand

SERVE_COMMANDS: dict[str, type[ServeCommand]] = {
    "sglang": SglangServeCommand,
    "vllm": VllmServeCommand,
}
# Its image, and its commonest options that SGLang lacks.
VLLM_HINT = re.compile(r"(\S*/)?vllm/vllm-openai|-tp(=|$)|--max[-_](model[-_]len|num[-_]seqs)\b")


def engine_of(words: Sequence[str], named: str | None) -> str:
    """Where nothing says, it is the first that is installed, or else SGLang."""
    if found := find_launch(words):
        return found[0]
    hinted = "vllm" if any(map(VLLM_HINT.match, words)) else None
    return named or hinted or next(filter(installed_release, ENGINES), "sglang")
