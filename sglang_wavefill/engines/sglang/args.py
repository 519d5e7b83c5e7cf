"""SGLang's command line and variables, as far as they bear on wavefill and on each rank."""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial

from sglang_wavefill.engines.common.args import (
    FLAG,
    Parser,
    ServeCommand,
    Switched,
    count,
    launch_end,
    own_arguments,
)
from sglang_wavefill.errors import BadInput

from .support import EAGLE_FAMILY, NAME, V4_NAMES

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


class SglangServeCommand(ServeCommand):
    default_port = DEFAULT_PORT
    parse = staticmethod(parse_serve_arguments)

    @property
    def api_key(self) -> str | None:
        return self.args.api_key or None

    def switched(self, typed: Sequence[str], flags: Sequence[str], ours: bool) -> Switched:
        # Whatever backend a unit names then keeps the prefill, so that only decode differs.
        added = wavefill_flags(self.parse([*self.words, *flags])) if typed else [DECODE_FLAG, NAME]
        return Switched(without_wavefill(typed), [*flags, *added * ours])


_BOOLEANS = dict.fromkeys(("1", "true", "yes", "y"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "no", "n"), False)


def is_on(environment: Mapping[str, str], name: str, *, default: bool) -> bool:
    return _BOOLEANS.get(environment.get(name, "").strip().lower(), default)


# Those that SGLang captures by default.
GRAPH_BATCHES = (1, 2, 4, 8, 12, *range(16, 257, 8), *range(272, 513, 16))
SPECULATIVE_BATCHES = (
    *(*range(1, 9), *range(10, 33, 2), *range(40, 65, 4)),
    *(*range(72, 257, 8), *range(272, 513, 16)),
)
V4_MAX_REQUESTS, SPECULATIVE_MAX_REQUESTS = 256, 48
TREE_BY_DEFAULT = ("LlamaForCausalLM", "Grok1ForCausalLM", "Grok1VForCausalLM")


def head_sharers(args: argparse.Namespace) -> int:
    """How many ranks divide decode's heads between them."""
    groups = _attention_groups(args) * (1 if args.enable_cp_decode_attn_tp else args.attn_cp_size)
    if args.tp_size % groups:
        raise BadInput(f"--tp-size {args.tp_size} does not divide into {groups} attention groups")
    return int(args.tp_size // groups)


def captured_batches(args: argparse.Namespace, is_v4: bool) -> list[int]:
    """The default limit is that of cards with 60 to 160 GiB. Smaller ones capture fewer."""
    most = args.cuda_graph_max_bs_decode or (256 if args.tp_size < 4 else 512)
    speculates = bool(args.speculative_algorithm)
    usual = SPECULATIVE_BATCHES if speculates else GRAPH_BATCHES
    sizes = args.cuda_graph_bs_decode or [*(size for size in usual if size < most), most]
    by_default = V4_MAX_REQUESTS if is_v4 else SPECULATIVE_MAX_REQUESTS * speculates
    if requests := args.max_running_requests or by_default:
        sizes = [min(size, max(requests // _attention_groups(args), 1)) for size in sizes]
    return sorted(set(sizes))


def with_draft_defaults(args: argparse.Namespace, architecture: str) -> argparse.Namespace:
    """Fills in what SGLang chooses for EAGLE's family. Adaptive speculation starts from these."""
    algorithm = (args.speculative_algorithm or "").upper()
    if algorithm not in EAGLE_FAMILY:
        return argparse.Namespace(**vars(args) | {"speculative_algorithm": algorithm})
    steps, topk = args.speculative_num_steps, args.speculative_eagle_topk
    if args.speculative_adaptive and algorithm != "STANDALONE":
        topk = topk or 1
    if steps is None:
        tree = architecture in TREE_BY_DEFAULT and algorithm != "STANDALONE"
        steps, topk = 3, topk or (4 if tree else 1)
    chosen = {"speculative_algorithm": algorithm, "speculative_eagle_topk": topk}
    if topk == 1:
        chosen["speculative_num_draft_tokens"] = steps + 1
    return argparse.Namespace(**vars(args) | chosen)


def with_sparse_context_parallelism(args: argparse.Namespace) -> argparse.Namespace:
    """For V4 and DSA, `--enable-prefill-cp` spreads each request over a whole attention group."""
    if not args.enable_prefill_cp or args.attn_cp_size > 1:
        return args
    groups = max(args.dp_size, args.attn_dp_size)
    chosen = {"attn_dp_size": groups, "attn_cp_size": max(args.tp_size // groups, 1)}
    return argparse.Namespace(**vars(args) | chosen)


def _attention_groups(args: argparse.Namespace) -> int:
    return int(args.dp_size if args.enable_dp_attention else args.attn_dp_size)
