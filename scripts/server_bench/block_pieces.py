"""What each part of V4's fused block saves in a decode step, at each batch size.

It times the step with no part, with all, and without each in turn. `ops/block/wins.py` lists the
rows at which the step is slower without a part.
"""

import json
import os

from options import parse_options
from processes import sharing_gpu
from server import Server, prompts, provenance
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
    with (
        sharing_gpu(args.turns) as wait_for_gpu,
        start(args, "wavefill", ours=True, shim="seed parts", **shape) as server,
    ):
        server.wait_until_ready()
        wait_for_gpu()
        for batch in batches:
            server.decode_together(prompts(batch, args.context), NEW_TOKENS)
        rows = [json.loads(line.removeprefix(MARK)) for line in server.lines(MARK)]

    args.save.write_text(
        json.dumps(provenance(args) | {"flags": server.flags, "rows": rows}) + "\n"
    )
    for row in rows:
        saved = "; ".join(f"{part} {us - row['all']:.0f}" for part, us in row["without"].items())
        print(f"{row['batch']} rows: {row['none']:.0f} to {row['all']:.0f} µs. Each saves: {saved}")


if __name__ == "__main__":
    main()
