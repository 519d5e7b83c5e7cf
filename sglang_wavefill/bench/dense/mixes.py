"""Batches of request lengths, by name: `8x8192`, `32768+31x1024`, `64xlognormal`.

`64x512@8192` gives 64 requests 512 tokens each after a shared prefix of 8,192, and `64x512@4x8192`
divides them among four such prefixes.
"""

import re
from dataclasses import dataclass

from sglang_wavefill.planner.plan import MAX_CONTEXT

LOGNORMAL = "lognormal"
LOGNORMAL_MEAN, LOGNORMAL_MAX = 2_048, 32_768
MAX_BATCH = 4_096
DEFAULT_MIXES = (
    *("1x2048", "1x32768", "8x8192", "24x4096", "48x2048", "64x256", "64x2048"),
    *("80x2048", "96x2048", "136x2048", f"64x{LOGNORMAL}", "32768+31x1024"),
)
_COUNT = r"[1-9]\d{0,8}"
_PREFIX = re.compile(rf"(?:({_COUNT})x)?({_COUNT})")
_TERM = re.compile(rf"(?:({_COUNT})x)?({_COUNT}|{LOGNORMAL})")


@dataclass(frozen=True)
class Mix:
    """A batch of request lengths, with the name that it was parsed from."""

    name: str
    terms: tuple[tuple[int, int | None], ...]
    """Pairs of a request count and their length in tokens. `None` draws lognormal lengths."""
    groups: int = 1
    shared: int = 0
    """The tokens before those, which the requests of each group share. A group's are adjacent."""

    def lengths(self) -> list[int]:
        return [
            self.shared + length
            for count, each in self.terms
            for length in ([each] * count if each else _lognormal(count))
        ]


def parse_mix(text: str) -> Mix:
    """Parse a mix's name, or raise `ValueError`.

    >>> parse_mix("5+2X3").lengths()
    [5, 3, 3]
    """
    name, terms = text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x"), []
    own, at, prefixes = name.partition("@")
    for term in own.split("+"):
        if not (match := _TERM.fullmatch(term)):
            raise ValueError(f"{text!r} is not a mix like 8x8192, 32768+31x1024 or 64x{LOGNORMAL}")
        terms.append((int(match[1] or 1), None if match[2] == LOGNORMAL else int(match[2])))
    batch, groups, shared = sum(n for n, _ in terms), 1, 0
    if at:
        if not (match := _PREFIX.fullmatch(prefixes)):
            raise ValueError(f"{text!r} does not end in shared prefixes like @8192 or @4x8192")
        groups, shared = int(match[1] or 1), int(match[2])
    if batch > MAX_BATCH or shared + max(each or 0 for _, each in terms) > MAX_CONTEXT:
        raise ValueError(f"{text!r} is past {MAX_BATCH} requests or {MAX_CONTEXT} tokens to one")
    if batch % groups:
        raise ValueError(f"{text!r} has {batch} requests, which do not form {groups} equal groups")
    return Mix(name, tuple(terms), groups, shared)


def _lognormal(count: int) -> list[int]:
    import torch  # Late, so that the command line starts quickly.

    normal = torch.randn(count, generator=torch.Generator().manual_seed(0))
    lengths = LOGNORMAL_MEAN * torch.exp(normal - 0.5)
    return lengths.clamp(1, LOGNORMAL_MAX).int().tolist()
