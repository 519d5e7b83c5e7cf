"""vLLM's command line, as far as it bears on wavefill and on each rank."""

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
    UNKNOWN,
    Parser,
    ServeCommand,
    Switched,
    count,
    launch_end,
    own_arguments,
)
from sglang_wavefill.errors import BadInput

from .support import NAME, SHARED_NAME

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


DEFAULT_PORT = 8_000

_WORDS: dict[tuple[str, ...], str | None] = {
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
    ("--host",): "",
    ("--ssl-certfile",): None,
}
_count = partial(count, units=UNITS)
_COUNTS = {
    ("--tensor-parallel-size", "-tp"): 1,
    ("--decode-context-parallel-size", "-dcp"): 1,
    ("--prefill-context-parallel-size", "-pcp"): 1,
    ("--max-num-seqs",): None,
    ("--max-cudagraph-capture-size",): None,
    ("--spec-tokens",): None,
    ("--port",): None,
}
_OBJECTS = (
    ("--attention-config", "-ac"),
    ("--compilation-config", "-cc"),
    ("--diffusion-config", "-dc"),
    ("--speculative-config", "-sc"),
)
SWITCHES = ("--enable-dbo", "--enforce-eager", "--kv-sharing-fast-prefill", "--language-model-only")


def parse_serve_arguments(words: Sequence[str]) -> argparse.Namespace:
    """`words` may be a whole command. Names abbreviate as they do for vLLM.

    >>> args = parse_serve_arguments("vllm serve org/model -tp=4 --max_model_len 32K".split())
    >>> args.model_path, args.tensor_parallel_size, args.max_model_len
    ('org/model', 4, 32768)
    """
    parser = Parser()
    for names, word in _WORDS.items():
        parser.add_argument(*names, default=word)
    for names, number in _COUNTS.items():
        parser.add_argument(*names, type=_count, default=number)
    for names in _OBJECTS:
        parser.add_argument(*names, type=json_option, default={})
    for name in SWITCHES:
        parser.add_argument(name, action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--model", dest="model_path")
    parser.add_argument("--api-key", nargs="+")
    parser.add_argument("--max-model-len", type=_length)
    parser.add_argument("--ubatch-size", type=partial(_count, least=0), default=0)
    parser.add_argument("--cudagraph-capture-sizes", type=_count, nargs="+")
    args, others = parser.parse_known_args(plainly_spelt(own_arguments(words)))
    if launch_end(words) and not args.model_path:
        # A word after an option that we do not know is taken for that option's value.
        alone = (b for a, b in pairwise(["", *others]) if not re.fullmatch("-[^=]+", a))
        args.model_path = next((word for word in alone if not word.startswith("-")), None)
    return args


def backend_of(args: argparse.Namespace) -> str | None:
    named = args.attention_backend or args.attention_config.get("backend")
    return str(named) if named else None


def is_wavefill(backend: str | None) -> bool:
    return str(backend).lower() in (NAME, SHARED_NAME)


def _length(text: str) -> int | str | None:
    """`None` for as much as fits, which is at most the model's own."""
    return None if text.strip().lower() in ("auto", "-1") else _count(text)


ATTENTION_CONFIG = ("--attention-config", "-ac")
BACKEND_OPTIONS = (FLAG, *(f"{option}.backend" for option in ATTENTION_CONFIG))


class VllmServeCommand(ServeCommand):
    default_port = DEFAULT_PORT
    parse = staticmethod(parse_serve_arguments)

    @property
    def api_key(self) -> str | None:
        keys: list[str] | None = self.args.api_key
        return keys[0] if keys else self.environment.get("VLLM_API_KEY")

    def switched(self, typed: Sequence[str], flags: Sequence[str], ours: bool) -> Switched:
        """vLLM has one backend for prefill and decode, so an arm's replaces the command's."""
        named = backend_of(self.parse(flags))
        if ours and named:
            raise BadInput(f"in vLLM wavefill is the backend, so only a stock arm can name {named}")
        if not (backend := NAME if ours else named):
            return Switched(without_backend(typed, is_wavefill), list(flags))
        words, naming = without_backend(typed), [FLAG, backend]
        if self.args.attention_config.get("backend") and words == list(typed):
            naming = self._in_attention_config(backend)
        return Switched(words, [*without_backend(flags), *naming])

    def _in_attention_config(self, backend: str) -> list[str]:
        """Where a script names one there, vLLM would refuse the flag beside it.

        Dotted options replace a JSON one whole, and merge only with those that are spelt alike.
        """
        options = [dashed(word).partition("=")[0].rpartition(".")[0] for word in self.words]
        option = next((o for o in options if o in ATTENTION_CONFIG), ATTENTION_CONFIG[0])
        others = {} if option in options else self.args.attention_config
        return [
            f"{option}.{key}={value if isinstance(value, str) else _compact(value)}"
            for key, value in (others | {"backend": backend}).items()
        ]


def without_backend(words: Sequence[str], which: Callable[[str], bool] = bool) -> list[str]:
    """
    >>> without_backend(["m", "--attention_backend", "a", "-ac.backend=b", "-tp", "2"])
    ['m', '-tp', '2']
    >>> without_backend(["-ac", '{"backend": "a", "b": 1}'])
    ['-ac', '{"b":1}']
    """
    kept, rest = [], list(words)
    while rest:
        option, joined, value = dashed(rest[0]).partition("=")
        taken = 1 if joined or option not in (*BACKEND_OPTIONS, *ATTENTION_CONFIG) else 2
        given, rest = rest[:taken], rest[taken:]
        value = value if joined else "".join(given[1:])
        if option in BACKEND_OPTIONS and which(value):
            given = []
        elif option in ATTENTION_CONFIG and which(
            (config := json_object(value)).pop("backend", "")
        ):
            given = [option, _compact(config)]
        kept += given
    return kept


def _compact(value: object) -> str:
    """With no spaces, at which a script's `$WAVEFILL_FLAGS` would be split."""
    return json.dumps(value, separators=(",", ":"))


MAX_REQUESTS = 1_024  # On cards of 70 GiB or more. Smaller ones have 256.
MAX_GRAPHED_TOKENS, MAX_INTERACTIVE_TOKENS, MAX_BATCHED_TOKENS = 512, 32, 8_192


def most_requests(args: argparse.Namespace) -> int:
    return int(args.max_num_seqs or MAX_REQUESTS)


def speculation(args: argparse.Namespace) -> dict[str, Any]:
    """Empty if there is none."""
    options = {name.replace("-", "_"): value for name, value in args.speculative_config.items()}
    short = {
        "method": args.spec_method, "model": args.spec_model,
        "num_speculative_tokens": args.spec_tokens,
    }  # fmt: skip
    return options | {name: value for name, value in short.items() if value is not None}


def usual_sizes(most: int) -> list[int]:
    sizes = (1, 2, 4, *range(8, 256, 8), *range(256, MAX_BATCHED_TOKENS + 1, 16))
    return [size for size in sizes if size <= most]


def captured_batches(args: argparse.Namespace, tokens: int = 1) -> list[int]:
    """In requests of so many tokens. vLLM counts its graphs in tokens."""
    config, requests = args.compilation_config, most_requests(args)
    if args.enforce_eager or str(config.get("cudagraph_mode") or "").upper() == "NONE":
        return []
    if given := args.cudagraph_capture_sizes or config.get("cudagraph_capture_sizes"):
        listed = given if isinstance(given, list) else [given]
        sizes = [positive(size, "cudagraph_capture_sizes") for size in listed]
    else:
        most = args.max_cudagraph_capture_size or config.get("max_cudagraph_capture_size")
        most = most or min(2 * requests * tokens, MAX_GRAPHED_TOKENS)
        sizes = usual_sizes(most := positive(most, "max_cudagraph_capture_size"))
        if args.performance_mode == "interactivity":
            sizes += range(1, min(most, MAX_INTERACTIVE_TOKENS) + 1)
    fitting = max(sizes) // tokens
    return sorted({min(-(-size // tokens), fitting, requests) for size in sizes} - {0})


def positive(value: object, name: str) -> int:
    """For a field of a JSON option."""
    if not str(value).isdecimal() or not int(str(value)):
        raise BadInput(f"the serve command: {name} has {value!r}, which is not a positive number")
    return int(str(value))
