"""Parses and rewrites vLLM's command line, as far as it bears on wavefill."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

from sglang_wavefill.engines.common.args import (
    FLAG,
    NAME,
    UNKNOWN,
    Launcher,
    Parser,
    ServeCommand,
    SwitchedCommand,
    parse_count,
)
from sglang_wavefill.errors import BadInput

from .compat import SHARED_NAME
from .harmless import HARMLESS_OPTIONS

LAUNCHER = Launcher(
    modules=("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server.entry"),
    programs=("vllm", "vllm.entrypoints.cli.main"),
    image="vllm/vllm-openai",
    # These are its image, and its commonest options that SGLang lacks.
    hint=re.compile(r"(\S*/)?vllm/vllm-openai|-tp(=|$)|--max[-_](model[-_]len|num[-_]seqs)\b"),
)
BACKEND_NAMES = (NAME, SHARED_NAME)
DEFAULT_PORT = 8_000
ATTENTION_CONFIG = ("--attention-config", "-ac")
BACKEND_OPTIONS = (FLAG, *(f"{option}.backend" for option in ATTENTION_CONFIG))
UNITS = {unit: 1_000**power for power, unit in enumerate("kmgt", 1)}
UNITS |= {unit: 1_024**power for power, unit in enumerate("KMGT", 1)}
_DOTTED = re.compile(r"(--?[a-z][\w-]*)\.([^=]+?)(\+?)(?:=(.*))?", re.DOTALL)
_STRING_OR_SUFFIXED = re.compile(rf'"(?:[^"\\]|\\.)*"|\b(\d+(?:\.\d+)?[{"".join(UNITS)}])\b')

# Each key is an option's spellings, and each value is its default.
_TEXT_OPTIONS: dict[tuple[str, ...], str | None] = {
    (FLAG,): None,
    ("--dtype",): "auto",
    ("--kv-cache-dtype",): "auto",
    ("--worker-cls",): "auto",
    ("--performance-mode",): "balanced",
    ("--spec-method",): None,
    ("--spec-model",): None,
    ("--hf-config-path",): None,
    ("--hf-overrides",): None,
    ("--config",): None,
    ("--revision",): None,
    ("--host",): "",
    ("--ssl-certfile",): None,
}
_count = partial(parse_count, units=UNITS)
_COUNT_OPTIONS = {
    ("--tensor-parallel-size", "-tp"): 1,
    ("--decode-context-parallel-size", "-dcp"): 1,
    ("--prefill-context-parallel-size", "-pcp"): 1,
    ("--max-num-seqs",): None,
    ("--max-cudagraph-capture-size",): None,
    ("--spec-tokens",): None,
    ("--port",): None,
}
_JSON_OPTIONS = (
    ("--attention-config", "-ac"),
    ("--compilation-config", "-cc"),
    ("--diffusion-config", "-dc"),
    ("--speculative-config", "-sc"),
)
_SWITCHES = (
    "--enable-dbo",
    "--enforce-eager",
    "--kv-sharing-fast-prefill",
    "--language-model-only",
)


def parse_serve_arguments(words: Sequence[str]) -> argparse.Namespace:
    """Parse the options that we read, from a whole command or only its arguments.

    Options may be abbreviated, as they may for vLLM.

    >>> args = parse_serve_arguments("vllm serve org/model -tp=4 --max_model_len 32K".split())
    >>> args.model_path, args.tensor_parallel_size, args.max_model_len
    ('org/model', 4, 32768)
    """
    return _parse_known(words)[0]


def _parse_known(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser()
    for names, word in _TEXT_OPTIONS.items():
        parser.add_argument(*names, default=word)
    for names, number in _COUNT_OPTIONS.items():
        parser.add_argument(*names, type=_count, default=number)
    for names in _JSON_OPTIONS:
        parser.add_argument(*names, type=_json_option, default={})
    for name in _SWITCHES:
        parser.add_argument(name, action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--model", dest="model_path")
    parser.add_argument("--api-key", nargs="+")
    parser.add_argument("--max-model-len", type=_length)
    parser.add_argument("--ubatch-size", type=partial(_count, minimum=0), default=0)
    parser.add_argument("--cudagraph-capture-sizes", type=_count, nargs="+")
    args, others = parser.parse_known_args(_normalised(LAUNCHER.own_arguments(words)))
    if LAUNCHER.end(words) and not args.model_path:
        # A word after an option that we do not know is taken for that option's value.
        alone = (b for a, b in pairwise(["", *others]) if not re.fullmatch("-[^=]+", a))
        args.model_path = next((word for word in alone if not word.startswith("-")), None)
        if args.model_path:
            others.remove(args.model_path)
    return args, others


def backend_of(args: argparse.Namespace) -> str | None:
    """Return the attention backend that the arguments name, by either of vLLM's options."""
    named = args.attention_backend or args.attention_config.get("backend")
    return str(named) if named else None


def is_wavefill(backend: str | None) -> bool:
    return str(backend).lower() in BACKEND_NAMES


def without_backend(words: Sequence[str], which: Callable[[str], bool] = bool) -> list[str]:
    """Return the command without the options that name a backend for which `which` holds.

    >>> without_backend(["m", "--attention_backend", "a", "-ac.backend=b", "-tp", "2"])
    ['m', '-tp', '2']
    >>> without_backend(["-ac", '{"backend": "a", "b": 1}'])
    ['-ac', '{"b":1}']
    """
    kept, rest = [], list(words)
    while rest:
        option, joined, value = _dashed(rest[0]).partition("=")
        taken = 1 if joined or option not in (*BACKEND_OPTIONS, *ATTENTION_CONFIG) else 2
        given, rest = rest[:taken], rest[taken:]
        value = value if joined else "".join(given[1:])
        if option in BACKEND_OPTIONS and which(value):
            given = []
        elif option in ATTENTION_CONFIG and which(
            (config := _json_object(value)).pop("backend", "")
        ):
            given = [option, _compact(config)]
        kept += given
    return kept


class VllmServeCommand(ServeCommand):
    launcher, default_port, harmless_options = LAUNCHER, DEFAULT_PORT, HARMLESS_OPTIONS
    engine_only_options = "config", "hf_config_path", "hf_overrides"
    parse_known = staticmethod(_parse_known)

    @property
    def api_key(self) -> str | None:
        keys: list[str] | None = self.args.api_key
        return keys[0] if keys else self.environment.get("VLLM_API_KEY")

    def switched(self, typed: Sequence[str], flags: Sequence[str], ours: bool) -> SwitchedCommand:
        """Replace the command's backend, since vLLM has one for both prefill and decode."""
        named = backend_of(self.parse(flags))
        if ours and named:
            raise BadInput(f"in vLLM wavefill is the backend, so only a stock arm can name {named}")
        if not (backend := NAME if ours else named):
            return SwitchedCommand(without_backend(typed, is_wavefill), list(flags))
        words, naming = without_backend(typed), [FLAG, backend]
        if self.args.attention_config.get("backend") and words == list(typed):
            naming = self._in_attention_config(backend)
        return SwitchedCommand(words, [*without_backend(flags), *naming])

    def _in_attention_config(self, backend: str) -> list[str]:
        """Return options that name `backend` within `--attention-config`.

        Where a script names a backend there, vLLM would refuse `--attention-backend` beside it.
        Dotted options replace a JSON one whole, and merge only with those that are spelt alike.
        """
        options = [_dashed(word).partition("=")[0].rpartition(".")[0] for word in self.words]
        option = next((o for o in options if o in ATTENTION_CONFIG), ATTENTION_CONFIG[0])
        others = {} if option in options else self.args.attention_config
        return [
            f"{option}.{key}={value if isinstance(value, str) else _compact(value)}"
            for key, value in (others | {"backend": backend}).items()
        ]


def _dashed(word: str) -> str:
    """Replace underscores with dashes in an option's name, but not in its key or value.

    >>> _dashed("--hf_overrides.a_b=c_d")
    '--hf-overrides.a_b=c_d'
    """
    return re.sub(r"^--[^.=]*", lambda name: name[0].replace("_", "-"), word)


def _normalised(words: Sequence[str]) -> list[str]:
    """Rewrite vLLM's spellings of options as ones that argparse reads.

    Dotted options are gathered as JSON and put last, so that they replace an undotted one.

    >>> _normalised(["-cc.a.b", "1k", "--max_num_seqs=8", "-cc.c+=x,y"])
    ['--max-num-seqs=8', '-cc', '{"a": {"b": 1000}, "c": ["x", "y"]}']
    """
    plain, rest = [], map(_dashed, words)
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


def _json_object(text: str) -> dict[str, Any]:
    """Parse a JSON object, or return an empty one for any other text."""
    return value if isinstance(value := _value_of(text), dict) else {}


def _json_option(text: str) -> dict[str, Any]:
    """Parse the value of an option that must be a JSON object."""
    if UNKNOWN in text:
        return {UNKNOWN: text}
    if not isinstance(value := _value_of(text), dict):
        raise argparse.ArgumentTypeError("its value is not a JSON object")  # It may hold a key.
    return value


def _value_of(text: str) -> Any:
    """Parse JSON whose numbers may have suffixes, or return text that is not JSON as it is.

    vLLM also reads `True` and `False` as booleans.
    """
    if text.lower() in ("true", "false"):
        return text.lower() == "true"

    def expanded(match: re.Match[str]) -> str:
        return str(parse_count(match[1], UNITS, minimum=0)) if match[1] else match[0]

    with suppress(ValueError, RecursionError, argparse.ArgumentTypeError):
        return json.loads(_STRING_OR_SUFFIXED.sub(expanded, text))
    return text


def _length(text: str) -> int | str | None:
    """Parse `--max-model-len`. `None` means as much as fits, up to the model's own limit."""
    return None if text.strip().lower() in ("auto", "-1") else _count(text)


def _compact(value: object) -> str:
    """Return JSON with no spaces, at which a script's `$WAVEFILL_FLAGS` would be split."""
    return json.dumps(value, separators=(",", ":"))
