"""Parses and rewrites SGLang's command line, as far as it bears on wavefill."""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial

from sglang_wavefill.engines.common.args import (
    FLAG,
    NAME,
    Launcher,
    Parser,
    ServeCommand,
    SwitchedCommand,
    parse_count,
)

from .harmless import HARMLESS_OPTIONS
from .support import V4_NAMES

LAUNCHER = Launcher(
    modules=("sglang.launch_server",), programs=("sglang",), image="lmsysorg/sglang"
)
DECODE_FLAG = "--decode-attention-backend"
DEFAULT_PORT = 30_000
UNITS = {"k": 10**3, "Ki": 1 << 10, "M": 10**6, "Mi": 1 << 20}

# Each key is an option's spellings, and each value is its default.
_TEXT_OPTIONS = {
    ("--model-path", "--model"): None,
    (FLAG,): None,
    (DECODE_FLAG,): None,
    ("--prefill-attention-backend",): None,
    ("--dsv4-attn-backend",): "auto",
    ("--dsa-prefill-backend", "--nsa-prefill-backend"): None,
    ("--dsa-decode-backend", "--nsa-decode-backend"): None,
    ("--dsa-topk-backend",): "sgl-kernel",
    ("--dtype",): "auto",
    ("--kv-cache-dtype",): "auto",
    ("--speculative-algorithm",): None,
    ("--speculative-attention-mode",): "prefill",
    ("--rl-on-policy-target",): None,
    ("--dllm-algorithm",): None,
    ("--disaggregation-mode",): None,
    ("--json-model-override-args",): None,
    ("--config",): None,
    ("--revision",): None,
    ("--host",): "127.0.0.1",
    ("--api-key",): None,
    ("--ssl-certfile",): None,
}
_count = partial(parse_count, units=UNITS)
_COUNT_OPTIONS = {
    ("--tp-size", "--tp", "--tensor-parallel-size"): 1,
    ("--dp-size", "--dp", "--data-parallel-size"): 1,
    ("--attn-dp-size", "--attention-data-parallel-size"): 1,
    ("--attn-cp-size", "--attention-context-parallel-size"): 1,
    ("--dcp-size", "--decode-context-parallel-size"): 1,
    ("--context-length",): None,
    ("--max-running-requests",): None,
    ("--cuda-graph-max-bs-decode", "--cuda-graph-max-bs"): None,
    ("--speculative-eagle-topk",): None,
    ("--speculative-num-draft-tokens",): None,
    ("--port",): None,
}
_SWITCHES = (
    *("--enable-dp-attention", "--enable-cp-decode-attn-tp", "--enable-prefill-cp", "--use-ray"),
    *("--enable-deterministic-inference", "--enable-two-batch-overlap", "--enable-unified-memory"),
    *("--enable-nvidia-megakernel", "--speculative-adaptive", "--enable-hisparse"),
    *("--enable-deepseek-v4-fp4-indexer", "--enable-pd-role-switch"),
)
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "y"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "no", "n"), False)


def parse_serve_arguments(words: Sequence[str]) -> argparse.Namespace:
    """Parse the options that we read, from a whole command or only its arguments.

    Options may be abbreviated, as they may for SGLang.

    >>> args = parse_serve_arguments("sglang serve org/model --tp=4 --context-len 32k".split())
    >>> args.model_path, args.tp_size, args.context_length
    ('org/model', 4, 32000)
    """
    return _parse_known(words)[0]


def _parse_known(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser()
    for names, word in _TEXT_OPTIONS.items():
        parser.add_argument(*names, default=word)
    for names, number in _COUNT_OPTIONS.items():
        parser.add_argument(*names, type=_count, default=number)
    for name in _SWITCHES:
        parser.add_argument(name, action="store_true")
    parser.add_argument("--cuda-graph-bs-decode", "--cuda-graph-bs", type=_count, nargs="+")
    parser.add_argument("--speculative-num-steps", type=partial(_count, minimum=0))
    own = LAUNCHER.own_arguments(words)
    args, others = parser.parse_known_args(own)
    if (end := LAUNCHER.end(words)) and words[end - 1] == "serve" and own and own[0][:1] != "-":
        args.model_path = args.model_path or others.pop(0)
    return args, others


def without_wavefill(words: Sequence[str]) -> list[str]:
    """Return the command without the options that select wavefill.

    >>> without_wavefill(["serve", "--attention-backend", "wavefill", "--tp", "4"])
    ['serve', '--tp', '4']
    """
    kept: list[str] = []
    for word in words:
        if word == NAME and kept and kept[-1] in (FLAG, DECODE_FLAG):
            kept.pop()
        elif word not in (f"{FLAG}={NAME}", f"{DECODE_FLAG}={NAME}"):
            kept.append(word)
    return kept


def wavefill_flags(stock: argparse.Namespace) -> list[str]:
    """Return the arguments that make a stock command decode with wavefill.

    A backend that the operator names keeps the prefill, so that only decode differs.
    """
    named = stock.attention_backend not in (None, NAME)
    decodes = stock.decode_attention_backend not in (None, NAME, *V4_NAMES)
    return [DECODE_FLAG if named or decodes else FLAG, NAME]


class SglangServeCommand(ServeCommand):
    launcher, default_port, harmless_options = LAUNCHER, DEFAULT_PORT, HARMLESS_OPTIONS
    engine_only_options = "config", "json_model_override_args"
    parse_known = staticmethod(_parse_known)

    @property
    def api_key(self) -> str | None:
        return self.args.api_key or None

    def switched(self, typed: Sequence[str], flags: Sequence[str], ours: bool) -> SwitchedCommand:
        # Whatever backend a unit names then keeps the prefill, so that only decode differs.
        added = wavefill_flags(self.parse([*self.words, *flags])) if typed else [DECODE_FLAG, NAME]
        return SwitchedCommand(without_wavefill(typed), [*flags, *added * ours])


def is_on(environment: Mapping[str, str], name: str, *, default: bool) -> bool:
    """Read a boolean environment variable as SGLang does."""
    return _BOOLEANS.get(environment.get(name, "").strip().lower(), default)
