"""What vLLM derives from its arguments: limits, speculation, backends and graph batch sizes."""

import argparse
from typing import Any

from sglang_wavefill.engines.common.check_report import CheckReport
from sglang_wavefill.errors import BadInput
from sglang_wavefill.planner.waves import ceil_div

MAX_REQUESTS = 1_024  # This is the default on cards of 70 GiB or more. Smaller ones have 256.
MAX_GRAPHED_TOKENS, MAX_INTERACTIVE_TOKENS, MAX_BATCHED_TOKENS = 512, 32, 8_192
MAX_GRAPHED_TOKENS_BY_MODEL = {"gpt_oss": 1_024}
# From 0.35, these size the graphs of decode steps apart from those of prefill.
DECODE_SIZES, MAX_DECODE_REQUESTS, MAX_DECODE_TOKENS = (
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_requests",
    "max_decode_cudagraph_capture_tokens",
)


def max_requests(args: argparse.Namespace) -> int:
    """Return the largest number of requests that vLLM would run at once."""
    return int(args.max_num_seqs or MAX_REQUESTS)


def speculative_config(args: argparse.Namespace) -> dict[str, Any]:
    """Return `--speculative-config` with its shorthand options merged in. It may be empty."""
    options = {name.replace("-", "_"): value for name, value in args.speculative_config.items()}
    short = {
        "method": args.spec_method, "model": args.spec_model,
        "num_speculative_tokens": args.spec_tokens,
    }  # fmt: skip
    return options | {name: value for name, value in short.items() if value is not None}


def named_backend(args: argparse.Namespace, kind: str) -> str | None:
    """Return the stock backend that the arguments name for a kind of layer, in vLLM's words."""
    per_kind = args.attention_config.get("backend_per_kind")
    named = per_kind.get(kind) if isinstance(per_kind, dict) else None
    return str(named).upper() if named else None


def default_graph_sizes(largest: int) -> list[int]:
    """Return the token counts, up to `largest`, for which vLLM captures graphs by default."""
    sizes = (1, 2, 4, *range(8, 256, 8), *range(256, MAX_BATCHED_TOKENS + 1, 16))
    return [size for size in sizes if size <= largest]


def captured_batches(args: argparse.Namespace, tokens: int = 1, model_type: str = "") -> list[int]:
    """Return the batch sizes that vLLM would capture, in requests of `tokens` tokens each."""
    config, requests = args.compilation_config, max_requests(args)
    if args.enforce_eager or str(config.get("cudagraph_mode") or "").upper() == "NONE":
        return []
    if (given := config.get(DECODE_SIZES)) is not None:
        batches = [size for size in _positive_fields(given, DECODE_SIZES) if size <= requests]
    elif (most := config.get(MAX_DECODE_REQUESTS)) is not None:
        most = positive_field(most, MAX_DECODE_REQUESTS) if most else 0
        batches = [*default_graph_sizes(most), most]
    else:
        sizes = _captured_tokens(args, tokens, model_type)
        batches = [min(ceil_div(size, tokens), max(sizes) // tokens) for size in sizes]
    if budget := config.get(MAX_DECODE_TOKENS):
        requests = min(requests, positive_field(budget, MAX_DECODE_TOKENS) // tokens)
    return sorted({min(batch, requests) for batch in batches} - {0})


def _captured_tokens(args: argparse.Namespace, tokens: int, model_type: str) -> list[int]:
    """Return the token counts of the graphs, where decode and prefill share one list of them."""
    config = args.compilation_config
    if given := args.cudagraph_capture_sizes or config.get("cudagraph_capture_sizes"):
        return _positive_fields(given, "cudagraph_capture_sizes")
    largest = positive_field(
        args.max_cudagraph_capture_size
        or config.get("max_cudagraph_capture_size")
        or MAX_GRAPHED_TOKENS_BY_MODEL.get(model_type)
        or min(2 * max_requests(args) * tokens, MAX_GRAPHED_TOKENS),
        "max_cudagraph_capture_size",
    )
    sizes = default_graph_sizes(largest)
    if args.performance_mode == "interactivity":
        sizes += range(1, min(largest, MAX_INTERACTIVE_TOKENS) + 1)
    return sizes


def _positive_fields(given: object, name: str) -> list[int]:
    return [positive_field(each, name) for each in (given if isinstance(given, list) else [given])]


def positive_field(value: object, name: str) -> int:
    """Return a field of a JSON option as a positive integer, or raise `BadInput`."""
    if not str(value).isdecimal() or not int(str(value)):
        raise BadInput(f"the serve command: {name} has {value!r}, which is not a positive number")
    return int(str(value))


def verified_tokens(server_args: argparse.Namespace, report: CheckReport) -> int:
    """Return the rows of attention that a request has in a step: its drafts, and one more."""
    if not (options := speculative_config(server_args)):
        return 1
    if (drafts := options.get("num_speculative_tokens")) is None:
        report.warnings.append(
            "speculation is checked at one draft token. For its own routes, give "
            "num_speculative_tokens"
        )
        return 2
    return 1 + positive_field(drafts, "num_speculative_tokens")
