"""Keeps credentials out of the commands that reports quote."""

import re
from collections.abc import Sequence

HIDDEN = "REDACTED"
_NAME = r"[\w-]*(?:api[-_]?key|secret|password|[-_]token)"


def redacted(words: Sequence[str]) -> list[str]:
    """
    >>> redacted(["HF_TOKEN=a", "--api-key", "b", "--tokens", "8"])
    ['HF_TOKEN=REDACTED', '--api-key', 'REDACTED', '--tokens', '8']
    >>> redacted(["redis://me:c@host", "serve --api-key d"])
    ['redis://REDACTED@host', 'serve --api-key REDACTED']
    """
    kept = []
    for before, word in zip(["", *words], words, strict=False):
        if re.fullmatch(f"--{_NAME}", before, re.IGNORECASE):
            word = HIDDEN
        word = re.sub(rf"(?i)(\b{_NAME}=|--{_NAME}\s+)\S+", rf"\1{HIDDEN}", word)
        kept.append(re.sub(r"(?<=://)[^/@\s]+@", f"{HIDDEN}@", word))
    return kept
