"""Keeps credentials out of the commands that reports quote."""

import re
from collections.abc import Sequence

HIDDEN = "REDACTED"
_TOKEN = r"(?<![a-z])(?<![-_]per[-_])token(?![\w-])"
_NAME = rf"[\w-]*?(?:api[-_]?key|secret|passw|credential|(?<![a-z])auth|{_TOKEN})[\w-]*"
_KEYS = r"--api[-_]key"  # vLLM takes several.


def is_secret(name: str) -> bool:
    """
    >>> [is_secret(n) for n in ("TOKEN", "AWS_SECRET_ACCESS_KEY", "MAX_TOKENS", "TOKEN_BUCKET")]
    [True, True, False, False]
    >>> [is_secret(n) for n in ("US_PER_TOKEN", "DEVELOPER_TOKEN")]
    [False, True]
    """
    return bool(re.fullmatch(_NAME, name, re.IGNORECASE))


def redacted(words: Sequence[str]) -> list[str]:
    """
    >>> redacted(["HF_TOKEN=a", "--api-key", "b", "--tokens", "8"])
    ['HF_TOKEN=REDACTED', '--api-key', 'REDACTED', '--tokens', '8']
    >>> redacted(["redis://me:c@host", "serve --api-key d"])
    ['redis://REDACTED@host', 'serve --api-key REDACTED']
    >>> redacted(['{"api_key": "e", "n": 1}', "HEADERS=authorization=f"])
    ['{"api_key": "REDACTED", "n": 1}', 'HEADERS=authorization=REDACTED']
    >>> redacted(["--api-key", "g", "h", "-tp", "2", "serve --api_key i j -tp 2"])
    ['--api-key', 'REDACTED', 'REDACTED', '-tp', '2', 'serve --api_key REDACTED -tp 2']
    """
    kept, among_keys = [], False
    for before, word in zip(["", *words], words, strict=False):
        among_keys = (among_keys or bool(re.fullmatch(_KEYS, before))) and not word.startswith("-")
        follows_secret = before.startswith("--") and is_secret(before)
        if among_keys or (follows_secret and not word.startswith("--")):
            word = HIDDEN
        word = re.sub(rf"({_KEYS})(\s+[^-\s]\S*)+", rf"\1 {HIDDEN}", word)
        word = re.sub(rf"(?i)(\b{_NAME}=|--{_NAME}\s+)\S+", rf"\1{HIDDEN}", word)
        word = re.sub(rf'(?i)("{_NAME}"\s*:\s*")[^"]*', rf"\1{HIDDEN}", word)
        kept.append(re.sub(r"(?<=://)[^/@\s]+@", f"{HIDDEN}@", word))
    return kept
