"""What SGLang derives from its arguments: backends, groups, graph sizes and draft counts."""

import argparse

from sglang_wavefill.engines.common.args import NAME
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.families import family_of
from sglang_wavefill.models.stock_backends import sglang_backend
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.race.base import GRAPH_BATCHES, SPECULATIVE_BATCHES

from .support import DSA_NAMES, EAGLE_FAMILY

V4_MAX_REQUESTS, SPECULATIVE_MAX_REQUESTS = 256, 48
# EAGLE drafts a tree for these families, unless it is given a top-k.
TREE_BY_DEFAULT = ("llama", "grok1", "grok1v")


def attention_tp_size(args: argparse.Namespace) -> int:
    """Return the number of ranks that divide the attention heads between them in decode."""
    groups = _attention_groups(args) * (1 if args.enable_cp_decode_attn_tp else args.attn_cp_size)
    if args.tp_size % groups:
        raise BadInput(f"--tp-size {args.tp_size} does not divide into {groups} attention groups")
    return int(args.tp_size // groups)


def captured_batches(args: argparse.Namespace, is_v4: bool) -> list[int]:
    """Return the batch sizes for which SGLang would capture decode graphs.

    The default limit is that of cards with 60 to 160 GiB. Smaller ones capture fewer.
    """
    largest = args.cuda_graph_max_bs_decode or (256 if args.tp_size < 4 else 512)
    speculates = bool(args.speculative_algorithm)
    usual = SPECULATIVE_BATCHES if speculates else GRAPH_BATCHES
    sizes = args.cuda_graph_bs_decode or [*(size for size in usual if size < largest), largest]
    by_default = V4_MAX_REQUESTS if is_v4 else SPECULATIVE_MAX_REQUESTS * speculates
    if requests := args.max_running_requests or by_default:
        sizes = [min(size, max(requests // _attention_groups(args), 1)) for size in sizes]
    return sorted(set(sizes))


def dense_backend(args: argparse.Namespace, architecture: str, mla: bool, gpu: Gpu) -> str:
    """Return the backend on which a dense model would decode without us."""
    named = None if args.attention_backend == NAME else args.attention_backend
    e5m2 = args.kv_cache_dtype == "fp8_e5m2"
    return sglang_backend(architecture, mla, e5m2, gpu.architecture, named)


def decodes_on_dsa(args: argparse.Namespace) -> bool:
    """Return whether a DSA model decodes on `dsa`, the default only while no backend is named."""
    if args.attention_backend in (None, NAME):
        return not args.prefill_attention_backend
    return args.attention_backend in DSA_NAMES


def with_draft_defaults(args: argparse.Namespace, architecture: str) -> argparse.Namespace:
    """Return `args` with the top-k and draft count that SGLang chooses for EAGLE's family.

    Adaptive speculation starts from these.
    """
    algorithm = (args.speculative_algorithm or "").upper()
    if algorithm not in EAGLE_FAMILY:
        return argparse.Namespace(**vars(args) | {"speculative_algorithm": algorithm})
    steps, topk = args.speculative_num_steps, args.speculative_eagle_topk
    if args.speculative_adaptive and algorithm != "STANDALONE":
        topk = topk or 1
    if steps is None:
        tree = family_of(architecture) in TREE_BY_DEFAULT and algorithm != "STANDALONE"
        steps, topk = 3, topk or (4 if tree else 1)
    chosen = {"speculative_algorithm": algorithm, "speculative_eagle_topk": topk}
    if topk == 1:
        chosen["speculative_num_draft_tokens"] = steps + 1
    return argparse.Namespace(**vars(args) | chosen)


def with_sparse_context_parallelism(args: argparse.Namespace) -> argparse.Namespace:
    """Return `args` with the group sizes that `--enable-prefill-cp` implies for V4 and DSA.

    That option spreads each request over a whole attention group.
    """
    if not args.enable_prefill_cp or args.attn_cp_size > 1:
        return args
    groups = max(args.dp_size, args.attn_dp_size)
    chosen = {"attn_dp_size": groups, "attn_cp_size": max(args.tp_size // groups, 1)}
    return argparse.Namespace(**vars(args) | chosen)


def _attention_groups(args: argparse.Namespace) -> int:
    return int(args.dp_size if args.enable_dp_attention else args.attn_dp_size)
