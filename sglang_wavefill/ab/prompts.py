"""The prompts that an A/B sends: random token ids, or the lines of a file."""

import json
import math
import random
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import NormalDist
from typing import Any

from sglang_wavefill.engines.common.http import Prompt
from sglang_wavefill.errors import BadInput

TOKEN_IDS = range(100, 10_000)  # These are ordinary tokens in any vocabulary.
LONGEST_OVER_MEAN = 8
OWN_SHARE = 1 / 16  # This much of a `shared` prompt is its own.
MAX_LINE_CHARACTERS = 16 << 20
TEXT_KEYS = ("prompt", "text")


def lengths_of(count: int, mean: int, uneven: bool) -> list[int]:
    """Return `count` prompt lengths in tokens, which average `mean`.

    Uneven ones are log-normal quantiles in a fixed shuffle, so that all arms get the same.

    >>> lengths = lengths_of(96, 2_048, uneven=True)
    >>> min(lengths), round(sum(lengths) / 96, -1), max(lengths)
    (97, 2050.0, 16324)
    """
    if not uneven:
        return [mean] * count
    draws = [math.exp(NormalDist().inv_cdf((i + 0.5) / count)) for i in range(count)]
    random.Random(0).shuffle(draws)
    scale = mean * count / sum(draws)
    return [max(1, min(round(draw * scale), LONGEST_OVER_MEAN * mean)) for draw in draws]


def random_prompts(lengths: list[int], seed: str, shared: bool = False) -> list[Prompt]:
    """Return prompts of random tokens. `shared` ones begin alike, whatever the seed.

    >>> (a, b), (c,) = random_prompts([32, 32], "x", True), random_prompts([32], "y", True)
    >>> a[:30] == b[:30] == c[:30], a[30] == b[30], a[30] == c[30]
    (True, False, False)
    """
    shortest, generator = min(lengths), random.Random(seed)
    common = (shortest - math.ceil(shortest * OWN_SHARE)) * shared
    prefix = random.Random("prefix").choices(TOKEN_IDS, k=common)
    return [prefix + generator.choices(TOKEN_IDS, k=length - common) for length in lengths]


def read_prompts(path: Path, limit: int) -> list[Prompt]:
    """Return the first `limit` prompts of a JSONL file."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1)
            filled = ((number, line) for number, line in lines if line.strip())
            prompts = [_parse(line, f"{path}, line {n}") for n, line in islice(filled, limit)]
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text") from None
    if not prompts:
        raise BadInput(f"{path} holds no prompts")
    return prompts


def _parse(line: str, where: str) -> Prompt:
    if len(line) >= MAX_LINE_CHARACTERS:
        raise BadInput(f"{where} is longer than {MAX_LINE_CHARACTERS} characters")
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where} is not JSON ({error}). Give one prompt on each line") from None
    if isinstance(value, dict):
        fields = _with_normalised_keys(value)
        found = (fields.get(key) for key in (*TEXT_KEYS, "input_ids"))
        value = next(filter(None, found), None) or _chat_text(fields.get("messages"))
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value and all(type(id_) is int and id_ >= 0 for id_ in value):
        return value
    raise BadInput(f'{where} has no "prompt", "text", integer "input_ids" or text "messages"')


def _chat_text(messages: Any) -> str | None:
    """Join the contents of a chat's messages, or return `None` if they are not text.

    No chat template is applied. Its few tokens make no difference to the speed.
    """
    try:
        return "\n".join(_with_normalised_keys(message)["content"] for message in messages)
    except (AttributeError, KeyError, TypeError):
        return None


def _with_normalised_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in fields.items()}
