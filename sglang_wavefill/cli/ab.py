"""Compare servers with and without wavefill: speed at each concurrency, and answers."""

import argparse
import math
from pathlib import Path

from sglang_wavefill.engines.registry import ENGINES
from sglang_wavefill.planner.plan import MAX_CONTEXT

from .options import count, list_of, one_of, require_outputs, server_url

MAX_CONCURRENCY = 4_096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("servers", "Give a command, a unit or two URLs.").add_argument
    add("command", nargs="*", metavar="-- COMMAND", help="your serve command or script")
    add("--unit", help="a systemd unit, which is switched with a drop-in and then put back")
    add("--user", action="store_true", help="the unit is the user's, not the system's")
    add("--engine", type=one_of(ENGINES), help="sglang or vllm, where the command does not show it")
    each = "with neither a command nor a unit, one for each arm"
    add("--url", type=server_url, action="append", default=[], help=f"takes the load; {each}")
    add("--status-url", type=server_url, action="append", default=[], metavar="URL",
        help="the decode server behind a --url that is a router")  # fmt: skip
    add("--start-timeout", type=count(), default=1_800, metavar="S", help="default: %(default)s")
    add("--timeout", type=count(), default=600, metavar="S",
        help="the longest silence in an answer (default: %(default)s)")  # fmt: skip

    add = parser.add_argument_group(
        "arms",
        "Each is `stock` or `wavefill` and any variables, or only variables: TARGET_CTAS=256. "
        "WAVEFILL_FLAGS holds further arguments for the arm's server.",
    ).add_argument
    add("--arm", action="append", default=[], help="may be repeated (default: wavefill)")
    add("--baseline", default="stock", metavar="ARM", help="default: %(default)s")
    add("--control", action="store_true", help="run the baseline again, as an A/A control")
    add("--rounds", type=count(100), default=4, help="runs of each arm (default: %(default)s)")

    add = parser.add_argument_group("load").add_argument
    add("--concurrency", type=list_of(count(MAX_CONCURRENCY)), default="48,64,80,96",
        help="default: %(default)s")  # fmt: skip
    add("--requests", type=count(100), default=4, help="for each slot (default: %(default)s)")
    add("--tokens", type=count(), default=256, help="new ones in a request (default: %(default)s)")
    add(
        "--prompts",
        type=_prompts,
        default="even",
        help="even (the default), uneven, shared or a JSONL file",
    )
    add("--prompt-tokens", type=count(MAX_CONTEXT), help="their mean length (default: 2049)")
    add("--fresh-prompts", action="store_true", help="never repeat one, so that all are prefilled")
    add("--no-answers", action="store_true",
        help="do not compare log-probabilities, and let --gate judge speed alone")  # fmt: skip

    add = parser.add_argument_group("results").add_argument
    add("--out", type=Path, metavar="DIR", help="default: wavefill-ab-DATE-TIME")
    add("--gate", type=_min_ratio, nargs="?", const=1.0, metavar="RATIO",
        help="exit 1 unless each arm agrees and is shown to reach it (default: 1)")  # fmt: skip
    add("--json", action="store_true", help="print JSON in place of a table")
    add("--chart", type=Path, metavar="FILE", help="also draw to a .png, .svg or .pdf")
    add("--load", type=Path, metavar="FILE", help="show saved results, and start nothing")


def run(args: argparse.Namespace) -> None:
    from sglang_wavefill.ab.command import (
        run_ab,  # It loads aiohttp, SciPy and matplotlib, which take a second.
    )

    require_outputs(args.chart)
    run_ab(args)


def _prompts(text: str) -> str | Path:
    try:
        return one_of(("even", "uneven", "shared"))(text)
    except argparse.ArgumentTypeError:
        return Path(text).expanduser()


def _min_ratio(text: str) -> float:
    word = text.strip().lower()
    try:
        ratio = 1.0 if word == "faster" else float(word.removesuffix("x"))
    except ValueError:
        ratio = math.nan
    if not 0.1 <= ratio <= 10:
        raise argparse.ArgumentTypeError(f"{text!r} is not `faster` or a ratio, such as 0.99")
    return ratio
