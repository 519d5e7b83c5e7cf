"""What SGLang's arguments leave to each rank: its share of the heads, and its batch sizes."""

import argparse

from ..errors import BadInput

# Those that SGLang captures by default.
GRAPH_BATCHES = (1, 2, 4, 8, 12, *range(16, 257, 8), *range(272, 513, 16))
V4_MOST_REQUESTS = 256


def head_sharers(args: argparse.Namespace) -> int:
    """How many ranks divide decode's heads between them."""
    groups = _attention_groups(args) * (1 if args.enable_cp_decode_attn_tp else args.attn_cp_size)
    if args.tp_size % groups:
        raise BadInput(f"--tp-size {args.tp_size} does not divide into {groups} attention groups")
    return int(args.tp_size // groups)


def captured_batches(args: argparse.Namespace, is_v4: bool) -> list[int]:
    """The default limit is that of cards with 60 to 160 GiB. Smaller ones capture fewer."""
    most = args.cuda_graph_max_bs_decode or (256 if args.tp_size < 4 else 512)
    sizes = args.cuda_graph_bs_decode or [*(size for size in GRAPH_BATCHES if size < most), most]
    if requests := args.max_running_requests or V4_MOST_REQUESTS * is_v4:
        sizes = [min(size, max(requests // _attention_groups(args), 1)) for size in sizes]
    return sorted(set(sizes))


def _attention_groups(args: argparse.Namespace) -> int:
    return int(args.dp_size if args.enable_dp_attention else args.attn_dp_size)
