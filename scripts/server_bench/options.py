"""The command line that the server benchmarks share."""

import argparse
from pathlib import Path

from dummy_model import add_model_arguments
from models import DENSE, DSA, EAGLE, MTP

from sglang_wavefill.bench.dense.mixes import parse_mix

MIN_LIMIT = 4_096


def parse_options(description: str, timed: bool = False, vllm: bool = False) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add_model_arguments(parser)
    add = parser.add_argument
    add("--stock", help="a backend to name in both arms, in place of the default")
    add("--control", help="for logprobs.py: a second stock backend, which only decodes")
    add("--ranks", choices=("tp", "dp", "dcp"), help="for logprobs.py: two ranks on the one GPU")
    add("--bf16-cache", action="store_true", help="for DSA: Hopper's default, in place of FP8")
    add("--fp8-cache", action="store_true", help="for a dense model")
    add("--layers", type=int)
    add("--context", type=int, help="tokens in a prompt")
    add("--context-limit", type=int, help=f"default: twice a prompt, and at least {MIN_LIMIT}")
    add("--timeout", type=int, default=400, help="seconds for a start, and for each request")
    add("--work", type=Path, required=True, help="a folder for models and logs")
    add("--save", type=Path, required=True)
    parser.set_defaults(skip_prefill=False, profile=False, mix=None, engine="sglang")
    if vllm:
        add("--engine", choices=("sglang", "vllm"), default="sglang")
    if timed:
        add("--batches", type=int, nargs="+")
        add("--mix", type=parse_mix, nargs="+", help="batches, as `wavefill bench` names them")
        add("--against", help="NAME=VALUE: the baseline is wavefill with this variable, not stock")
        add("--new-tokens", type=int, default=160, help="in each timed run")
        add("--skip-prefill", action="store_true", help="decode from caches of random keys")
        add("--profile", action="store_true", help="both arms, at the largest batch")
        add("--turns", type=Path, help="a lock file, for runs that share the GPU")
    args = parser.parse_args()

    if args.speculate and args.model in DENSE and args.model not in (*EAGLE, *MTP):
        parser.error(f"{args.model} has no draft model")
    if args.skip_prefill and args.model in DENSE:
        parser.error("--skip-prefill fills only the caches of V4 and DSA")
    if args.engine == "vllm" and (args.control or args.skip_prefill or args.profile):
        parser.error("--control, --skip-prefill and --profile need SGLang")
    if args.ranks and (args.ranks == "dcp") != (args.engine == "vllm"):
        parser.error("--ranks takes tp or dp for SGLang, and dcp for vLLM")
    if args.true_experts and not args.heads:
        parser.error("--true-experts is for V4")
    if args.bf16_cache and args.model not in DSA:
        parser.error("--bf16-cache is for a DSA model")
    if args.fp8_cache and args.model not in DENSE:
        parser.error("--fp8-cache is for a dense model")
    longest = max([args.context or 0, *(max(mix.lengths()) for mix in args.mix or ())])
    args.context_limit = args.context_limit or max(MIN_LIMIT, 2 * longest)
    return args


def has_short_window(args: argparse.Namespace) -> bool:
    """Return whether stock is SGLang's Triton backend on Gemma 4, whose window is one key short."""
    return (args.engine, args.model, args.stock or "triton") == ("sglang", "gemma-4", "triton")
