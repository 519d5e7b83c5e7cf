"""The part of vLLM's command line that bears on wavefill."""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from ...engines.vllm.modes import NAME, SHARED_NAME
from ..arguments import FLAG, Parser, count, launch_end, own_arguments
from .spelling import UNITS, json_option, plainly_spelt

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
