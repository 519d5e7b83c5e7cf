"""Prints tables and progress for people to read."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Lay rows out in right-aligned columns, headed by their keys. A row may lack some.

    >>> print(format_table([{"batch": 8, "us": 7.5}, {"batch": 128}]))
    batch   us
        8  7.5
      128    -
    """
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, *([str(row.get(heading, "-")) for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def say(progress: str) -> None:
    """Print progress to stderr. A terminal that has hung up must not stop the work or clean-up."""
    with suppress(OSError):
        print(progress, file=sys.stderr, flush=True)
