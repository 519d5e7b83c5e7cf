"""The options that several commands share, and the parsers of their values."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from sglang_wavefill.deploy.secrets import redacted_url
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.checkpoint import PRESETS
from sglang_wavefill.planner.plan import MAX_CONTEXT, MAX_TOKENS
from sglang_wavefill.settings import MAX_COUNT

MAX_LIST_ITEMS = 1_024
CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")
CHART_FORMATS = (".png", ".svg", ".pdf")
Item = TypeVar("Item")


def count(maximum: int = MAX_COUNT) -> Callable[[str], int]:
    """Return a parser of a whole number from 1 to `maximum`."""

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not 1 <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {maximum}")
        return int(text)

    return parse


def or_auto(parse: Callable[[str], int]) -> Callable[[str], int | None]:
    """Extend a parser to take `auto`, which gives `None`."""
    return lambda text: None if text.strip().lower() == "auto" else parse(text)


def one_of(names: Collection[str]) -> Callable[[str], str]:
    """Return a parser of one of `names`, in any case and with spaces, hyphens or underscores."""

    def spelling(text: str) -> str:
        return "-".join(text.lower().replace("_", " ").split())

    def parse(text: str) -> str:
        for name in names:
            if spelling(name) == spelling(text):
                return name
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")

    return parse


def number_in(numbers: Collection[int]) -> Callable[[str], int]:
    return lambda text: int(one_of([str(number) for number in numbers])(text))


def list_of(parse: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    """Return a parser of a list between commas or spaces, which drops repeats."""

    def parse_list(text: str) -> list[Item]:
        words = text.replace(",", " ").split()
        if not 1 <= len(words) <= MAX_LIST_ITEMS:
            raise argparse.ArgumentTypeError(f"give 1 to {MAX_LIST_ITEMS} values, between commas")
        return list(dict.fromkeys(map(parse, words)))

    return parse_list


def server_url(text: str) -> str:
    """Parse a server's address into its base URL, without an endpoint's path.

    >>> server_url("localhost:30000/v1/"), server_url(" HTTPS://gpu-1/generate")
    ('http://localhost:30000', 'https://gpu-1')
    """
    try:
        url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        has_address = url.hostname and url.port != 0 and "@" not in url.netloc
        if url.scheme in ("http", "https") and has_address:
            path = url.path.rstrip("/").removesuffix("/generate").removesuffix("/v1")
            return f"{url.scheme}://{url.netloc}{path}"
    except ValueError:
        pass
    shown = redacted_url(text.strip())
    raise argparse.ArgumentTypeError(f"{shown!r} is not a URL like http://127.0.0.1:30000")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default="deepseek-v4-flash",
        help=f"a model folder, or one of {', '.join(PRESETS)} (default: %(default)s)",
    )
    parser.add_argument(
        "--context-limit",
        type=count(MAX_CONTEXT),
        help="the server's --context-length, which sizes C128 lists (default: the model's)",
    )
    parser.add_argument(
        "--kv-cache-dtype",
        type=one_of(CACHE_DTYPES),
        help=f"of a dense or DSA model: {', '.join(CACHE_DTYPES)} (default: auto, as SGLang's)",
    )
    parser.add_argument(
        "--draft-tokens",
        type=count(MAX_TOKENS),
        default=1,
        help="a speculative verify of so many tokens to a request (default: plain decode)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def require_outputs(chart: Path | None, *others: Path | None) -> None:
    """Check the output paths before measuring, so that no run is lost to a slip at its end."""
    for path in filter(None, (*others, chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise BadInput(f"{path} must be a file in a folder that exists")
    if chart and chart.suffix.lower() not in CHART_FORMATS:
        raise BadInput(f"--chart {chart} must end in one of {', '.join(CHART_FORMATS)}")
