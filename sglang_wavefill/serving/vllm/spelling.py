"""The liberties that vLLM's parser allows: underscores, suffixes and dotted JSON options."""

import argparse
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ...errors import BadInput
from ..arguments import count
from ..scope import UNKNOWN

UNITS = {unit: 1_000**power for power, unit in enumerate("kmgt", 1)}
UNITS |= {unit: 1_024**power for power, unit in enumerate("KMGT", 1)}
_DOTTED = re.compile(r"(--?[a-z][\w-]*)\.([^=]+?)(\+?)(?:=(.*))?", re.DOTALL)
_STRING_OR_SUFFIXED = re.compile(rf'"(?:[^"\\]|\\.)*"|\b(\d+(?:\.\d+)?[{"".join(UNITS)}])\b')


def dashed(word: str) -> str:
    """
    >>> dashed("--hf_overrides.a_b=c_d")
    '--hf-overrides.a_b=c_d'
    """
    return re.sub(r"^--[^.=]*", lambda name: name[0].replace("_", "-"), word)


def plainly_spelt(words: Sequence[str]) -> list[str]:
    """Dotted options are gathered as JSON and put last, so that they replace an undotted one.

    >>> plainly_spelt(["-cc.a.b", "1k", "--max_num_seqs=8", "-cc.c+=x,y"])
    ['--max-num-seqs=8', '-cc', '{"a": {"b": 1000}, "c": ["x", "y"]}']
    """
    plain, rest = [], map(dashed, words)
    gathered: dict[str, dict[str, Any]] = {}
    for word in rest:
        if not (dotted := _DOTTED.fullmatch(word)):
            plain.append(word)
            continue
        option, path, appends, text = dotted.groups()
        if text is None and (text := next(rest, None)) is None:
            raise BadInput(f"the serve command: {word} needs a value")
        *parents, key = path.split(".")
        within = gathered.setdefault(option, {})
        for parent in parents:
            if not isinstance(within.get(parent), dict):
                within[parent] = {}
            within = within[parent]
        value = text.split(",") if appends else _value_of(text)
        both_lists = isinstance(value, list) and isinstance(within.get(key), list)
        within[key] = within[key] + value if both_lists else value
    return plain + [word for pair in gathered.items() for word in (pair[0], json.dumps(pair[1]))]


def json_object(text: str) -> dict[str, Any]:
    """Empty if it is not one."""
    return value if isinstance(value := _value_of(text), dict) else {}


def json_option(text: str) -> dict[str, Any]:
    if UNKNOWN in text:
        return {UNKNOWN: text}
    if not isinstance(value := _value_of(text), dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def _value_of(text: str) -> Any:
    def expanded(match: re.Match[str]) -> str:
        return str(count(match[1], UNITS, least=0)) if match[1] else match[0]

    with suppress(ValueError, RecursionError, argparse.ArgumentTypeError):
        return json.loads(_STRING_OR_SUFFIXED.sub(expanded, text))
    return text
