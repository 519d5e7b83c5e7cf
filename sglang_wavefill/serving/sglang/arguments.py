"""The part of SGLang's command line that bears on wavefill."""

import argparse
from collections.abc import Sequence
from functools import partial

from ...engines.sglang.modes import NAME, V4_NAMES
from ..arguments import FLAG, Parser, count, launch_end, own_arguments

DECODE_FLAG = "--decode-attention-backend"
DEFAULT_PORT = 30_000
UNITS = {"k": 10**3, "Ki": 1 << 10, "M": 10**6, "Mi": 1 << 20}

_WORDS = {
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
    ("--host",): "127.0.0.1",
    ("--api-key",): None,
    ("--ssl-certfile",): None,
}
_count = partial(count, units=UNITS)
_COUNTS = {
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
SWITCHES = (
    *("--enable-dp-attention", "--enable-cp-decode-attn-tp", "--enable-prefill-cp", "--use-ray"),
    *("--enable-deterministic-inference", "--enable-two-batch-overlap", "--enable-unified-memory"),
    *("--enable-nvidia-megakernel", "--speculative-adaptive", "--enable-hisparse"),
    *("--enable-deepseek-v4-fp4-indexer", "--enable-pd-role-switch"),
)


def parse_serve_arguments(words: Sequence[str]) -> argparse.Namespace:
    """`words` may be a whole command. Names abbreviate as they do for SGLang.

    >>> args = parse_serve_arguments("sglang serve org/model --tp=4 --context-len 32k".split())
    >>> args.model_path, args.tp_size, args.context_length
    ('org/model', 4, 32000)
    """
    parser = Parser()
    for names, word in _WORDS.items():
        parser.add_argument(*names, default=word)
    for names, number in _COUNTS.items():
        parser.add_argument(*names, type=_count, default=number)
    for name in SWITCHES:
        parser.add_argument(name, action="store_true")
    parser.add_argument("--cuda-graph-bs-decode", "--cuda-graph-bs", type=_count, nargs="+")
    parser.add_argument("--speculative-num-steps", type=partial(_count, least=0))
    own = own_arguments(words)
    args, _ = parser.parse_known_args(own)
    if launch_end(words) and own and not own[0].startswith("-"):
        args.model_path = args.model_path or own[0]
    return args


def without_wavefill(words: Sequence[str]) -> list[str]:
    """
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
    """Where the operator names a backend it keeps the prefill, so that only decode differs."""
    named = stock.attention_backend not in (None, NAME)
    decodes = stock.decode_attention_backend not in (None, NAME, *V4_NAMES)
    return [DECODE_FLAG if named or decodes else FLAG, NAME]
