"""What each part of V4's fused block saves in a decode step, at each batch size.

It times the step with no part, with all, and without each in turn. `ops/block/wins.py` lists the
rows at which the step is slower without a part.
"""

import os
from functools import partial

from options import parse_options
from server import Server
from step_times import time_steps
from vllm_server import VllmServer

BATCHES, CONTEXT, LAYERS, NEW_TOKENS = (1, 4, 8, 16, 32, 64, 96, 128, 256), 4_096, 12, 32
MARK = "block times"


def main() -> None:
    args = parse_options(__doc__, timed=True, vllm=True)
    args.context, args.layers = args.context or CONTEXT, args.layers or LAYERS
    args.context_limit, args.skip_prefill = 2 * args.context, args.engine == "sglang"
    start = VllmServer if args.engine == "vllm" else Server
    batches = args.batches or BATCHES
    os.environ["SGLANG_WAVEFILL_FUSED_BLOCK"] = "on"
    shape = {"batches": batches, "tokens": args.context + NEW_TOKENS, "layers": args.layers}
    server = partial(start, args, "wavefill", ours=True, shim="seed parts", **shape)
    for row in time_steps(args, server, batches, NEW_TOKENS, MARK):
        saved = "; ".join(f"{part} {us - row['all']:.0f}" for part, us in row["without"].items())
        print(f"{row['batch']} rows: {row['none']:.0f} to {row['all']:.0f} µs. Each saves: {saved}")


if __name__ == "__main__":
    main()
