"""A server's flags. The arms differ only in the backend."""

import argparse
from collections.abc import Sequence

from models import DSA, Config

DRAFT_TOKENS = 4
V4_PAGE = 256
# A decode-only server sets this many tokens aside for each request that it admits.
RESERVED_TOKENS = 512


def server_flags(
    args: argparse.Namespace, config: Config, ours: bool, batch: int, tokens: int,
    graphs: Sequence[int],
) -> str:  # fmt: skip
    backend = f"--attention-backend {args.stock} " if args.stock else ""
    if ours:
        backend += f"--{'decode-' if args.stock else ''}attention-backend wavefill "
    slots, window_share = _pool_sizes(args, tokens)
    flags = (
        f"{backend}--load-format dummy --skip-tokenizer-init "
        f"--context-length {args.context_limit} --mem-fraction-static 0.95 --random-seed 1 "
        f"--max-running-requests {batch} --max-total-tokens {int(batch * slots)} "
        f"--swa-full-tokens-ratio {window_share} --decode-log-interval 20 "
        "--disable-prefill-cuda-graph --sleep-on-idle "
        f"--cuda-graph-bs-decode {' '.join(map(str, graphs))}"
    )
    if "linear_num_key_heads" in config:  # Or its states would take the whole card.
        flags += f" --max-mamba-cache-size {8 * batch}"
    if args.model in DSA or args.fp8_cache:
        flags += f" --kv-cache-dtype {'bfloat16' if args.bf16_cache else 'fp8_e4m3'}"
    if args.model in DSA or (args.heads and args.context):
        flags += " --chunked-prefill-size 2048"  # The default takes gigabytes in each server.
    if args.speculate:
        flags += (
            " --speculative-algorithm EAGLE --speculative-eagle-topk 1"
            f" --speculative-num-steps {DRAFT_TOKENS - 1}"
            f" --speculative-num-draft-tokens {DRAFT_TOKENS}"
        )
    if args.skip_prefill:  # This is the decode half of a pair, to which nothing is sent.
        flags += " --disaggregation-mode decode --disaggregation-transfer-backend fake"
        flags += " --skip-server-warmup"
    return flags


def _pool_sizes(args: argparse.Namespace, tokens: int) -> tuple[float, float]:
    """Return the slots for each request, and the share of them that V4's window pool gets."""
    slots = tokens + V4_PAGE + RESERVED_TOKENS * args.skip_prefill
    if args.model:
        return slots, 1
    if args.skip_prefill:  # No prefix is cached, so only the last pages have a window.
        return slots, min(1, round((4 * V4_PAGE + RESERVED_TOKENS) / slots, 3))
    return slots * 1.875, 0.6
