"""What vLLM's arguments leave to each rank: its batch sizes and its drafts."""

import argparse
from typing import Any

from ...errors import BadInput

MOST_REQUESTS = 1_024  # On cards of 70 GiB or more. Smaller ones have 256.
MOST_GRAPHED_TOKENS, MOST_INTERACTIVE_TOKENS, MOST_BATCHED_TOKENS = 512, 32, 8_192


def most_requests(args: argparse.Namespace) -> int:
    return int(args.max_num_seqs or MOST_REQUESTS)


def speculation(args: argparse.Namespace) -> dict[str, Any]:
    """Empty if there is none."""
    options = {name.replace("-", "_"): value for name, value in args.speculative_config.items()}
    short = {
        "method": args.spec_method, "model": args.spec_model,
        "num_speculative_tokens": args.spec_tokens,
    }  # fmt: skip
    return options | {name: value for name, value in short.items() if value is not None}


def usual_sizes(most: int) -> list[int]:
    sizes = (1, 2, 4, *range(8, 256, 8), *range(256, MOST_BATCHED_TOKENS + 1, 16))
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
        most = most or min(2 * requests * tokens, MOST_GRAPHED_TOKENS)
        sizes = usual_sizes(most := positive(most, "max_cudagraph_capture_size"))
        if args.performance_mode == "interactivity":
            sizes += range(1, min(most, MOST_INTERACTIVE_TOKENS) + 1)
    fitting = max(sizes) // tokens
    return sorted({min(-(-size // tokens), fitting, requests) for size in sizes} - {0})


def positive(value: object, name: str) -> int:
    """For a field of a JSON option."""
    if not str(value).isdecimal() or not int(str(value)):
        raise BadInput(f"the serve command: {name} has {value!r}, which is not a positive number")
    return int(str(value))
