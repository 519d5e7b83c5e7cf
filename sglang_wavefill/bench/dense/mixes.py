"""Batches of request lengths, by name: `8x8192`, `32768+31x1024`, `64xlognormal`."""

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
_TERM = re.compile(rf"(?:([1-9]\d{{0,8}})x)?([1-9]\d{{0,8}}|{LOGNORMAL})")


@dataclass(frozen=True)
class Mix:
    """A batch of request lengths, with the name that it was parsed from."""

    name: str
    terms: tuple[tuple[int, int | None], ...]
    """Pairs of a request count and their length in tokens. `None` draws lognormal lengths."""

    def lengths(self) -> list[int]:
        return [
            length
            for count, each in self.terms
            for length in ([each] * count if each else _lognormal(count))
        ]


def parse_mix(text: str) -> Mix:
    """Parse a mix's name, or raise `ValueError`.

    >>> parse_mix("5+2X3").lengths()
    [5, 3, 3]
    """
    name, terms = text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x"), []
    for term in name.split("+"):
        if not (match := _TERM.fullmatch(term)):
            raise ValueError(f"{text!r} is not a mix like 8x8192, 32768+31x1024 or 64x{LOGNORMAL}")
        terms.append((int(match[1] or 1), None if match[2] == LOGNORMAL else int(match[2])))
    if sum(n for n, _ in terms) > MAX_BATCH or max(each or 0 for _, each in terms) > MAX_CONTEXT:
        raise ValueError(f"{text!r} is past {MAX_BATCH} requests or {MAX_CONTEXT} tokens to one")
    return Mix(name, tuple(terms))


def _lognormal(count: int) -> list[int]:
    import torch  # Late, so that the command line starts quickly.

    normal = torch.randn(count, generator=torch.Generator().manual_seed(0))
    lengths = LOGNORMAL_MEAN * torch.exp(normal - 0.5)
    return lengths.clamp(1, LOGNORMAL_MAX).int().tolist()
