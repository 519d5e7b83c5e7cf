"""What vLLM derives from its arguments: the request limit, speculation and graph batch sizes."""

import argparse
from typing import Any

from sglang_wavefill.engines.common.check_report import CheckReport
from sglang_wavefill.errors import BadInput

MAX_REQUESTS = 1_024  # This is the default on cards of 70 GiB or more. Smaller ones have 256.
MAX_GRAPHED_TOKENS, MAX_INTERACTIVE_TOKENS, MAX_BATCHED_TOKENS = 512, 32, 8_192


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


def default_graph_sizes(largest: int) -> list[int]:
    """Return the token counts, up to `largest`, for which vLLM captures graphs by default."""
    sizes = (1, 2, 4, *range(8, 256, 8), *range(256, MAX_BATCHED_TOKENS + 1, 16))
    return [size for size in sizes if size <= largest]


def captured_batches(args: argparse.Namespace, tokens: int = 1) -> list[int]:
    """Return the batch sizes that vLLM would capture, in requests of `tokens` tokens each.

    vLLM itself counts a graph's size in tokens.
    """
    config, requests = args.compilation_config, max_requests(args)
    if args.enforce_eager or str(config.get("cudagraph_mode") or "").upper() == "NONE":
        return []
    if given := args.cudagraph_capture_sizes or config.get("cudagraph_capture_sizes"):
        listed = given if isinstance(given, list) else [given]
        sizes = [positive_field(size, "cudagraph_capture_sizes") for size in listed]
    else:
        largest = args.max_cudagraph_capture_size or config.get("max_cudagraph_capture_size")
        largest = largest or min(2 * requests * tokens, MAX_GRAPHED_TOKENS)
        sizes = default_graph_sizes(
            largest := positive_field(largest, "max_cudagraph_capture_size")
        )
        if args.performance_mode == "interactivity":
            sizes += range(1, min(largest, MAX_INTERACTIVE_TOKENS) + 1)
    fitting = max(sizes) // tokens
    return sorted({min(-(-size // tokens), fitting, requests) for size in sizes} - {0})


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
