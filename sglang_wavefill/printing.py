"""Tables and progress, for people."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """The keys are the headings. A row may lack some.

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
    """A terminal that has hung up must not stop the work, or its cleaning up."""
    with suppress(OSError):
        print(progress, file=sys.stderr, flush=True)
